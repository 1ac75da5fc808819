"""Starts a model's workers as child processes on this machine."""

import logging
import os
import tempfile
from contextlib import ExitStack

from treadle.backends.cpu import _kernels
from treadle.distributed.placement import Placement, RankPlacement
from treadle.distributed.worker import run_worker
from treadle.ipc.child import ChildProcess, reserve_standard_fds


def start_local_workers(world_size: int, cleanup: ExitStack) -> Placement:
    """Start a process for each rank but the first, with memory that all the ranks share.

    Closing `cleanup` kills them. The memory has no name, so it goes with the last process that has
    it open.
    """
    reserve_standard_fds()
    if hasattr(os, "memfd_create"):
        shm_fd = os.memfd_create("treadle-ranks")
        cleanup.callback(os.close, shm_fd)
    else:
        shm_fd = cleanup.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
    os.ftruncate(shm_fd, _kernels.ShmCommunicator.shared_bytes(world_size))
    ranks = [RankPlacement(None, "127.0.0.1", 0, world_size)]
    for rank in range(1, world_size):
        child = ChildProcess(run_worker, f"Rank {rank}", logging.ERROR, [shm_fd])
        cleanup.callback(child.kill)
        ranks.append(RankPlacement(child.channel, "127.0.0.1", rank, world_size))
    return Placement(ranks, shm_fd)
