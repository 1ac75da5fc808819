"""Keeps prompts' KV blocks on disk, so that they outlast the prefix cache and the server."""

import errno
import logging
import math
import queue
import threading
import time
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from treadle.backends.base import KVBlocks
from treadle.engine.core import EngineCore, KVCacheView, OutputCallback
from treadle.engine.messages import AddRequests, KVExport, PrefixBlocks, Request
from treadle.kv_transfer.block_files import BlockFiles
from treadle.kv_transfer.connector import KVConnector

log = logging.getLogger(__name__)


class _SaveJob(NamedTuple):
    """Asks the writer thread to save a prompt's new blocks, and to mark all of them as used."""

    block_hashes: list[bytes]
    exported: PrefixBlocks  # it has none if all of them were on disk already


class DiskKVConnector(KVConnector):
    """Loads a prompt's KV blocks from files before it runs, and saves the new ones afterwards."""

    held_bytes_gauge = "prompt_cache_held_bytes"
    max_concurrent_loads = 4

    def __init__(
        self, inner: EngineCore, cache: KVCacheView, max_bytes: int, files: BlockFiles
    ) -> None:
        super().__init__(inner, cache, max_bytes)
        self._files = files
        self._last_write_failed = False
        self._save_queue = queue.SimpleQueue[_SaveJob | None]()  # None stops the writer
        self._writer = threading.Thread(target=self._save_loop, name="kv-writer", daemon=True)

    def start(self, on_outputs: OutputCallback) -> None:
        super().start(on_outputs)
        self._writer.start()

    def stop(self, seconds: float) -> None:
        """Stop the engine, and finish writing the queued blocks, all within this many seconds."""
        deadline = time.monotonic() + seconds
        super().stop(seconds)
        self._save_queue.put(None)
        self._writer.join(deadline - time.monotonic())

    def _add_requests(self, message: AddRequests) -> None:
        if message.requests[0].num_transferable_blocks(self._cache.block_size):
            self._load_then_add(message, self._load_blocks)
        else:
            self._inner.send(message)

    def _report_failed_load(self, request: Request, reason: str) -> None:
        log.warning("Computing a prompt that could not be looked up on disk: %r", reason)

    def _load_blocks(self, message: AddRequests) -> AddRequests:
        """Return one prompt's requests with the blocks that the disk has and the engine lacks.

        The first request also asks the engine to export those that the disk lacks. Nothing is read
        if the message has blocks already, or if the prompt's logprobs must be computed anyway.
        """
        request, *other_choices = message.requests
        imported = message.imported_blocks
        hashes = self._cache.prompt_block_hashes(request)
        num_cached = self._cache.num_cached_blocks(hashes)
        num_stored = len(list(takewhile(self._files.contains, hashes)))
        if num_stored > num_cached and not imported and request.params.prompt_logprobs is None:
            with suppress(MemoryError):
                blocks = self._allocate_blocks(num_stored - num_cached)
                num_read = self._files.read(hashes[num_cached:num_stored], blocks)
                imported = PrefixBlocks(num_cached, blocks[:num_read])
                num_stored = num_cached + num_read
                self._add_to_counter("prompt_cache_blocks_read", num_read)
        export = self._export_for_saving(hashes, num_stored, request.kv_export)
        return AddRequests([replace(request, kv_export=export), *other_choices], imported)

    def _export_for_saving(
        self, block_hashes: list[bytes], num_stored: int, outer: KVExport | None
    ) -> KVExport:
        """Return an export that queues its blocks to be saved. It shares an `outer` one's copy."""
        first_block = outer.first_block if outer else num_stored

        def finish(result: KVBlocks | Exception) -> None:
            """Queue the blocks, or count a failed write if there are none or the disk is behind."""
            if outer:
                outer.finish(result)
            with suppress(MemoryError):
                if not isinstance(result, Exception):
                    # A view of its own is freed after the save, even if a lease keeps the array.
                    data = self._track_memory(result[:]) if outer else result
                    self._save_queue.put(_SaveJob(block_hashes, PrefixBlocks(first_block, data)))
                    return
            self._add_to_counter("prompt_cache_failed_writes", 1)

        return KVExport(first_block, outer.allocate if outer else self._allocate_blocks, finish)

    def _save_loop(self) -> None:
        """Save the queued prompts until stopped, and announce the new stats after each."""
        while job := self._save_queue.get():
            self._save_blocks(job)
            del job  # frees its blocks now, and not when the next job comes
            self._forward_outputs([])

    def _save_blocks(self, job: _SaveJob) -> None:
        """Write those of a prompt's blocks that the disk lacks, as far as its limit allows.

        The first block goes first, so that a save that is cut short is still of use.
        """
        hashes, exported = job
        hashes = hashes[: self._files.max_blocks(math.prod(self._cache.block_shape))]
        self._touch_blocks(hashes)  # or making room for the new blocks might evict these
        try:
            for index, block_hash in enumerate(hashes):
                if index < exported.first_block or self._files.contains(block_hash):
                    continue
                self._write_block(block_hash, exported.data[index - exported.first_block], hashes)
                self._add_to_counter("prompt_cache_blocks_written", 1)
                self._last_write_failed = False
        except OSError as error:
            if not self._last_write_failed:
                log.warning("Prompts are not being saved to disk: %s", error.strerror)
            self._last_write_failed = True
            self._add_to_counter("prompt_cache_failed_writes", 1)
        self._touch_blocks(hashes)

    def _write_block(self, block_hash: bytes, block: KVBlocks, prompt_hashes: list[bytes]) -> None:
        """Write a block. If the disk is full before the limit, other prompts' blocks make room."""
        while True:
            try:
                return self._files.write(block_hash, block)
            except OSError as error:
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                if not (is_full and self._files.make_room(spared=prompt_hashes)):
                    raise

    def _touch_blocks(self, block_hashes: list[bytes]) -> None:
        """Mark a prompt's files as used, last first, so a prefix outlives its continuations."""
        for block_hash in reversed(block_hashes):
            self._files.touch(block_hash)
