"""Describes where an executor has started a model's ranks."""

from typing import NamedTuple

from treadle.ipc.channel import Channel


class RankPlacement(NamedTuple):
    """Says which machine one rank runs on, and how the driver reaches it."""

    channel: Channel | None  # None for rank 0, which is the driver's own process
    address: str
    local_rank: int  # its index among the ranks on its machine
    local_world_size: int  # their number


class Placement(NamedTuple):
    """Says where all of a model's ranks run."""

    ranks: list[RankPlacement]
    shm_fd: int | None = None  # the file descriptor of memory that all the ranks share
    # The accelerator that is reserved for the driver. If set, each worker sees only its own.
    driver_device: int | None = None
