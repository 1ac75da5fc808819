"""Finds how many cores and how much memory this process may use, inside a container too.

The `root` parameters say where /proc and /sys are, so that tests can describe another machine.
"""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")


class Core(NamedTuple):
    """Describes one physical core."""

    node: int  # its NUMA node
    cpus: list[int]  # its hardware threads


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
    by_siblings: dict[str | int, Core] = {}
    for cpu in sorted(cpus):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
        siblings = _read_or_empty(folder / "topology/thread_siblings_list") or cpu
        by_siblings.setdefault(siblings, Core(node, [])).cpus.append(cpu)
    return sorted(by_siblings.values())


def place_threads(num_threads: int, root: Path = ROOT) -> Placement:
    """Choose a core and a NUMA node for each thread, but only if there is one thread for each core.

    With fewer, the machine is shared, and two servers that both chose the first cores would halve
    each other's speed.
    """
    cores = usable_cores(root)
    if num_threads != len(cores) or num_threads == 1:
        return Placement([], [])
    nodes = [core.node for core in cores]
    return Placement([core.cpus for core in cores], nodes if len(set(nodes)) > 1 else [])


def processor_name(root: Path = ROOT) -> str:
    """Return the processor's model name, or its architecture if the system gives no name."""
    match = re.search(r"^model name\s*: (.+)", _read_or_empty(root / "proc/cpuinfo"), re.MULTILINE)
    return match[1] if match else platform.machine()


def has_huge_pages(root: Path = ROOT) -> bool:
    """Return whether the system gives transparent huge pages to memory that asks for them."""
    setting = _read_or_empty(root / "sys/kernel/mm/transparent_hugepage/enabled")
    return "[always]" in setting or "[madvise]" in setting


def default_num_threads(root: Path = ROOT) -> int:
    """Return the number of usable physical cores, capped by any cgroup's quota (rounded down)."""
    limits = [len(usable_cores(root))]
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
