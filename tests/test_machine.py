"""Checks how cores and memory are counted, and how threads and weights are placed on them."""

import os
import re
import sys
from pathlib import Path

import pytest

from treadle.backends.cpu import _kernels, machine
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.machine import available_memory, default_num_threads, place_threads

GIB = 1 << 30
CGROUP_V2 = {"proc/self/cgroup": "0::/pod/app"}
CGROUP_V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/x"
}


@pytest.fixture
def fake_machine(tmp_path, monkeypatch):
    """Return a function that writes the /proc and /sys of a machine, and returns their root.

    The machine has eight cores with two threads each, 64 GiB, and the given files. In a file's
    name, "@" stands for "sys/fs/cgroup/".
    """

    def build(files, affinity=range(16)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity), raising=False)
        siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        default_files = {siblings.format(cpu): f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)}
        default_files["proc/meminfo"] = f"MemTotal: 99999999 kB\nMemAvailable: {64 << 20} kB"
        for name, text in (default_files | files).items():
            path = tmp_path / name.replace("@", "sys/fs/cgroup/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{text}\n")
        return tmp_path

    return build


@pytest.mark.parametrize(
    ("files", "affinity", "threads"),
    [
        ({}, range(16), 8),
        ({}, [0, 1, 8], 2),
        (CGROUP_V2 | {"@pod/app/cpu.max": "max 100000"}, range(16), 8),
        (CGROUP_V2 | {"@pod/app/cpu.max": "390000 100000"}, range(16), 3),
        (
            CGROUP_V2 | {"@pod/app/cpu.max": "max 100000", "@pod/cpu.max": "200000 100000"},
            range(16),
            2,
        ),
        (CGROUP_V2 | {"@cpu.max": "50000 100000"}, range(16), 1),
        (
            CGROUP_V1 | {"@cpu/cpu.cfs_quota_us": 400000, "@cpu/cpu.cfs_period_us": 100000},
            range(16),
            4,
        ),
        (CGROUP_V1 | {"@cpu/cpu.cfs_quota_us": -1, "@cpu/cpu.cfs_period_us": 100000}, range(16), 8),
    ],
)
def test_default_threads_follow_the_cores_affinity_and_quota(
    fake_machine, files, affinity, threads
):
    assert default_num_threads(fake_machine(files, affinity)) == threads


@pytest.mark.parametrize(
    ("files", "gibibytes"),
    [
        ({}, 64),
        (CGROUP_V2 | {"@pod/app/memory.max": "max"}, 64),
        (CGROUP_V2 | {"@pod/memory.max": 8 * GIB, "@pod/memory.current": 3 * GIB}, 5),
        (
            CGROUP_V2
            | {
                "@memory.max": 8 * GIB,
                "@memory.current": 7 * GIB,
                "@memory.stat": f"inactive_file {6 * GIB}",
            },
            7,
        ),
        (
            CGROUP_V1
            | {"@memory/memory.limit_in_bytes": 4 * GIB, "@memory/memory.usage_in_bytes": GIB},
            3,
        ),
        (CGROUP_V1 | {"@memory/memory.limit_in_bytes": 2**63 - 4096}, 64),
    ],
)
def test_available_memory_follows_the_cgroup_limits(fake_machine, files, gibibytes):
    assert available_memory(fake_machine(files)) == gibibytes * GIB


def test_threads_are_pinned_only_when_they_fill_the_machine(fake_machine):
    root = fake_machine({}, [0, 1, 8, 9])
    assert place_threads(2, root) == ([[0, 8], [1, 9]], [])
    assert place_threads(1, root) == place_threads(4, root) == ([], [])


def test_threads_are_grouped_by_numa_node(fake_machine):
    links = {f"sys/devices/system/cpu/cpu{cpu}/node{cpu % 2}/cpulist": "" for cpu in range(4)}
    assert place_threads(4, fake_machine(links, range(4))) == ([[0], [2], [1], [3]], [0, 0, 1, 1])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins threads")
def test_linux_reports_a_worker_as_pinned_to_its_cpu():
    before = set(Path("/proc/self/task").iterdir())
    cpu = max(os.sched_getaffinity(0))
    _device = _kernels.Device("portable", 2, [[], [cpu]], [])
    [worker] = set(Path("/proc/self/task").iterdir()) - before
    assert os.sched_getaffinity(int(worker.name)) == {cpu}


@pytest.mark.parametrize(("experts", "policy"), [(1, "prefer:0"), (4, "interleave:0")])
def test_linux_reports_the_numa_policy_of_a_matrix(experts, policy):
    maps = Path("/proc/self/numa_maps")
    if not maps.exists() or re.search(r"Seccomp:\s+2", Path("/proc/self/status").read_text()):
        pytest.skip("this system has no NUMA policies, or may forbid them")
    before = maps.read_text().count(policy)
    device = _kernels.Device("portable", 2, [], [0, 0])
    _matrix = device.allocate_matrix(_kernels.Format.float32, experts, 2048, 2048, False)
    assert maps.read_text().count(policy) > before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins threads")
def test_the_log_says_whether_the_system_refused_a_placement(monkeypatch):
    def describe(cpu, nodes):
        monkeypatch.setattr(machine, "place_threads", lambda _: ([[cpu], [cpu]], nodes))
        return CpuBackend(threads=2).describe()

    assert describe(max(os.sched_getaffinity(0)), []).endswith("2 threads pinned to cores")
    refused = r"threads not pinned to cores \(.+\), weights not placed on 2 NUMA nodes \(.+\)$"
    assert re.search(refused, describe(1023, [0, 1023]))
