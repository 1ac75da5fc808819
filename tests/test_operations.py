"""Checks what an operator relies on: metrics, health, API keys, limits and a clean stop."""

import json
import math
import shutil
import signal
import socket
import ssl
import subprocess
import urllib.request
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest
from helpers import wait_until
from serving import StepGate, launch, serve

from treadle.frontend import PIECE_LENGTH
from treadle.server import request_body, request_handler
from treadle.server.options import ServerOptions
from treadle.text.tokenizer import Tokenizer

COMPLETIONS = "/v1/completions"
LONG_REQUEST = {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True}
HANG_SECONDS = 600  # timeouts only end a hang


def num_queued_choices(server):
    """Return how many choices count against the server's limit, waiting or running."""
    return server.app.state.request_handler.choice_limit.num_reserved


@pytest.fixture
def server(tiny):
    """Serve four choices at a time, with a queue that is easy to fill."""
    options = ServerOptions(max_num_queued_reqs=8, max_num_queued_tokens=2000)
    with serve(tiny, options, max_num_seqs=4) as server:
        yield server


def test_metrics_count_requests_tokens_and_latencies(server):
    for _ in range(2):
        server.complete([7] * 40, max_tokens=5, extra_body={"ignore_eos": True})
    with StepGate(server.engine.runner) as gate, server.open_completion(**LONG_REQUEST, n=6):
        wait_until(lambda: gate.prompts)
        busy = server.metrics()
    wait_until(lambda: server.metrics()["vllm:request_success_total abort"] == 6)
    assert (busy["vllm:num_requests_running"], busy["vllm:num_requests_waiting"]) == (4, 2)
    assert busy["vllm:kv_cache_usage_perc"] == pytest.approx(4 / server.engine.stats().num_blocks)
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "request_success_total length": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "request_generation_tokens_bucket 5.0": 2,
        "num_preemptions_total": 0,
    }
    assert {name: busy[f"vllm:{name}"] for name in expected} == expected
    phases = ("queue", "prefill", "decode")
    durations = [busy[f"vllm:request_{phase}_time_seconds_sum"] for phase in phases]
    assert min(durations) > 0
    assert sum(durations) == pytest.approx(busy["vllm:e2e_request_latency_seconds_sum"])


def test_the_tokenize_detokenize_and_version_routes_answer(server):
    def fetch(path, body=None):
        return json.loads(server.fetch(path, body)[1])

    tokens = fetch("/tokenize", {"prompt": "A 雪</s>", "return_token_strs": True})
    assert (tokens["count"], tokens["max_model_len"], tokens["token_strs"][-1]) == (6, 2048, "</s>")
    assert fetch("/detokenize", {"tokens": tokens["tokens"]}) == {"prompt": "A 雪</s>"}
    messages = [{"role": "user", "content": "Hi"}]
    assert (
        fetch("/tokenize", {"messages": messages})["count"] == server.chat("Hi").usage.prompt_tokens
    )
    assert fetch("/detokenize", {"tokens": [301]})["error"]["param"] == "tokens"
    assert fetch("/tokenize", {"prompt": "a" * 5000})["count"] == 5000
    assert fetch("/tokenize", {})["error"]["param"] == "prompt"
    assert fetch("/version")["version"][0].isdigit()


def test_api_keys_and_allowed_origins_are_enforced(tiny, server):
    def preflight(server, origin):
        """Send a browser's CORS preflight from this origin, and return the response's headers."""
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("OPTIONS", COMPLETIONS, headers=headers)
            return connection.getresponse().headers

    assert "access-control-allow-origin" not in preflight(server, "http://app.test")
    options = ServerOptions(api_keys=["one", "two"], allowed_origins=["http://app.test"])
    with serve(tiny, options) as protected:
        with pytest.raises(openai.AuthenticationError):
            protected.complete("Hi")
        for path in (COMPLETIONS, "/tokenize", "/v1/models/test"):
            body = None if "models" in path else {"prompt": "Hi"}
            for header, status in [("Bearer two", 200), ("two", 401), ("Bearer é", 401), ("", 401)]:
                assert protected.fetch(path, body, Authorization=header)[0] == status
        assert [protected.fetch(path)[0] for path in ("/", "/health", "/metrics")] == [200] * 3
        assert (
            preflight(protected, "http://app.test")["access-control-allow-origin"]
            == "http://app.test"
        )


