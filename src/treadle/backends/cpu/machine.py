"""How many cores and how much memory this process may really use, in a container too."""

import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def default_threads(root: Path = ROOT) -> int:
    """The least of the physical cores, the affinity and the cgroup quota, rounded down."""
    if hasattr(os, "sched_getaffinity"):
        cpus = os.sched_getaffinity(0)
    else:
        cpus = set(range(os.cpu_count() or 1))
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    limits = [len({_read(root / topology.format(cpu)) or cpu for cpu in cpus})]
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
