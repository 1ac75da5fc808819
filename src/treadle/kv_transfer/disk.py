"""Keeps prompts' KV blocks on disk, so that they outlast the pool and the server."""

import logging
import math
import queue
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile

from treadle.engine.core import EngineCore, KVCacheView, OutputCallback
from treadle.engine.messages import AddRequests, EngineOutput, PrefixBlocks
from treadle.kv_transfer.block_files import BlockFiles
from treadle.kv_transfer.connector import KVConnector

log = logging.getLogger(__name__)


class DiskKVConnector(KVConnector):
    gauge = "prompt_cache_held_bytes"

    def __init__(
        self, inner: EngineCore, cache: KVCacheView, most_bytes: int, files: BlockFiles
    ) -> None:
        super().__init__(inner, cache, most_bytes)
        self._files, self._failing = files, False
        self._reading = threading.Semaphore(2)
        # By request: its blocks' keys, and whether an outer service wants the copies too.
        self._saving: dict[int, tuple[list[bytes], bool]] = {}
        self._unsaved = queue.SimpleQueue[tuple[list[bytes], PrefixBlocks | None] | None]()
        self._writer = threading.Thread(target=self._save_all, daemon=True)

    def start(self, on_outputs: OutputCallback) -> None:
        super().start(on_outputs)
        self._writer.start()

    def stop(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        super().stop(seconds)
        self._unsaved.put(None)
        self._writer.join(deadline - time.monotonic())

    def _add(self, message: AddRequests) -> None:
        first = message.requests[0]
        if first.num_transferable_blocks(self._cache.block_size):
            self._saving[first.id] = [], first.export_from_block is not None
            self._detour.add(message.requests, partial(self._look_up, message))
        else:
            self._inner.send(message)

    def _forget(self, request_id: int) -> None:
        self._saving.pop(request_id, None)

    def _look_up(self, message: AddRequests) -> AddRequests:
        (first, *others), pulled = message
        with self._reading:
            keys = self._cache.prompt_block_hashes(first)
            cached = self._cache.num_cached_blocks(keys)
            stored = len(list(takewhile(self._files.has, keys)))
            if stored > cached and not pulled and first.params.prompt_logprobs is None:
                with suppress(MemoryError):
                    blocks = self._reserve(stored - cached)
                    count = self._files.read(keys[cached:stored], blocks)
                    pulled, stored = PrefixBlocks(cached, blocks[:count]), cached + count
                    self._count("prompt_cache_blocks_read", count)
        if saving := self._saving.get(first.id):
            saving[0].extend(keys)
        if first.export_from_block is None:
            first = replace(first, export_from_block=stored)
        return AddRequests([first, *others], pulled)

    def _take(self, output: EngineOutput) -> None:
        if saving := self._saving.pop(output.request_id, None):
            (keys, passed_on), prefix = saving, output.exported_blocks
            output.exported_blocks = prefix if passed_on else None
            try:
                self._unsaved.put(
                    (keys, prefix and PrefixBlocks(prefix[0], self._charge(prefix[1][:])))
                )
            except MemoryError:  # the disk is behind
                self._count("prompt_cache_failed_writes", 1)

    def _save_all(self) -> None:
        while self._save(self._unsaved.get()):
            self._on_outputs([])

    def _save(self, job: tuple[list[bytes], PrefixBlocks | None] | None) -> bool:
        """First block first, so that a save that is cut short is still of use."""
        if not job:
            return False
        keys, prefix = job
        keys = keys[: self._files.capacity(math.prod(self._cache.block_shape))]
        self._keep(keys)  # or making room for the new blocks might remove these
        try:
            for index, key in enumerate(keys):
                if prefix and index >= prefix.first_block and not self._files.has(key):
                    self._files.write(key, prefix.data[index - prefix.first_block])
                    self._count("prompt_cache_blocks_written", 1)
                    self._failing = False
        except OSError as error:
            if not self._failing:
                log.warning("Prompts are not being saved to disk: %s", error.strerror)
            self._failing = True
            self._count("prompt_cache_failed_writes", 1)
        self._keep(keys)
        return True

    def _keep(self, keys: list[bytes]) -> None:
        """Last block first, so that a prefix outlives its continuations."""
        for key in reversed(keys):
            self._files.touch(key)
