"""Finds the cores and memory that this process may use, in a container too, and places threads.

The `root` parameters say where /proc and /sys are, so that tests can describe another machine.
"""

import os
import platform
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
# A core with less than this share of the best one's capacity is an efficiency core. The middle
# cores of an Arm processor with three kinds have more.
MIN_PERFORMANCE_CAPACITY = 0.6


class Core(NamedTuple):
    """Describes one physical core."""

    node: int  # its NUMA node
    cpus: list[int]  # its hardware threads
    is_efficiency_core: bool = False


class Placement(NamedTuple):
    """Says where the kernels' threads run. An empty list leaves the choice to the system."""

    cpus: list[list[int]]  # for each thread, the hardware threads that it is pinned to
    nodes: list[int]  # for each thread, the NUMA node on which its share of the weights goes


def usable_cores(root: Path = ROOT) -> list[Core]:
    """Return the physical cores in this process's affinity mask, sorted by NUMA node."""
    if hasattr(os, "sched_getaffinity"):
        cpus = os.sched_getaffinity(0)
    else:
        cpus = set(range(os.cpu_count() or 1))
    efficiency_cpus = _efficiency_cpus(cpus, root)
    by_siblings: dict[str | int, Core] = {}
    for cpu in sorted(cpus):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
        siblings = _read_or_empty(folder / "topology/thread_siblings_list") or cpu
        by_siblings.setdefault(siblings, Core(node, [], cpu in efficiency_cpus)).cpus.append(cpu)
    return sorted(by_siblings.values())


def place_threads(num_threads: int, root: Path = ROOT) -> Placement:
    """Choose the hardware threads and the NUMA node of each thread, performance cores first.

    With more threads than cores, or with one, the choice is left to the system.
    """
    cores = usable_cores(root)
    if not 1 < num_threads <= len(cores):
        return Placement([], [])
    performance_cores = [core for core in cores if not core.is_efficiency_core]
    efficiency_cores = [core for core in cores if core.is_efficiency_core]
    places = _spread_over(performance_cores, num_threads)
    places += _spread_over(efficiency_cores, num_threads - len(places))
    cpus, nodes = [place.cpus for place in places], [place.node for place in places]
    may_run_anywhere = len(cpus[0]) == sum(len(core.cpus) for core in cores)
    return Placement([] if may_run_anywhere else cpus, nodes if len(set(nodes)) > 1 else [])


def _spread_over(cores: list[Core], num_threads: int) -> list[Core]:
    """Return a place for each thread that these cores have room for, in the order of their nodes.

    Threads that fill the cores get one each. Fewer are divided among the NUMA nodes, and each gets
    all the cores of its node: the machine is then shared, and two servers that both chose the first
    cores would halve each other's speed.
    """
    if num_threads >= len(cores):
        return cores
    nodes = [cores[thread * len(cores) // num_threads].node for thread in range(num_threads)]
    return [
        Core(node, sorted(cpu for core in cores if core.node == node for cpu in core.cpus))
        for node in nodes
    ]


def processor_name(root: Path = ROOT) -> str:
    """Return the processor's model name, or its architecture if the system gives no name."""
    match = re.search(r"^model name\s*: (.+)", _read_or_empty(root / "proc/cpuinfo"), re.MULTILINE)
    return match[1] if match else platform.machine()


def has_huge_pages(root: Path = ROOT) -> bool:
    """Return whether the system gives transparent huge pages to memory that asks for them."""
    setting = _read_or_empty(root / "sys/kernel/mm/transparent_hugepage/enabled")
    return "[always]" in setting or "[madvise]" in setting


def default_cores(root: Path = ROOT) -> list[Core]:
    """Return the usable cores that are worth a thread.

    Every loop would wait for the last task on an efficiency core, so those are left out, unless
    they are two thirds of the cores and so too much of the processor to give up.
    """
    cores = usable_cores(root)
    performance_cores = [core for core in cores if not core.is_efficiency_core]
    return performance_cores if 3 * len(performance_cores) > len(cores) else cores


def default_num_threads(root: Path = ROOT) -> int:
    """Return the number of default cores, capped by any cgroup's quota (rounded down)."""
    limits = [len(default_cores(root))]
    for group in _cgroup_folders("cpu", root):
        quota, _, period = _read_or_empty(group / "cpu.max").partition(" ")
        quota = quota or _read_or_empty(group / "cpu.cfs_quota_us")
        period = period or _read_or_empty(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            limits.append(int(quota) // int(period))
    return max(min(limits), 1)


def available_memory(root: Path = ROOT) -> int:
    """Return the bytes that can be allocated without swapping or passing a cgroup's limit."""
    if kibibytes := _read_counters(root / "proc/meminfo").get("MemAvailable:"):
        limits = [kibibytes * 1024]
    else:
        limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _cgroup_folders("memory", root):
        used = _read_or_empty(group / "memory.current") or _read_or_empty(
            group / "memory.usage_in_bytes"
        )
        stat = _read_counters(group / "memory.stat")
        # Cached files count as used, a checkpoint just downloaded too, but can be evicted.
        cached = sum(
            stat.get(f"total_{kind}", stat.get(kind, 0))
            for kind in ("active_file", "inactive_file")
        )
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := _read_or_empty(group / name)).isdigit():
                limits.append(int(limit) - max(int(used or 0) - cached, 0))
    return max(min(limits), 0)


def _efficiency_cpus(cpus: set[int], root: Path) -> set[int]:
    """Return those of the logical CPUs that belong to a hybrid processor's efficiency cores."""
    if platform.system() == "Darwin" and not (root / "sys").exists():
        # macOS only counts its fastest cores. It pins no threads, so any numbers serve.
        return set(sorted(cpus)[_sysctl("hw.perflevel0.physicalcpu") or len(cpus) :])
    if intel_atoms := _read_or_empty(root / "sys/devices/cpu_atom/cpus"):
        return cpus & _parse_cpu_list(intel_atoms)
    capacities = {
        cpu: int(_read_or_empty(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity") or 0)
        for cpu in cpus
    }
    threshold = MIN_PERFORMANCE_CAPACITY * max(capacities.values())
    return {cpu for cpu in cpus if capacities[cpu] < threshold}


def _parse_cpu_list(text: str) -> set[int]:
    """Return the numbers in one of Linux's lists, such as "0-3,8"."""
    ranges = [part.split("-") for part in text.split(",")]
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _sysctl(name: str) -> int:
    """Return one of macOS's numeric settings, or 0 if this version does not have it."""
    try:
        return int(subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True).stdout)
    except (OSError, ValueError):
        return 0


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folders of this process's cgroup (v1 or v2) and its ancestors, which limit it."""
    for line in _read_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(name.lstrip("/"))
            yield from (mount / path for path in (group, *group.parents))


def _read_counters(path: Path) -> dict[str, int]:
    """Parse a file of "name number" lines, such as /proc/meminfo. Other lines are skipped."""
    rows = map(str.split, _read_or_empty(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read_or_empty(path: Path) -> str:
    """Return a file's text, stripped, or "" if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
