"""Times Treadle's top-k and top-p sampling against the usual sort in PyTorch, taking turns."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from treadle.backends.base import SamplingMetadata
from treadle.backends.cpu.backend import CpuBackend

SHAPES = [(128, 7_168), (16, 151_936)]
FILTERS = [(40, 0.9), (40, 1.0), (0, 0.9)]
ROUNDS = 15


def filter_by_sorting(logits: torch.Tensor, top_k: int, top_p: float) -> torch.Tensor:
    """Only masks the logits. Treadle's time includes the draw too."""
    ordered, order = logits.sort(descending=True)
    if top_k:
        ordered.masked_fill_(ordered < ordered[:, top_k - 1 : top_k], -torch.inf)
    if top_p < 1:
        probabilities = ordered.softmax(-1)
        ordered.masked_fill_(probabilities.cumsum(-1) - probabilities >= top_p, -torch.inf)
    return torch.empty_like(logits).scatter_(-1, order, ordered)


def seconds(call: Callable[[], object]) -> float:
    time.sleep(0.05)  # until the other side's threads have stopped spinning
    call()  # in a server, the head has just woken the threads and written the logits
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main() -> None:
    backend = CpuBackend()
    torch.set_num_threads(backend.threads)
    torch.manual_seed(0)
    print(backend.describe())
    for rows, width in SHAPES:
        logits = torch.randn(rows, width) * 3
        for top_k, top_p in FILTERS:
            draws = [
                SamplingMetadata(top_k=top_k, top_p=top_p, uniform=u)
                for u in torch.rand(rows).tolist()
            ]
            calls = (
                partial(backend.sample, logits.numpy(), draws, width),
                partial(filter_by_sorting, logits, top_k, top_p),
            )
            rounds = [[seconds(call) for call in calls] for _ in range(ROUNDS)]
            ours, theirs = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
            print(
                f"{rows:3} x {width:<7,} top-k {top_k:2} top-p {top_p}: "
                f"Treadle {ours:5.2f} ms, sort {theirs:6.1f} ms, ratio {theirs / ours:.0f}"
            )


if __name__ == "__main__":
    main()