def test_a_stuck_engine_fails_health_and_its_requests_until_it_recovers(tiny):
    with serve(tiny, ServerOptions(step_timeout=0.2)) as server:
        with StepGate(server.engine.runner):
            assert server.fetch(COMPLETIONS, LONG_REQUEST)[0] == 503
            assert b"stuck" in server.fetch("/health")[1]
        wait_until(lambda: server.fetch("/health")[0] == 200)
        # On a slow machine, an ordinary step could outlast so short a timeout.
        server.app.state.engine_client._step_timeout = math.inf
        assert server.complete("Hi").choices


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_dead_engine_fails_health_and_its_requests(server):
    server.engine.add_request = None  # calling it kills the engine's thread
    assert server.fetch(COMPLETIONS, LONG_REQUEST)[0] == 503
    assert server.fetch("/health")[0] == 503


def test_a_full_queue_refuses_at_once_and_recovers(server):
    assert server.fetch(COMPLETIONS, {"prompt": "Hi", "n": 9})[0] == 413
    with (
        StepGate(server.engine.runner) as gate,
        server.open_completion(prompt=[1] * 300, n=6),
    ):
        wait_until(lambda: gate.prompts)
        for prompt, n, unit in [("Hi", 3, "choices"), ([1] * 300, 1, "tokens")]:
            with pytest.raises(openai.RateLimitError, match=unit):
                server.complete(prompt, n=n)
    wait_until(lambda: not num_queued_choices(server))
    assert len(server.complete([1] * 250, n=8).choices) == 8


def test_a_body_that_is_too_deep_large_or_slow_is_refused(server, monkeypatch):
    def nested_body(depth):
        """Return a body that nests this deep, not counting the brackets inside its string."""
        return b'{"prompt": "\\"[[[[\\\\", "x": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"

    assert server.fetch(COMPLETIONS, nested_body(request_body.MAX_DEPTH))[0] == 200
    assert b"nest" in server.fetch(COMPLETIONS, nested_body(request_body.MAX_DEPTH + 1))[1]
    assert server.fetch(COMPLETIONS, {"prompt": "[" * 1000})[0] == 200
    assert (
        server.fetch(COMPLETIONS, {"prompt": "Hi", "x": [[]] * request_body.MAX_DELIMITERS})[0]
        == 413
    )

    lengths = []
    encode = Tokenizer.encode

    def record_length(tokenizer, text, **options):
        lengths.append(len(text))
        return encode(tokenizer, text, **options)

    monkeypatch.setattr(Tokenizer, "encode", record_length)
    assert server.fetch(COMPLETIONS, {"prompt": "word " * 1_000_000})[0] == 400
    assert server.fetch(COMPLETIONS, {"prompt": "word " * 5_000_000})[0] == 400
    assert lengths == [PIECE_LENGTH]

    monkeypatch.setattr(request_handler, "READ_TIMEOUT_SECONDS", 0.05)
    with socket.create_connection(("127.0.0.1", server.port), timeout=HANG_SECONDS) as slow:
        slow.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{")
        assert b" 408 " in slow.recv(100)


@pytest.mark.parametrize(
    ("shutdown_timeout", "num_choices", "max_num_seqs", "ending"),
    [
        (HANG_SECONDS, 8, 8, b'"length"'),
        (0, 128, 1, b"shutting down"),  # 256,000 steps, so that it cannot finish first
    ],
)
def test_sigterm_drains_and_exits_cleanly(
    tiny, shutdown_timeout, num_choices, max_num_seqs, ending
):
    flags = "--port", 0, "--shutdown-timeout", shutdown_timeout, "--max-num-seqs", max_num_seqs
    with launch("serve", tiny, *flags) as (process, server, _):
        body = json.dumps(LONG_REQUEST | {"stream": True, "n": num_choices}).encode()
        with urllib.request.urlopen(server.url + COMPLETIONS, body, timeout=HANG_SECONDS) as stream:
            stream.readline()
            process.send_signal(signal.SIGTERM)
            *_, last, done = stream.read().split(b"data: ")
        assert ending in last
        assert done == b"[DONE]\n\n"
        assert "Traceback" not in process.communicate(timeout=HANG_SECONDS)[1]
        assert process.returncode == 0


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_https_serves_health_without_a_key(tiny, tmp_path):
    chain, key = tmp_path / "chain.pem", tmp_path / "key.pem"
    command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*command.split(), "-keyout", key, "-out", chain], check=True, capture_output=True
    )
    flags = "--ssl-certfile", chain, "--ssl-keyfile", key, "--root-path", "/llm", "--api-key", "k"
    with launch("serve", tiny, "--port", 0, *flags) as (_, server, _):
        url = f"https://127.0.0.1:{server.port}/health"
        context = ssl.create_default_context(cafile=chain)
        with urllib.request.urlopen(url, context=context, timeout=HANG_SECONDS) as health:
            assert health.status == 200
