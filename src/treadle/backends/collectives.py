"""Connects the ranks of one model through torch.distributed, and gathers tensors from them."""

import fcntl
import os
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed
from torch._C._distributed_c10d import TCPStore

from treadle.backends.base import ProcessGroupInfo
from treadle.errors import LoadError

SIOCGIFADDR = 0x8915  # Linux's ioctl that reads an interface's address


def init_process_group(info: ProcessGroupInfo, library: str) -> Callable[[], None]:
    """Join the other ranks through `library` (such as "gloo"), and return a function to leave.

    Blocks until all ranks call it. A process can be in only one group at a time.
    """
    if distributed.is_initialized():
        raise LoadError("This process already uses torch.distributed, so it cannot lead ranks.")
    listener = None if info.listener_fd is None else os.dup(info.listener_fd)
    with _gloo_interface(info.host):
        store = TCPStore(
            *info.store_address, info.world_size, info.rank == 0, master_listen_fd=listener
        )
        distributed.init_process_group(
            library, store=store, rank=info.rank, world_size=info.world_size
        )

    def leave() -> None:
        if library == "nccl":  # destroying would wait for a rank that is gone
            distributed.distributed_c10d._abort_process_group()
        else:
            distributed.destroy_process_group()

    return leave


def all_gather(tensor: Tensor) -> list[Tensor]:
    """Return every rank's tensor, in order of rank. All ranks must call it with the same shape."""
    parts = [torch.empty_like(tensor) for _ in range(distributed.get_world_size())]
    distributed.all_gather(parts, tensor)
    return parts


def all_gather_arrays(array: NDArray[np.float32]) -> list[NDArray[np.float32]]:
    """Return every rank's numpy array, in order of rank. All must call it with the same shape."""
    return [part.numpy() for part in all_gather(torch.from_numpy(array))]


@contextmanager
def _gloo_interface(address: str) -> Iterator[None]:
    """Have Gloo use this address's interface, and not that of the host's name, within the block.

    The variable must not stay, or later groups and child processes would take the same interface.
    """
    if sys.platform != "linux" or "GLOO_SOCKET_IFNAME" in os.environ:
        yield
        return
    os.environ["GLOO_SOCKET_IFNAME"] = _interface_name(address)
    try:
        yield
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]


def _interface_name(address: str) -> str:
    """Return the name of the network interface that has this IPv4 address, or raise LoadError."""
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # it has no address
                reply = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    raise LoadError(f"No interface has the address {address}. Name one in GLOO_SOCKET_IFNAME.")
