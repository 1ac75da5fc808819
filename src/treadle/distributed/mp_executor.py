"""Where a model's ranks run."""

import logging
import os
import tempfile
from contextlib import ExitStack
from typing import NamedTuple

from treadle.backends.cpu import _kernels
from treadle.distributed.worker import follow
from treadle.ipc.channel import Channel
from treadle.ipc.child import ChildProcess, fill_standard_files


class Host(NamedTuple):
    link: Channel | None  # the first rank is this process
    address: str
    place: tuple[int, int]  # its index among the ranks on its machine, and their count


class Hosts(NamedTuple):
    ranks: list[Host]
    memory: int | None = None  # a file descriptor
    first_card: int | None = None  # if set, every other rank sees only its own


def on_this_machine(count: int, cleanup: ExitStack) -> Hosts:
    """The shared memory has no name, so it goes with the last process that has it."""
    fill_standard_files()
    if hasattr(os, "memfd_create"):
        memory = os.memfd_create("treadle-ranks")
        cleanup.callback(os.close, memory)
    else:
        memory = cleanup.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
    os.ftruncate(memory, _kernels.Team.bytes(count))
    ranks = [Host(None, "127.0.0.1", (0, count))]
    for rank in range(1, count):
        child = ChildProcess(follow, f"Rank {rank}", logging.ERROR, [memory])
        cleanup.callback(child.end)
        ranks.append(Host(child.link, "127.0.0.1", (rank, count)))
    return Hosts(ranks, memory)
