"""Carries KV blocks between an engine and somewhere else, off the engine's thread."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import replace

import numpy as np

from treadle.backends.base import KVBlocks
from treadle.engine.core import EngineCore, KVCacheView, OutputCallback
from treadle.engine.messages import AbortRequests, AddRequests, EngineOutput, EngineStats
from treadle.kv_transfer.deferred import DeferredRequests


class KVConnector(ABC):
    """Implements Service, around another one. Blocks in transit take at most `most_bytes`."""

    gauge: str  # counts those bytes

    def __init__(self, inner: EngineCore, cache: KVCacheView, most_bytes: int) -> None:
        self._inner, self._cache, self._most_bytes = inner, cache, most_bytes
        self._detour = DeferredRequests(inner.send)
        self._counts, self._lock = Counter[str](), threading.RLock()

    @abstractmethod
    def _add(self, message: AddRequests) -> None:
        """Passes on the choices of one prompt, now or by the detour."""

    @abstractmethod
    def _forget(self, request_id: int) -> None: ...

    @abstractmethod
    def _take(self, output: EngineOutput) -> None:
        """On the engine's thread."""

    def start(self, on_outputs: OutputCallback) -> None:
        def relay(outputs: list[EngineOutput]) -> None:
            for output in outputs:
                self._take(output)
            on_outputs(outputs)

        self._on_outputs = on_outputs
        self._inner.start(relay)

    def send(self, message: AddRequests | AbortRequests) -> None:
        if isinstance(message, AddRequests):
            for group in message.group_by_prompt():
                self._add(AddRequests(group, message.imported_blocks))
        else:
            self._detour.abort(message)
            for request_id in message.request_ids:
                self._forget(request_id)

    def stats(self) -> EngineStats:
        stats = self._inner.stats()
        with self._lock:
            return replace(stats, counters=stats.counters | self._counts)

    def failure_reason(self, step_timeout: float) -> str:
        return self._inner.failure_reason(step_timeout)

    def stop(self, seconds: float) -> None:
        self._inner.stop(seconds)

    def _reserve(self, count: int) -> KVBlocks:
        """For blocks that will wait with their request until it is admitted."""
        return self._charge(np.empty((count, *self._cache.block_shape), np.uint8))

    def _charge(self, contents: KVBlocks) -> KVBlocks:
        with self._lock:
            if self._counts[self.gauge] + contents.nbytes > self._most_bytes:
                raise MemoryError("too many blocks are waiting")
            self._count(self.gauge, contents.nbytes)
        weakref.finalize(contents, self._count, self.gauge, -contents.nbytes)
        return contents

    def _count(self, name: str, amount: int) -> None:
        with self._lock:
            self._counts[name] += amount
