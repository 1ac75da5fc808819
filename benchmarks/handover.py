"""One instance on two cores, against a prefill and a decode instance on one core each.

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


def start(stack: ExitStack, cpus: list[int], *command: object) -> "subprocess.Popen[str]":
    words = ["taskset", "-c", ",".join(map(str, cpus)), *map(str, command)]
    process = stack.enter_context(subprocess.Popen(words, stderr=subprocess.PIPE, text=True))
    stack.callback(process.kill)
    return process


def serve(stack: ExitStack, cpus: list[int], *flags: str) -> Client:
    process = start(stack, cpus, sys.executable, "-m", "treadle", "serve", "--port", 0, *flags)
    ready = next(line for line in process.stderr or () if "Serving" in line)
    return Client(re.findall(r":(\d+)/v1", ready)[0])


def route(stack: ExitStack, cpus: list[int], prefill: Client, decode: Client) -> Client:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, metrics_port = a.getsockname()[1], b.getsockname()[1]
    flags = f"""--vllm-pd-disaggregation --prefill {prefill.url[:-3]} --decode {decode.url[:-3]}
        --host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}
        --worker-startup-check-interval 1 --log-level error"""
    start(stack, cpus, f"{sys.prefix}/bin/vllm-router", *flags.split())
    for _ in range(60):
        with suppress(ServerError):
            first_token(router := Client(str(port)), "Hello")
            return router
        time.sleep(1)
    raise SystemExit("vllm-router did not start.")


def first_token(client: Client, prompt: str) -> float:
    began = time.perf_counter()
    client.answer(ROUTE, {"prompt": prompt, "max_tokens": 1})
    return time.perf_counter() - began


def gaps_while_reading(client: Client, prompt: str) -> tuple[float, list[float]]:
    """The time to the prompt's first token, and another stream's gaps meanwhile."""
    body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "logprobs": 0}
    with ThreadPoolExecutor(1) as pool, closing(client.stream(ROUTE, body)) as stream:
        next(stream)
        reading, times = pool.submit(first_token, client, prompt), [time.perf_counter()]
        while not reading.done():
            next(stream)
            times.append(time.perf_counter())
        return reading.result(), [later - earlier for earlier, later in pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    own, flags = parser.parse_known_args()
    cpus, median = sorted(os.sched_getaffinity(0))[:2], statistics.median
    with ExitStack() as stack:
        single = serve(stack, cpus, *flags)
        prefill = serve(stack, cpus[:1], *flags, "--kv-role", "prefill")
        decode = serve(stack, cpus[1:], *flags, "--kv-role", "decode")
        router = route(stack, cpus, prefill, decode)
        for _ in range(own.rounds):
            prompt = " ".join(random.choices(WORDS, k=own.tokens))
            reading, cached = first_token(prefill, prompt), first_token(prefill, prompt)
            # Now only the decode side lacks it.
            cost = first_token(router, prompt) - cached
            print(f"Reading it takes {reading:.2f} s, and handing it over {cost:.3f} s")
            for name, client in ("One instance", single), ("The pair", router):
                seconds, gaps = gaps_while_reading(
                    client, " ".join(random.choices(WORDS, k=own.tokens))
                )
                between = f"median {median(gaps) * 1e3:.0f} ms, longest {max(gaps) * 1e3:.0f} ms"
                print(f"{name}: first token in {seconds:.2f} s; a stream's gaps: {between}")


if __name__ == "__main__":
    main()
