"""Copies prompts' KV blocks out of the cache for the KV connectors, without holding up a step."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from treadle.backends.base import KVBlocks, Snapshot
from treadle.engine.messages import KVExport
from treadle.engine.runner import ModelRunner
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import Sequence

PIECE_BYTES = 4 << 20  # copied at a time
IDLE_WAIT_SECONDS = 0.005  # for a copy, before an engine with nothing else to do looks for requests


class _Copy(NamedTuple):
    """Describes an export that is under way."""

    blocks: list[int]
    snapshots: list[Snapshot]
    pieces: Iterator[None]  # copies one piece for each item
    done: threading.Event


class BlockExporter:
    """Holds each export's blocks in the pool until they have been copied, one export at a time.

    A background thread copies them where it may read the cache. Otherwise, as on an accelerator or
    with several ranks, the engine's thread copies some pieces between one step and the next.
    """

    def __init__(self, scheduler: Scheduler, runner: ModelRunner) -> None:
        self._pool, self._snapshots, self._runner = scheduler.pool, scheduler.snapshots, runner
        self._block_size = scheduler.block_size
        self._copies = deque[_Copy]()
        self._executor = ThreadPoolExecutor(1, "kv-export")

    @property
    def is_busy(self) -> bool:
        return bool(self._copies)

    def snapshot_length(self, num_blocks: int) -> int:
        """Return how many KV blocks' bytes hold the snapshot that follows this many blocks."""
        if not (self._snapshots and num_blocks):
            return 0
        num_bytes = self._runner.snapshot_bytes(len(self._snapshots.window_range(num_blocks)))
        return -(-num_bytes // math.prod(self._runner.block_shape))

    def start(self, export: KVExport, sequence: Sequence) -> None:
        """Begin to copy a computed prompt's blocks, unless the export has no memory for them."""
        end_block = sequence.request.num_transferable_blocks(self._block_size)
        blocks, snapshots = sequence.blocks[export.first_block : end_block], {}
        for point in export.snapshots:
            if self._snapshots and (found := self._snapshots.locate(sequence.block_hashes, point)):
                snapshots[point] = found
        export.snapshots = list(snapshots)
        try:
            buffer = export.allocate(len(blocks) + sum(map(self.snapshot_length, snapshots)))
        except Exception as error:
            export.finish(error)
            return
        done = threading.Event()
        pieces = self._copy_pieces(export, blocks, snapshots, buffer, done)
        if self._runner.is_cache_local:
            self._executor.submit(list, pieces)
        self._pool.acquire(blocks)
        for snapshot in snapshots.values():
            assert self._snapshots
            self._snapshots.acquire(snapshot)
        self._copies.append(_Copy(blocks, list(snapshots.values()), pieces, done))

    def advance(self, step_seconds: float | None) -> None:
        """Release the blocks that have been copied, after a step that took this long, or none.

        If the copying is this thread's job, it first copies for about as long as the step took.
        """
        deadline = time.perf_counter() + (step_seconds or 0)
        while self._copies:
            blocks, snapshots, pieces, done = self._copies[0]
            if self._runner.is_cache_local:
                if not done.wait(IDLE_WAIT_SECONDS if step_seconds is None else 0):
                    return
            else:
                next(pieces, None)
            if done.is_set():
                self._pool.release(blocks)
                for snapshot in snapshots:
                    assert self._snapshots
                    self._snapshots.release(snapshot)
                self._copies.popleft()
            elif time.perf_counter() > deadline:
                return

    def _copy_pieces(
        self,
        export: KVExport,
        blocks: list[int],
        snapshots: dict[int, Snapshot],
        buffer: KVBlocks,
        done: threading.Event,
    ) -> Iterator[None]:
        """Copy the blocks into the buffer, pausing between pieces, and then finish the export."""
        num_blocks = max(PIECE_BYTES * len(buffer) // max(buffer.nbytes, 1), 1)
        try:
            for first in range(0, len(blocks), num_blocks):
                if first:
                    yield
                piece = slice(first, min(first + num_blocks, len(blocks)))
                self._runner.read_blocks_into(blocks[piece], buffer[piece])
            end = len(blocks)
            for point, snapshot in snapshots.items():
                yield
                start, end = end, end + self.snapshot_length(point)
                self._runner.read_snapshot_into(snapshot, buffer[start:end])
        except Exception as error:
            export.finish(error.with_traceback(None))
        else:
            export.finish(buffer)
        finally:
            done.set()
