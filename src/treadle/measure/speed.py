"""Times servers on the same streamed completions, taking turns."""

import random
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from treadle.measure.client import Client, ServerError

# Common enough to be one token each in any tokenizer.
WORDS = (  # noqa: SIM905
    "the of and to in is that for it with as was on be by at this have from or one had not but "
    "what all were when we there can an your which their said if will each about how up out them"
).split()


@dataclass(frozen=True)
class Workload:
    input_len: int
    output_len: int
    rounds: int


@dataclass(frozen=True)
class Result:
    server: str
    concurrency: int
    tokens_per_second: float  # generated, by all clients together; the median round
    first_token_ms_median: float
    first_token_ms_p99: float
    between_tokens_ms_median: float | None  # None if no answer came in several pieces
    between_tokens_ms_p99: float | None


class _Answer(NamedTuple):
    first_token: float
    gaps: list[float]


class Server:
    def __init__(self, client: Client, model: str | None) -> None:
        self._client = client
        self._model = model or client.first_model()

    def complete(self, prompt: str, length: int) -> _Answer:
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": length,
            "ignore_eos": True,
            "temperature": 0.8,
            "stream_options": {"include_usage": True},
        }
        arrivals: list[float] = []
        start, reason, counted = time.perf_counter(), None, None
        for event in self._client.stream("/completions", body):
            choice = (event.get("choices") or [{}])[0]
            # A token may have no text of its own, but a closing chunk without text is no token.
            if choice.get("text") or (choice and not (arrivals and choice.get("finish_reason"))):
                arrivals.append(time.perf_counter())
            reason = choice.get("finish_reason") or reason
            counted = (event.get("usage") or {}).get("completion_tokens", counted)
        if not reason:
            raise ServerError(f"{self._client.url} did not stream an answer to its end.")
        if counted is None:  # the server reports no usage
            counted = length if reason == "length" else len(arrivals)
        if counted != length:
            raise ServerError(
                f"{self._client.url} gave {counted} tokens where {length} were asked for. "
                "It must honour ignore_eos, and its context must hold the prompt and the answer."
            )
        return _Answer(arrivals[0] - start, [b - a for a, b in pairwise(arrivals)])


def sweep(
    servers: Mapping[str, Server], workload: Workload, concurrencies: list[int]
) -> Iterator[Result]:
    """In a round, all clients start together. Prompts are fresh, so no prefix cache helps."""
    for server in servers.values():
        server.complete(_prompt(8), 4)  # warm-up
    for clients in concurrencies:
        rates: dict[str, list[float]] = {name: [] for name in servers}
        answers: dict[str, list[_Answer]] = {name: [] for name in servers}
        lengths = [workload.output_len] * clients
        with ThreadPoolExecutor(clients) as pool:
            for _ in range(workload.rounds):
                prompts = [_prompt(workload.input_len) for _ in range(clients)]
                for name, server in servers.items():
                    start = time.perf_counter()
                    answers[name] += pool.map(server.complete, prompts, lengths)
                    rates[name].append(sum(lengths) / (time.perf_counter() - start))
        for name in servers:
            firsts = [answer.first_token for answer in answers[name]]
            gaps = [gap for answer in answers[name] for gap in answer.gaps]
            between = _milliseconds(gaps) if gaps else (None, None)
            rate = float(np.median(rates[name]))
            yield Result(name, clients, rate, *_milliseconds(firsts), *between)


def _prompt(length: int) -> str:
    return " ".join(random.choices(WORDS, k=length))


def _milliseconds(seconds: list[float]) -> tuple[float, float]:
    median, worst = np.percentile(seconds, [50, 99]) * 1e3
    return float(median), float(worst)
