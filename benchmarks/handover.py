"""Compares one instance on two cores with a prefill and a decode instance on one core each.

    python benchmarks/handover.py MODEL [--tokens 2000] [flags of treadle serve]

The pair stands behind vllm-router, which must be installed. It needs Linux.
"""

import argparse
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import pairwise

from treadle.measure.client import Client, ServerError
from treadle.measure.speed import WORDS

ROUTE = "/completions"


def start_process(stack: ExitStack, cpus: list[int], *command: object) -> "subprocess.Popen[str]":
    """Start a command that is pinned to these CPUs. Closing `stack` kills it."""
    arguments = ["taskset", "-c", ",".join(map(str, cpus)), *map(str, command)]
    process = stack.enter_context(subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True))
    stack.callback(process.kill)
    return process


def start_server(stack: ExitStack, cpus: list[int], *flags: str) -> Client:
    """Start `treadle serve` on these CPUs, and return a client of it once it is serving."""
    command = sys.executable, "-m", "treadle", "serve", "--port", 0, *flags
    process = start_process(stack, cpus, *command)
    serving_line = next(line for line in process.stderr or () if "Serving" in line)
    return Client(re.findall(r":(\d+)/v1", serving_line)[0])


def start_router(stack: ExitStack, cpus: list[int], prefill: Client, decode: Client) -> Client:
    """Start vllm-router in front of the two instances, and return a client once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, metrics_port = a.getsockname()[1], b.getsockname()[1]
    prefill_url, decode_url = prefill.url.removesuffix("/v1"), decode.url.removesuffix("/v1")
    flags = f"""--vllm-pd-disaggregation --prefill {prefill_url} --decode {decode_url}
        --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}
        --worker-startup-check-interval 1 --log-level error"""
    start_process(stack, cpus, f"{sys.prefix}/bin/vllm-router", *flags.split())
    for _ in range(60):
        with suppress(ServerError):
            router = Client(str(port))
            time_to_first_token(router, "Hello")
            return router
        time.sleep(1)
    raise SystemExit("vllm-router did not start.")


def random_prompt(num_words: int) -> str:
    return " ".join(random.choices(WORDS, k=num_words))


def time_to_first_token(client: Client, prompt: str) -> float:
    """Return the seconds that a server takes to complete the prompt with one token."""
    start_time = time.perf_counter()
    client.complete(ROUTE, {"prompt": prompt, "max_tokens": 1})
    return time.perf_counter() - start_time


def time_prefill_beside_stream(client: Client, prompt: str) -> tuple[float, list[float]]:
    """Return the prompt's time to first token, and the gaps in another stream meanwhile."""
    body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "logprobs": 0}
    with ThreadPoolExecutor(1) as executor, closing(client.stream(ROUTE, body)) as stream:
        next(stream)
        prefill = executor.submit(time_to_first_token, client, prompt)
        token_times = [time.perf_counter()]
        while not prefill.done():
            next(stream)
            token_times.append(time.perf_counter())
        return prefill.result(), [later - earlier for earlier, later in pairwise(token_times)]


def main() -> None:
    """Start the servers, and print each round's hand-over cost and both setups' latencies."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments, serve_flags = parser.parse_known_args()
    cpus = sorted(os.sched_getaffinity(0))[:2]
    with ExitStack() as stack:
        single = start_server(stack, cpus, *serve_flags)
        prefill = start_server(stack, cpus[:1], *serve_flags, "--kv-role", "prefill")
        decode = start_server(stack, cpus[1:], *serve_flags, "--kv-role", "decode")
        router = start_router(stack, cpus, prefill, decode)
        for _ in range(arguments.rounds):
            prompt = random_prompt(arguments.tokens)
            cold_seconds = time_to_first_token(prefill, prompt)
            cached_seconds = time_to_first_token(prefill, prompt)
            # Now only the decode instance lacks the prompt.
            handover_seconds = time_to_first_token(router, prompt) - cached_seconds
            print(
                f"Reading it takes {cold_seconds:.2f} s, "
                f"and handing it over {handover_seconds:.3f} s"
            )
            for name, client in ("One instance", single), ("The pair", router):
                seconds, gaps = time_prefill_beside_stream(client, random_prompt(arguments.tokens))
                median_ms, max_ms = statistics.median(gaps) * 1e3, max(gaps) * 1e3
                summary = f"median {median_ms:.0f} ms, longest {max_ms:.0f} ms"
                print(f"{name}: first token in {seconds:.2f} s; a stream's gaps: {summary}")


if __name__ == "__main__":
    main()
