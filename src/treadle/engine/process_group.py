"""Defines what an engine needs of the other ranks that run its model."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Backend, Batch, KVBlocks, Snapshot
from treadle.engine.resources import WorkerResources


class ProcessGroup:
    """A group of a single process, in which every collective is a no-op.

    `treadle.distributed` has the subclasses for several ranks: Driver and Worker.
    """

    rank = 0
    failure_reason = ""  # why the ranks can no longer run

    def __init__(self, resources: WorkerResources | None = None) -> None:
        self.resources = resources  # None stands for the whole machine

    def all_reduce_min(self, number: int) -> int:
        """Return the minimum across ranks. Blocks until all ranks call it."""
        return number

    def barrier(self) -> None:
        """Block until all ranks call it."""
        self.all_reduce_min(0)

    def init_backend(self, backend: Backend) -> None:
        """Connect this rank's backend to the others', for the collectives inside the model."""

    def close(self) -> bool:
        """Stop the other ranks, and return whether any was still running."""
        return False

    def lockstep(self) -> AbstractContextManager[None]:
        """Return a context for work that all ranks do together, and so must not stop halfway."""
        return nullcontext()

    def broadcast_batch(self, batch: Batch) -> None:
        """Tell the other ranks to run the same forward pass, with all of its logits."""

    def gather_kv_heads(self, blocks: list[int], local: KVBlocks, total_kv_heads: int) -> KVBlocks:
        """Return these blocks with every rank's KV heads, given this rank's in `local`."""
        return local

    def scatter_kv_heads(self, blocks: list[int], data: KVBlocks) -> KVBlocks:
        """Send each other rank its KV heads of `data` to store, and return this rank's."""
        return data

    def gather_snapshot(self, snapshot: Snapshot, local: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return every rank's bytes of a snapshot in turn, given this rank's in `local`."""
        return local

    def scatter_snapshot(self, snapshot: Snapshot, data: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Send each other rank its bytes of a snapshot to store, and return this rank's."""
        return data
