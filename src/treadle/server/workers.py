"""Runs a request's slow work off the event loop, on threads that no other kind of work can take."""

import asyncio
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

T = TypeVar("T")
WorkKind = Literal["text", "grammar", "image", "fetch", "format"]

# Threads for the smallest jobs of each kind. Each larger class has half as many, but at least one.
NUM_THREADS: dict[WorkKind, int] = {"text": 2, "grammar": 2, "image": 2, "fetch": 16, "format": 1}
SIZE_CLASSES = (32 << 10, 1 << 20)  # the largest job of each class but the last, in bytes


class Workers:
    """Keeps threads for each kind and size of job, so that a job waits only for similar ones.

    Only the event loop may use it.
    """

    def __init__(self) -> None:
        self._executors: dict[tuple[WorkKind, int], ThreadPoolExecutor] = {}

    async def run(self, kind: WorkKind, num_bytes: int, job: Callable[[], T]) -> T:
        """Return the result of a job of about this size. Cancelling drops one that still waits."""
        size_class = bisect_left(SIZE_CLASSES, num_bytes)
        if (kind, size_class) not in self._executors:
            num_threads = max(NUM_THREADS[kind] >> size_class, 1)
            self._executors[kind, size_class] = ThreadPoolExecutor(num_threads, kind)
        return await asyncio.wrap_future(self._executors[kind, size_class].submit(job))
