"""Ranks that exchange through torch.distributed."""

import fcntl
import os
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed
from torch._C._distributed_c10d import TCPStore

from treadle.backends.base import ProcessGroupInfo
from treadle.errors import LoadError

GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


def join(team: ProcessGroupInfo, library: str) -> Callable[[], None]:
    if distributed.is_initialized():
        raise LoadError("This process already uses torch.distributed, so it cannot lead ranks.")
    if sys.platform == "linux":  # Gloo would take the address of the host's name
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface(team.host))
    listener = None if team.listener_fd is None else os.dup(team.listener_fd)
    store = TCPStore(
        *team.store_address, team.world_size, team.rank == 0, master_listen_fd=listener
    )
    distributed.init_process_group(library, store=store, rank=team.rank, world_size=team.world_size)

    def leave() -> None:
        if library == "nccl":  # destroying would wait for a rank that is gone
            distributed.distributed_c10d._abort_process_group()
        else:
            distributed.destroy_process_group()

    return leave


def gather(own: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, own)
    return parts


def gather_arrays(own: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    return [part.numpy() for part in gather(torch.from_numpy(own))]


def _interface(address: str) -> str:
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                reply = fcntl.ioctl(probe, GET_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    raise LoadError(f"No interface has the address {address}. Name one in GLOO_SOCKET_IFNAME.")
