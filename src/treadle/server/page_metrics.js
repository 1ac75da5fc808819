// Shows the server's load in the side panel.
const speeds = Array(60).fill(0); // generated tokens a second, at each of the latest polls
let previous = null; // the metrics of the last poll that succeeded

function formatPercent(share) {
  return `${(100 * share || 0).toFixed(1)}%`;
}

// Fetch /metrics, and update the side panel's figures and its chart.
async function refreshMetrics() {
  const text = await fetchApi("metrics").then((response) => response.text()).catch(() => "");
  $("#offline").hidden = Boolean(text);
  if (!text) return;
  const current = { seconds: performance.now() / 1000 };
  for (const [, name, value] of text.matchAll(/^vllm:(\w+)\{.*\} (\S+)$/gm)) current[name] = Number(value);
  const perSecond = (name) =>
    previous ? Math.max(current[name] - previous[name], 0) / (current.seconds - previous.seconds) : 0;
  speeds.shift();
  speeds.push(perSecond("generation_tokens_total"));
  const maxSpeed = Math.max(...speeds, 1);
  $("polyline").setAttribute("points", speeds.map((speed, x) => `${x},${100 - 100 * speed / maxSpeed}`).join(" "));
  $("#generated").textContent = speeds.at(-1).toFixed(0);
  $("#read").textContent = perSecond("prompt_tokens_total").toFixed(0);
  $("#running").textContent = current.num_requests_running;
  $("#waiting").textContent = current.num_requests_waiting;
  $("#cache").textContent = formatPercent(current.kv_cache_usage_perc);
  $("#hits").textContent = formatPercent(current.prefix_cache_hits_total / current.prefix_cache_queries_total);
  previous = current;
}

while (true) {
  if (!document.hidden) await refreshMetrics();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
