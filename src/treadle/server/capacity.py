"""Bounds what all the requests in the server hold together."""

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.server.wire import StatusError


class Capacity:
    """Belongs to the event loop."""

    def __init__(self, limit: int, unit: str) -> None:
        self.used = 0
        self._limit, self._unit = limit, unit

    @contextmanager
    def hold(self, amount: int) -> Iterator[None]:
        if amount > self._limit:
            problem = f"The request has {amount:,} {self._unit}, and the server holds"
            raise StatusError(413, f"{problem} at most {self._limit:,}.")
        if self.used + amount > self._limit:
            problem = f"The queue is full: it holds at most {self._limit:,} {self._unit}."
            raise StatusError(429, f"{problem} Try again shortly.", "rate_limit_exceeded")
        self.used += amount
        try:
            yield
        finally:
            self.used -= amount
