"""Keeps a server with a small KV pool busy with valid, invalid and abandoned requests.

    python benchmarks/soak.py MODEL [--clients 128] [--seconds 600] [flags of treadle serve]

Reads the server's memory from /proc, so it needs Linux.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any

Json = dict[str, Any]

PATIENCE = 300  # seconds without an answer that count as a hang
WORDS = "the wheel turns while both hands stay free for work and a needle never stalls".split()  # noqa: SIM905
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
EXTRAS: list[Json] = [
    {"temperature": 0},
    {"temperature": 0, "stop": ["the", "."]},
    {"top_p": 0.9, "n": 2},
    {"top_k": 20, "frequency_penalty": 0.5},
    {"guided_json": SCHEMA},
    {"guided_choice": ["yes", "no"]},
]
FAULTS: list[Json] = [
    {"temperature": -1},
    {"max_tokens": 10**6},
    {"guided_json": {"type": "nonsense"}},
    {"messages": [{"role": "user", "content": "word " * 5000}]},
    {"messages": "Hi"},
    {"model": "another"},
]


class Soak:
    def __init__(self, port: int) -> None:
        self.port = port
        self.counts = Counter[str]()
        self.answers: list[tuple[Json, Any]] = []

    @contextmanager
    def send(self, path: str, body: Json | None = None) -> Iterator[HTTPConnection]:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as link:
            link.request("POST" if body else "GET", path, body and json.dumps(body))
            yield link

    def ask(self, body: Json) -> Any:
        """Each choice's text and logprobs, or the status of a refusal."""
        with self.send("/v1/chat/completions", body) as link:
            reply = link.getresponse()
            if reply.status != 200:
                return reply.status
            raw, answers = reply.read(), {}
        events = re.findall(rb"^data: (\{.*)$", raw, re.M) if body["stream"] else [raw]
        for choice in (own for event in events for own in json.loads(event)["choices"]):
            text, scores = answers.get(choice["index"], ("", []))
            text += (choice.get("delta") or choice["message"]).get("content") or ""
            answers[choice["index"]] = text, scores + choice["logprobs"]["content"]
        return answers

    def metric(self, name: str) -> float:
        with self.send("/metrics") as link:
            text = link.getresponse().read().decode()
        return float(re.findall(rf"^{name}(?:{{.*}})? (\S+)$", text, re.M)[0])

    def client(self, seed: int, deadline: float) -> None:
        draw = random.Random(seed)
        while time.monotonic() < deadline:
            opening = " ".join(
                random.Random(draw.randrange(4)).choices(WORDS, k=24)
            )  # often cached
            content = f"{opening} {' '.join(draw.choices(WORDS, k=draw.randrange(30)))}"
            body = {
                "messages": [{"role": "user", "content": content}],
                "max_tokens": draw.randrange(1, 48),
                "seed": draw.randrange(2**32),
                "stream": draw.random() < 0.5,
                "logprobs": True,
                **draw.choice(EXTRAS),
            }
            [kind] = draw.choices(["valid", "invalid", "abandoned"], [6, 2, 2])
            if kind == "abandoned":
                with self.send("/v1/chat/completions", body) as link:
                    if body["stream"] and draw.random() < 0.5:
                        link.getresponse().read(200)
                    time.sleep(draw.random() ** 3)
            elif kind == "invalid":
                status = self.ask(body | draw.choice(FAULTS))
                kind = kind if status in (400, 404) else "wrong"
            elif isinstance(answer := self.ask(body), int):
                kind = "wrong"
            elif draw.random() < 0.1:
                self.answers.append((body, answer))
            self.counts[kind] += 1

    def run(self, clients: int, seconds: float, samples: int) -> Json:
        deadline, memory = time.monotonic() + seconds, []
        with ThreadPoolExecutor(clients) as pool:
            running = [pool.submit(self.client, seed, deadline) for seed in range(clients)]
            while time.monotonic() < deadline:
                memory.append(self.metric("process_resident_memory_bytes") / 2**20)
                time.sleep(seconds / 100)
            for own in running:
                own.result()  # raises on a hang or a broken stream
        chosen = random.Random(0).sample(self.answers, min(samples, len(self.answers)))
        differing = sum(self.ask(body | {"cache_salt": "alone"}) != own for body, own in chosen)
        deadline = time.monotonic() + 10  # after a stop string, the engine finishes its step
        while self.metric("vllm:num_requests_running") and time.monotonic() < deadline:
            time.sleep(0.05)
        fifth = len(memory) // 5
        return {
            **{kind: self.counts[kind] for kind in ("valid", "invalid", "abandoned", "wrong")},
            "compared": len(chosen),
            "differing": differing,
            "preemptions": self.metric("vllm:num_preemptions_total"),
            "blocks_in_use": self.metric("vllm:kv_cache_usage_perc"),
            "mib_by_fifth": [
                round(statistics.median(memory[i * fifth :][:fifth])) for i in range(5)
            ],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--samples", type=int, default=60, help="answers to ask for again, alone")
    own, flags = parser.parse_known_args()
    small = ["--port", "0", "--num-gpu-blocks-override", "192", "--max-model-len", "1024"]
    command = [sys.executable, "-m", "treadle", "serve", own.model, *small, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            ready = next(line for line in server.stderr if "Serving" in line)
            log: list[str] = []
            threading.Thread(target=log.extend, args=[server.stderr], daemon=True).start()
            soak = Soak(int(re.findall(r":(\d+)/v1", ready)[0]))
            print(json.dumps(soak.run(own.clients, own.seconds, own.samples) | {"log": log}))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
