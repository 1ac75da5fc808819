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

import numpy as np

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
    snapshots: dict[bytes, KVBlocks | None]  # by their keys; None for one that was not exported
    buffer: KVBlocks  # holds all of those, and counts against the memory limit while it lives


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
        if not imported and request.params.prompt_logprobs is None:
            with suppress(MemoryError):
                imported, num_stored = self._read_prefix(hashes, num_cached, num_stored)
        points = (
            request.branch_points(self._cache.block_size) if self._cache.snapshot_length(1) else ()
        )
        export = self._export_for_saving(hashes, num_stored, sorted(points), request.kv_export)
        return AddRequests([replace(request, kv_export=export), *other_choices], imported)

    def _read_prefix(
        self, hashes: list[bytes], num_cached: int, num_stored: int
    ) -> tuple[PrefixBlocks | None, int]:
        """Read what the disk adds to the cached blocks, and return it with `num_stored` corrected.

        A model that needs a snapshot reads only as far as the last one that is stored.
        """
        end, snapshot = num_stored, None
        if self._cache.snapshot_length(1):
            points = range(max(num_stored, num_cached), self._cache.num_reusable_blocks(hashes), -1)
            end = next((p for p in points if self._files.contains(_snapshot_key(hashes, p))), 0)
            if not end:
                return None, num_stored
            snapshot = self._allocate_blocks(self._cache.snapshot_length(end))
            if not self._files.read([_snapshot_key(hashes, end)], snapshot[None]):
                return None, num_stored
            self._files.touch(_snapshot_key(hashes, end))
        elif end <= num_cached:
            return None, num_stored
        first = min(num_cached, end)
        blocks = self._allocate_blocks(end - first)
        num_read = self._files.read(hashes[first:end], blocks)
        self._add_to_counter("prompt_cache_blocks_read", num_read)
        if num_read == len(blocks):
            return PrefixBlocks(first, blocks, snapshot), num_stored
        return PrefixBlocks(
            first, blocks[:num_read]
        ) if snapshot is None else None, first + num_read

    def _export_for_saving(
        self, block_hashes: list[bytes], num_stored: int, points: list[int], outer: KVExport | None
    ) -> KVExport:
        """Return an export that queues its blocks to be saved, with the snapshots at `points`.

        It shares an `outer` one's copy.
        """
        first_block, shared = (outer.first_block, outer.snapshots) if outer else (num_stored, [])
        keys = {point: _snapshot_key(block_hashes, point) for point in (*shared, *points)}
        wanted = [
            point for point, key in keys.items() if point in shared or not self._files.contains(key)
        ]

        def finish(result: KVBlocks | Exception) -> None:
            """Queue the blocks, or count a failed write if there are none or the disk is behind."""
            num_blocks = len(block_hashes) - first_block
            lengths = {point: self._cache.snapshot_length(point) for point in export.snapshots}
            if outer:
                end = num_blocks + sum(lengths.get(point, 0) for point in shared)
                if isinstance(result, Exception) or len(result) == end:
                    outer.finish(result)
                else:
                    outer.finish(result[:end].copy())
            with suppress(MemoryError):
                if not isinstance(result, Exception):
                    # A view of its own is freed after the save, even if a lease keeps the array.
                    data = self._track_memory(result[:]) if outer else result
                    blocks, *parts, _ = np.split(data, np.cumsum([num_blocks, *lengths.values()]))
                    snapshots = dict.fromkeys(keys.values()) | dict(
                        zip(map(keys.__getitem__, lengths), parts, strict=True)
                    )
                    self._save_queue.put(
                        _SaveJob(block_hashes, PrefixBlocks(first_block, blocks), snapshots, data)
                    )
                    return
            self._add_to_counter("prompt_cache_failed_writes", 1)

        allocate = outer.allocate if outer else self._allocate_blocks
        export = KVExport(first_block, allocate, finish, wanted)
        return export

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
        hashes, exported, snapshots, _ = job
        max_blocks = self._files.max_blocks(math.prod(self._cache.block_shape))
        hashes, room = hashes[:max_blocks], max_blocks - len(hashes)
        keys = [*hashes, *snapshots]
        self._touch_blocks(keys)  # or making room for the new blocks might evict these
        try:
            for index, block_hash in enumerate(hashes):
                if index < exported.first_block or self._files.contains(block_hash):
                    continue
                self._write_block(block_hash, exported.data[index - exported.first_block], keys)
                self._add_to_counter("prompt_cache_blocks_written", 1)
                self._last_write_failed = False
            for key, snapshot in snapshots.items():
                if snapshot is not None and len(snapshot) <= room and not self._files.contains(key):
                    self._write_block(key, snapshot, keys)
                    room -= len(snapshot)
        except OSError as error:
            if not self._last_write_failed:
                log.warning("Prompts are not being saved to disk: %s", error.strerror)
            self._last_write_failed = True
            self._add_to_counter("prompt_cache_failed_writes", 1)
        self._touch_blocks(keys)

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


def _snapshot_key(block_hashes: list[bytes], num_blocks: int) -> bytes:
    """Return what the snapshot after this many blocks is stored under. No block has such a hash."""
    return block_hashes[num_blocks - 1] + b"snapshot"
