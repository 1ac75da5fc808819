"""The part of a machine that one rank or replica may use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from treadle.backends.cpu import machine


@dataclass(frozen=True)
class Seat:
    cores: list[list[int]]  # each one's hardware threads, by NUMA node
    threads: int
    memory: int
    card: int = 0  # the first, among the visible ones

    @classmethod
    def whole(cls) -> "Seat":
        cores = [core.cpus for core in machine.cores()]
        return cls(cores, machine.default_threads(), machine.available_memory())

    def part(self, index: int, count: int, cards: int = 1) -> "Seat":
        """With a part for each NUMA node, each has that node's cores. With more parts than cores,
        all have all of them."""
        total = len(self.cores)
        own = self.cores[total * index // count : total * (index + 1) // count]
        threads = max(min(self.threads // count + (self.threads == total), len(own)), 1)
        cores = own if count <= total else self.cores
        return Seat(cores, threads, self.memory // count, self.card + index * cards)

    def take(self) -> None:
        """Binds this thread and those that it starts, and so the memory that they first touch."""
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [cpu for core in self.cores for cpu in core])

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For a thread that is the caller's."""
        before = Seat.whole()
        self.take()
        try:
            yield
        finally:
            before.take()
