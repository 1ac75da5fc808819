"""Carries KV blocks between an engine and somewhere else, off the engine's thread."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace

import numpy as np

from treadle.backends.base import Blocks
from treadle.cluster.detour import Detour
from treadle.engine.engine import Engine
from treadle.engine.messages import Abort, Add, Deliver, Output, Service, Stats


class Courier(ABC):
    """Implements Service, around another one. Blocks in transit take at most `most_bytes`."""

    gauge: str  # counts those bytes

    def __init__(self, inner: Service, engine: Engine, most_bytes: int) -> None:
        self._inner, self._engine, self._most_bytes = inner, engine, most_bytes
        self._block_shape = engine.runner.read_blocks([0]).shape[1:]
        self._detour = Detour(inner.send)
        self._counts, self._lock = Counter[str](), threading.RLock()

    @abstractmethod
    def _add(self, message: Add) -> None:
        """Passes on the choices of one prompt, now or by the detour."""

    @abstractmethod
    def _forget(self, request_id: int) -> None: ...

    @abstractmethod
    def _take(self, output: Output) -> None:
        """On the engine's thread."""

    def start(self, deliver: Deliver) -> None:
        def relay(outputs: list[Output]) -> None:
            for output in outputs:
                self._take(output)
            deliver(outputs)

        self._deliver = deliver
        self._inner.start(relay)

    def send(self, message: Add | Abort) -> None:
        if isinstance(message, Add):
            for group in message.by_prompt():
                self._add(Add(group, message.pulled))
        else:
            self._detour.abort(message)
            for request_id in message.request_ids:
                self._forget(request_id)

    def stats(self) -> Stats:
        stats = self._inner.stats()
        with self._lock:
            return replace(stats, counts=stats.counts | self._counts)

    def fault(self, step_timeout: float) -> str:
        return self._inner.fault(step_timeout)

    def stop(self, seconds: float) -> None:
        self._inner.stop(seconds)

    def _reserve(self, count: int) -> Blocks:
        """For blocks that will wait with their request until it is admitted."""
        return self._charge(np.empty((count, *self._block_shape), np.uint8))

    def _charge(self, contents: Blocks) -> Blocks:
        with self._lock:
            if self._counts[self.gauge] + contents.nbytes > self._most_bytes:
                raise MemoryError("too many blocks are waiting")
            self._count(self.gauge, contents.nbytes)
        weakref.finalize(contents, self._count, self.gauge, -contents.nbytes)
        return contents

    def _count(self, name: str, amount: int) -> None:
        with self._lock:
            self._counts[name] += amount
