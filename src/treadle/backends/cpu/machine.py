"""How many cores and how much memory this process may really use, in a container too."""

import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")


class Core(NamedTuple):
    node: int
    cpus: list[int]  # its hardware threads


class Placement(NamedTuple):
    """For each thread. An empty list leaves the choice to the system."""

    cpus: list[list[int]]
    nodes: list[int]


def cores(root: Path = ROOT) -> list[Core]:
    """The physical cores in this process's affinity mask, by NUMA node."""
    if hasattr(os, "sched_getaffinity"):
        cpus = os.sched_getaffinity(0)
    else:
        cpus = set(range(os.cpu_count() or 1))
    found: dict[str | int, Core] = {}
    for cpu in sorted(cpus):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
        siblings = _read(folder / "topology/thread_siblings_list") or cpu
        found.setdefault(siblings, Core(node, [])).cpus.append(cpu)
    return sorted(found.values())


def place_threads(threads: int, root: Path = ROOT) -> Placement:
    """Pins threads only if there is one for each core. With fewer, the machine is shared, and two
    servers that both chose the first cores would halve each other's speed."""
    own = cores(root)
    if threads != len(own) or threads == 1:
        return Placement([], [])
    nodes = [core.node for core in own]
    return Placement([core.cpus for core in own], nodes if len(set(nodes)) > 1 else [])


def processor_name(root: Path = ROOT) -> str:
    named = re.search(r"^model name\s*: (.+)", _read(root / "proc/cpuinfo"), re.MULTILINE)
    return named[1] if named else platform.machine()


def huge_pages(root: Path = ROOT) -> bool:
    """Whether the system gives transparent huge pages to memory that asks for them."""
    setting = _read(root / "sys/kernel/mm/transparent_hugepage/enabled")
    return "[always]" in setting or "[madvise]" in setting


def default_threads(root: Path = ROOT) -> int:
    """The least of the physical cores, the affinity and the cgroup quota, rounded down."""
    limits = [len(cores(root))]
    for group in _cgroups("cpu", root):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        quota = quota or _read(group / "cpu.cfs_quota_us")
        period = period or _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            limits.append(int(quota) // int(period))
    return max(min(limits), 1)


def available_memory(root: Path = ROOT) -> int:
    """Bytes that can be had without swapping or passing a cgroup's limit."""
    if kibibytes := _counters(root / "proc/meminfo").get("MemAvailable:"):
        limits = [kibibytes * 1024]
    else:
        limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _cgroups("memory", root):
        used = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
        stat = _counters(group / "memory.stat")
        # Cached files count as used, a checkpoint just downloaded among them, but they give way.
        cached = sum(
            stat.get(f"total_{kind}", stat.get(kind, 0))
            for kind in ("active_file", "inactive_file")
        )
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := _read(group / name)).isdigit():
                limits.append(int(limit) - max(int(used or 0) - cached, 0))
    return max(min(limits), 0)


def _cgroups(controller: str, root: Path) -> Iterator[Path]:
    """The process's cgroup and its ancestors, version 1 or 2. Any of them may hold a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(name.lstrip("/"))
            yield from (mount / path for path in (own, *own.parents))


def _counters(path: Path) -> dict[str, int]:
    rows = map(str.split, _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
