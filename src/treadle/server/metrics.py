"""Prometheus metrics, under vLLM's names and labels."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from treadle.engine.messages import EngineOutput, EngineStats
from treadle.text.choice import Choice

LABELS = ("model_name", "engine")
SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 4) for step in (1, 2.5, 5, 7.5)]
COUNTS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
DRAFT_COUNTERS = {
    "drafts": "Steps of a request that had drafted tokens.",
    "draft_tokens": "Tokens that were drafted.",
    "accepted_tokens": "Those that were right.",
}
OWN_COUNTERS = {
    "rows": "Rows that a PyTorch device computed, padding included.",
    "padding_rows": "Those that were padding.",
    "context_pages": "Pages of 16 positions that its attention read, padding included.",
    "padding_context_pages": "Those that were padding.",
    "compilations": "Shapes that it has met, where shapes are fixed.",
    "compilations_after_warmup": "Those that a request had to wait for.",
    "replica_restarts": "Replicas that died or were stuck.",
    "handover_leases_claimed": "Prompts whose blocks another instance came for.",
    "handover_leases_expired": "Those whose blocks were dropped first.",
    "handover_blocks_pulled": "Blocks that were fetched from another instance.",
    "handover_fallbacks": "Prompts that were computed here because that failed.",
    "prompt_cache_blocks_read": "Blocks that came back from the disk.",
    "prompt_cache_blocks_written": "Blocks that were saved there.",
    "prompt_cache_failed_writes": "Prompts that could not be saved.",
}


@dataclass(slots=True)
class Timing:
    """Of one choice, by time.monotonic."""

    arrived: float = field(default_factory=time.monotonic)
    first: float = 0.0
    latest: float = 0.0
    tokens: int = 0


class Metrics:
    def __init__(self, model: str, stats: Callable[[], EngineStats]) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._labels, self._stats = [model, "0"], stats
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, help: str, *more: str) -> prometheus.Counter:
            own = prometheus.Counter(f"vllm:{name}", help, LABELS + more, registry=registry)
            return own if more else own.labels(*self._labels)

        def histogram(
            name: str, help: str, buckets: Sequence[float] = SECONDS
        ) -> Callable[[float], None]:
            own = prometheus.Histogram(
                f"vllm:{name}", help, LABELS, registry=registry, buckets=buckets
            )
            return own.labels(*self._labels).observe

        self._prompt_tokens = counter("prompt_tokens", "Tokens of prompts that were read.")
        self._generated = counter("generation_tokens", "Tokens that were generated.")
        self._queries = counter("prefix_cache_queries", "Prompt tokens sought in the prefix cache.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._ended = counter("request_success", "Requests that ended.", "finished_reason")
        for reason in ("stop", "length", "abort", "error"):
            self.count_ending(reason, 0)
        self._first = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._between = histogram("inter_token_latency_seconds", "From one token to the next.")
        self._per_token = histogram(
            "request_time_per_output_token_seconds", "Its mean, by request."
        )
        self._whole = histogram("e2e_request_latency_seconds", "From arrival to the last token.")
        self._queued = histogram("request_queue_time_seconds", "From arrival to the first step.")
        self._prefill = histogram("request_prefill_time_seconds", "From then to the first token.")
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.")
        self._running = histogram("request_inference_time_seconds", "Prefill and decode together.")
        self._prompt_size = histogram("request_prompt_tokens", "Tokens in a prompt.", COUNTS)
        self._answer_size = histogram("request_generation_tokens", "Tokens in an answer.", COUNTS)
        self._n = histogram("request_params_n", "Choices asked for.", COUNTS)
        self._max_tokens = histogram("request_params_max_tokens", "Tokens allowed.", COUNTS)

    def count_output(self, choice: Choice, output: EngineOutput, timing: Timing) -> None:
        """After the choice has taken it."""
        now, request = time.monotonic(), choice.request
        generated = len(choice.answer.tokens)  # a stop string may have cut the output short
        added, timing.tokens = generated - timing.tokens, generated
        self._generated.inc(added)
        if timing.first:
            for _ in range(added):
                self._between((now - timing.latest) / added)
        else:
            timing.first = now
            self._first(now - timing.arrived)
            self._prompt_tokens.inc(len(request.prompt))
            self._queries.inc(len(request.prompt))
            self._hits.inc(output.num_cached_tokens)
        timing.latest = now
        if not choice.answer.finish_reason:
            return
        self.count_ending(choice.answer.finish_reason)
        self._whole(now - timing.arrived)
        self._queued(output.first_scheduled_time - timing.arrived)
        self._prefill(timing.first - output.first_scheduled_time)
        self._decode(now - timing.first)
        self._running(now - output.first_scheduled_time)
        if generated > 1:
            self._per_token((now - timing.first) / (generated - 1))
        self._prompt_size(len(request.prompt))
        self._answer_size(generated)
        self._n(choice.params.n)
        self._max_tokens(request.max_tokens)

    def count_ending(self, reason: str, count: int = 1) -> None:
        self._ended.labels(*self._labels, reason).inc(count)

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        used = 1 - stats.num_free_blocks / stats.num_blocks if stats.num_blocks else 0
        replicas = stats.counters.get("replicas_running", 1)
        held = stats.counters.get("handover_held_bytes", 0)
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        for kind, name, help, value in (
            (gauge, "vllm:num_requests_running", "Requests in the batch.", stats.num_running),
            (gauge, "vllm:num_requests_waiting", "Requests in the queue.", stats.num_waiting),
            (gauge, "vllm:kv_cache_usage_perc", "Share of KV blocks in use, up to 1.", used),
            (gauge, "vllm:gpu_cache_usage_perc", "The same, under its older name.", used),
            (gauge, "treadle:handover_held_bytes", "Of blocks between instances.", held),
            (gauge, "treadle:replicas_running", "Engines behind this port.", replicas),
            (
                counter,
                "vllm:num_preemptions",
                "Requests that lost their blocks.",
                stats.num_preemptions,
            ),
            *(
                (counter, f"vllm:spec_decode_num_{name}", help, stats.counters.get(name, 0))
                for name, help in DRAFT_COUNTERS.items()
            ),
            *(
                (counter, f"treadle:{name}", help, stats.counters.get(name, 0))
                for name, help in OWN_COUNTERS.items()
            ),
        ):
            family = kind(name, help, labels=LABELS)
            family.add_metric(self._labels, value)
            yield family

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)
