"""Keeps prompts' KV blocks on disk, so that they outlast the prefix cache and the server."""

import logging
import math
import queue
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from treadle.engine.core import EngineCore, KVCacheView, OutputCallback
from treadle.engine.messages import AddRequests, EngineOutput, PrefixBlocks
from treadle.kv_transfer.block_files import BlockFiles
from treadle.kv_transfer.connector import KVConnector

log = logging.getLogger(__name__)

MAX_CONCURRENT_LOADS = 2


class _PendingSave(NamedTuple):
    """Describes a prompt whose blocks are to be saved once the engine has computed them."""

    block_hashes: list[bytes]  # filled in by the look-up on disk
    keep_in_output: bool  # an outer connector wants the exported blocks too


class _SaveJob(NamedTuple):
    """Asks the writer thread to save a prompt's new blocks, and to mark all of them as used."""

    block_hashes: list[bytes]
    exported: PrefixBlocks | None  # None if all of them were on disk already


class DiskKVConnector(KVConnector):
    """Loads a prompt's KV blocks from files before it runs, and saves the new ones afterwards.

    The engine's thread copies the new blocks out of the KV cache. A background thread writes them.
    """

    held_bytes_gauge = "prompt_cache_held_bytes"

    def __init__(
        self, inner: EngineCore, cache: KVCacheView, max_bytes: int, files: BlockFiles
    ) -> None:
        super().__init__(inner, cache, max_bytes)
        self._files = files
        self._last_write_failed = False
        self._load_slots = threading.Semaphore(MAX_CONCURRENT_LOADS)
        self._pending_saves: dict[int, _PendingSave] = {}  # by request id
        self._save_queue = queue.SimpleQueue[_SaveJob | None]()  # None stops the writer
        self._writer = threading.Thread(target=self._save_loop, daemon=True)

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
        request = message.requests[0]
        if request.num_transferable_blocks(self._cache.block_size):
            keep_in_output = request.export_from_block is not None
            self._pending_saves[request.id] = _PendingSave([], keep_in_output)
            self._deferred.add(message.requests, partial(self._load_blocks, message))
        else:
            self._inner.send(message)

    def _on_abort(self, request_id: int) -> None:
        self._pending_saves.pop(request_id, None)

    def _on_output(self, output: EngineOutput) -> None:
        pending = self._pending_saves.pop(output.request_id, None)
        if pending is None:
            return
        exported = output.exported_blocks
        if not pending.keep_in_output:
            output.exported_blocks = None
        try:
            if exported:
                # A view of its own is freed after the save, even if a lease keeps the array.
                exported = exported._replace(data=self._track_memory(exported.data[:]))
            self._save_queue.put(_SaveJob(pending.block_hashes, exported))
        except MemoryError:  # the disk is behind
            self._add_to_counter("prompt_cache_failed_writes", 1)

    def _load_blocks(self, message: AddRequests) -> AddRequests:
        """Return one prompt's requests with the blocks that the disk has and the engine lacks.

        The first request also asks the engine to export those that the disk lacks. Nothing is read
        if the message has blocks already, or if the prompt's logprobs must be computed anyway.
        """
        request, *other_choices = message.requests
        imported = message.imported_blocks
        with self._load_slots:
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
        if pending := self._pending_saves.get(request.id):
            pending.block_hashes.extend(hashes)
        if request.export_from_block is None:
            request = replace(request, export_from_block=num_stored)
        return AddRequests([request, *other_choices], imported)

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
                if not exported or index < exported.first_block or self._files.contains(block_hash):
                    continue
                self._files.write(block_hash, exported.data[index - exported.first_block])
                self._add_to_counter("prompt_cache_blocks_written", 1)
                self._last_write_failed = False
        except OSError as error:
            if not self._last_write_failed:
                log.warning("Prompts are not being saved to disk: %s", error.strerror)
            self._last_write_failed = True
            self._add_to_counter("prompt_cache_failed_writes", 1)
        self._touch_blocks(hashes)

    def _touch_blocks(self, block_hashes: list[bytes]) -> None:
        """Mark a prompt's files as used, last first, so a prefix outlives its continuations."""
        for block_hash in reversed(block_hashes):
            self._files.touch(block_hash)
