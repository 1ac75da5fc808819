"""Divides a machine's cores, memory and devices among ranks and replicas."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from treadle.backends.cpu import machine


@dataclass(frozen=True)
class WorkerResources:
    """Describes the part of a machine that one rank or replica may use."""

    cores: list[list[int]]  # each core's hardware threads, in the order of the NUMA nodes
    num_threads: int
    memory_bytes: int
    first_device: int = 0  # an index among the visible accelerators
    slow_cores: list[list[int]] = field(default_factory=list)  # left out of parts
    num_replicas: int = 1  # on this machine, which share the pages of a weight cache

    @classmethod
    def of_machine(cls) -> "WorkerResources":
        """Return all that the calling thread may use now, under its affinity and its cgroup."""
        cores = [core.cpus for core in machine.usable_cores()]
        default_cores = [core.cpus for core in machine.default_cores()]
        slow_cores = [core for core in cores if core not in default_cores]
        return cls(cores, machine.default_num_threads(), machine.available_memory(), 0, slow_cores)

    def partition(self, index: int, num_parts: int, num_devices: int = 1) -> "WorkerResources":
        """Return part `index` of `num_parts` even parts, each with `num_devices` accelerators.

        With a part for each NUMA node, each has that node's cores. With more parts than cores,
        every part has all of them.
        """
        slow_cores = self.slow_cores if num_parts > 1 else []
        shared_cores = [core for core in self.cores if core not in slow_cores]
        num_cores = len(shared_cores)
        cores = shared_cores[num_cores * index // num_parts : num_cores * (index + 1) // num_parts]
        max_threads = self.num_threads // num_parts + (self.num_threads == num_cores)
        return WorkerResources(
            cores if num_parts <= num_cores else self.cores,
            max(min(max_threads, len(cores)), 1),
            self.memory_bytes // num_parts,
            self.first_device + index * num_devices,
            self.slow_cores,
            self.num_replicas,
        )

    def pin_thread(self) -> None:
        """Pin the calling thread, and the threads that it starts later, to these cores.

        The memory that they touch first then lies on these cores' NUMA nodes.
        """
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [cpu for core in self.cores for cpu in core])

    @contextmanager
    def pinned(self) -> Iterator[None]:
        """Pin the calling thread to these cores, and restore its affinity on exit."""
        previous = WorkerResources.of_machine()
        self.pin_thread()
        try:
            yield
        finally:
            previous.pin_thread()
