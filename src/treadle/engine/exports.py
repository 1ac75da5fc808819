"""Copies prompts' KV blocks out of the cache for the KV connectors, without holding up a step."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from treadle.backends.base import KVBlocks
from treadle.engine.block_pool import BlockPool
from treadle.engine.messages import KVExport
from treadle.engine.runner import ModelRunner

PIECE_BYTES = 4 << 20  # copied at a time
IDLE_WAIT_SECONDS = 0.005  # for a copy, before an engine with nothing else to do looks for requests


class _Copy(NamedTuple):
    """Describes an export that is under way."""

    blocks: list[int]
    pieces: Iterator[None]  # copies one piece for each item
    done: threading.Event


class BlockExporter:
    """Holds each export's blocks in the pool until they have been copied, one export at a time.

    A background thread copies them where it may read the cache. Otherwise, as on an accelerator or
    with several ranks, the engine's thread copies some pieces between one step and the next.
    """

    def __init__(self, pool: BlockPool, runner: ModelRunner) -> None:
        self._pool, self._runner = pool, runner
        self._copies = deque[_Copy]()
        self._executor = ThreadPoolExecutor(1, "kv-export")

    @property
    def is_busy(self) -> bool:
        return bool(self._copies)

    def start(self, export: KVExport, blocks: list[int]) -> None:
        """Begin to copy these computed blocks, unless the export has no memory for them."""
        try:
            buffer = export.allocate(len(blocks))
        except Exception as error:
            export.finish(error)
            return
        done = threading.Event()
        pieces = self._copy_pieces(export, blocks, buffer, done)
        if self._runner.is_cache_local:
            self._executor.submit(list, pieces)
        self._pool.acquire(blocks)
        self._copies.append(_Copy(blocks, pieces, done))

    def advance(self, step_seconds: float | None) -> None:
        """Release the blocks that have been copied, after a step that took this long, or none.

        If the copying is this thread's job, it first copies for about as long as the step took.
        """
        deadline = time.perf_counter() + (step_seconds or 0)
        while self._copies:
            blocks, pieces, done = self._copies[0]
            if self._runner.is_cache_local:
                if not done.wait(IDLE_WAIT_SECONDS if step_seconds is None else 0):
                    return
            else:
                next(pieces, None)
            if done.is_set():
                self._pool.release(blocks)
                self._copies.popleft()
            elif time.perf_counter() > deadline:
                return

    def _copy_pieces(
        self, export: KVExport, blocks: list[int], buffer: KVBlocks, done: threading.Event
    ) -> Iterator[None]:
        """Copy the blocks into the buffer, pausing between pieces, and then finish the export."""
        num_blocks = max(PIECE_BYTES * len(blocks) // max(buffer.nbytes, 1), 1)
        try:
            for first in range(0, len(blocks), num_blocks):
                if first:
                    yield
                piece = slice(first, first + num_blocks)
                self._runner.read_blocks_into(blocks[piece], buffer[piece])
        except Exception as error:
            export.finish(error.with_traceback(None))
        else:
            export.finish(buffer)
        finally:
            done.set()
