"""Checks how cores and memory are counted, and how threads and weights are placed on them."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from treadle.backends.base import CacheShape
from treadle.backends.cpu import _kernels, machine
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.cpu.machine import available_memory, default_num_threads, place_threads
from treadle.engine.resources import WorkerResources

GIB = 1 << 30
CGROUP_V2 = {"proc/self/cgroup": "0::/pod/app"}
CGROUP_V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/x"
}
INTEL_ATOMS = "sys/devices/cpu_atom/cpus"


def capacities(*by_cpu):
    """Return the files in which Linux gives the capacity of each of an Arm processor's cores."""
    name = "sys/devices/system/cpu/cpu{}/cpu_capacity"
    return {name.format(cpu): capacity for cpu, capacity in enumerate(by_cpu)}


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
        ({INTEL_ATOMS: "4-7"}, range(8), 4),
        ({INTEL_ATOMS: "3,5-6"}, range(8), 5),
        ({INTEL_ATOMS: "2-7"}, range(8), 8),  # too many to leave out
        ({INTEL_ATOMS: "4-7"}, range(4, 8), 4),
        (capacities(400, 400, 400, 870, 870, 870, 870, 1024), range(8), 5),
        (capacities(*[1024] * 8), range(8), 8),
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


def test_threads_get_a_core_each_only_when_they_fill_the_machine(fake_machine):
    root = fake_machine({}, [0, 1, 8, 9])
    assert place_threads(2, root) == ([[0, 8], [1, 9]], [])
    assert place_threads(1, root) == place_threads(4, root) == ([], [])
    assert place_threads(7, fake_machine({})) == ([], [])


def test_fewer_threads_than_cores_are_divided_among_the_numa_nodes(fake_machine):
    links = {f"sys/devices/system/cpu/cpu{cpu}/node{cpu % 2}/cpulist": "" for cpu in range(8)}
    even, odd = [0, 2, 4, 6], [1, 3, 5, 7]
    assert place_threads(4, fake_machine(links, range(8))) == ([even, even, odd, odd], [0, 0, 1, 1])


@pytest.mark.parametrize("files", [{INTEL_ATOMS: "0-2"}, capacities(*[400] * 3, *[1024] * 3)])
def test_threads_take_the_performance_cores_first(fake_machine, files):
    root = fake_machine(files, range(6))
    assert place_threads(2, root).cpus == [[3, 4, 5]] * 2
    assert place_threads(3, root).cpus == [[3], [4], [5]]
    assert place_threads(4, root).cpus == [[3], [4], [5], [0, 1, 2]]
    assert place_threads(6, root).cpus == [[3], [4], [5], [0], [1], [2]]


@pytest.mark.parametrize(("printed", "threads"), [(b"8\n", 8), (b"", 10)])
def test_macos_counts_its_performance_cores(tmp_path, monkeypatch, printed, threads):
    def sysctl(command, **_):
        assert command[1:] == ["-n", "hw.perflevel0.physicalcpu"]
        return subprocess.CompletedProcess(command, 0, printed)

    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(subprocess, "run", sysctl)
    assert default_num_threads(tmp_path) == threads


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


@pytest.fixture
def numa_maps():
    """Return the file in which Linux lists this process's NUMA policies, or skip the test."""
    maps = Path("/proc/self/numa_maps")
    if not maps.exists() or re.search(r"Seccomp:\s+2", Path("/proc/self/status").read_text()):
        pytest.skip("this system has no NUMA policies, or may forbid them")
    return maps


@pytest.mark.parametrize(("experts", "policy"), [(1, "prefer:0"), (4, "interleave:0")])
def test_linux_reports_the_numa_policy_of_a_matrix(numa_maps, experts, policy):
    before = numa_maps.read_text().count(policy)
    device = _kernels.Device("portable", 2, [], [0, 0])
    matrix = _kernels.PackedMatrix(
        _kernels.Format.float32, experts, 2048, 2048, False, _kernels.Arithmetic.float32
    )
    device.allocate_matrix(matrix)
    assert numa_maps.read_text().count(policy) > before


def test_linux_reports_the_kv_cache_as_interleaved(numa_maps, monkeypatch):
    monkeypatch.setattr(machine, "place_threads", lambda _: ([], [0, 0]))
    backend, before = CpuBackend(threads=2), numa_maps.read_text().count("interleave:0")
    backend.allocate_cache(CacheShape(4, 4, 64), num_blocks=256, block_size=16)
    assert numa_maps.read_text().count("interleave:0") > before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins threads")
def test_the_log_says_whether_the_system_refused_a_placement(monkeypatch):
    def describe(cpu, nodes):
        monkeypatch.setattr(machine, "place_threads", lambda _: ([[cpu], [cpu]], nodes))
        return CpuBackend(threads=2).describe().removesuffix(", float32 arithmetic")

    assert describe(max(os.sched_getaffinity(0)), []).endswith("2 threads pinned to cores")
    refused = r"threads not pinned to cores \(.+\), weights not placed on 2 NUMA nodes \(.+\)$"
    assert re.search(refused, describe(1023, [0, 1023]))


def test_ranks_and_replicas_share_the_performance_cores(monkeypatch):
    cores = [machine.Core(0, [cpu], is_efficiency_core=cpu >= 4) for cpu in range(8)]
    monkeypatch.setattr(machine, "usable_cores", lambda root=None: cores)
    whole = WorkerResources.of_machine()
    assert [whole.partition(index, 2).cores for index in range(2)] == [[[0], [1]], [[2], [3]]]
    assert len(whole.partition(0, 1).cores) == 8  # so that --threads can still use them all
