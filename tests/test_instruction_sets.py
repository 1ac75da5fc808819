"""Tests builds for chosen instruction sets, and the kernels that this CPU may be unable to run.

Those are compared with the portable kernels under qemu, or over SIMDe and a model of AMX's tiles.
See tests/native/.
"""

import os
import platform
import sys
from pathlib import Path

import pytest
from native_builds import (
    ROOT,
    build_extension,
    check_output,
    emulator,
    python_with_extension,
    require_program,
    run,
)

from treadle import LoadError
from treadle.backends.cpu import _kernels
from treadle.backends.cpu.backend import CpuBackend

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() != "x86_64", reason="emulates from x86-64 Linux"
)


def configure_command(folder, *settings):
    options = [f"-D{setting}" for setting in ("TREADLE_WERROR=ON", *settings)]
    return require_program("cmake"), "-S", ROOT, "-B", folder, *options


def build_compare(folder, *settings):
    """Build tests/native/compare.cpp, reusing what is already compiled in the folder."""
    check_output(*configure_command(folder, *settings))
    check_output("cmake", "--build", folder, "--parallel", os.cpu_count())
    return folder / "compare"


@pytest.mark.slow
def test_vnni_avx512_and_amx(tmp_path):
    if "avx2" not in _kernels.instruction_sets() or not Path("/usr/include/simde").exists():
        pytest.skip("needs AVX2 and libsimde-dev")
    # Optimising SIMDe takes several times longer than it saves.
    program = build_compare(tmp_path, "TREADLE_EMULATE=ON", "CMAKE_CXX_FLAGS=-O0")
    assert check_output(program).split() == ["amx", "avx2", "avx512", "avx512_vnni", "avx_vnni"]


@pytest.fixture(scope="module")
def arm_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("arm")


@pytest.mark.parametrize(
    ("cpu", "built", "expected"),
    [
        ("cortex-a53", "portable,neon", ["neon"]),
        pytest.param("cortex-a53", "all", ["neon"], marks=pytest.mark.slow),
        pytest.param("neoverse-n1", "all", ["neon", "neon_dotprod"], marks=pytest.mark.slow),
        pytest.param("max", "all", ["neon", "neon_dotprod", "neon_i8mm"], marks=pytest.mark.slow),
    ],
)
def test_arm(arm_folder, cpu, built, expected):
    qemu = require_program("qemu-aarch64")
    program = build_compare(
        arm_folder,
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        f"CMAKE_CXX_COMPILER={require_program('aarch64-linux-gnu-g++')}",
        "CMAKE_CXX_FLAGS=-Og -static",
        f"TREADLE_BUILD_ISAS={built}",
    )
    assert check_output(qemu, "-cpu", cpu, program).split() == expected


def test_a_native_build_compiles_the_set_that_would_run(tmp_path, monkeypatch):
    command = configure_command(tmp_path, "TREADLE_BUILD_ISAS=native")
    monkeypatch.delenv("TREADLE_ISA", raising=False)
    assert f"Compiling kernels for {_kernels.instruction_sets()[0]}\n" in check_output(*command)
    monkeypatch.setenv("TREADLE_ISA", "portable")
    assert "Compiling kernels for portable\n" in check_output(*command)
    monkeypatch.setenv("TREADLE_ISA", "neon")
    result = run(*command)
    assert result.returncode and "this CPU runs only portable" in result.stderr


@pytest.mark.parametrize("names", ["", "avx2,neon"])
def test_a_build_refuses_sets_that_do_not_exist(tmp_path, names):
    result = run(*configure_command(tmp_path, f"TREADLE_BUILD_ISAS={names}"))
    assert result.returncode and f"TREADLE_BUILD_ISAS is '{names}'" in result.stderr


def test_asking_for_a_missing_set_says_how_to_rebuild(monkeypatch):
    monkeypatch.setenv("TREADLE_ISA", "neon")
    with pytest.raises(LoadError, match=r"TREADLE_ISA is 'neon'.*portable.*make -B serve"):
        CpuBackend()


@pytest.fixture(scope="module")
def describe_avx2_build(tmp_path_factory):
    """Return a command that describes the backend of a build that has only AVX2's kernels."""
    # Unoptimised, nothing is inlined, so the linker has the most copies of functions to pick from.
    library = build_extension(
        tmp_path_factory.mktemp("avx2"), "TREADLE_BUILD_ISAS=avx2", "CMAKE_CXX_FLAGS_RELEASE=-O0"
    )
    code = "from treadle.backends.cpu.backend import CpuBackend; print(CpuBackend().describe())"
    return python_with_extension(library, code)


@pytest.mark.slow
def test_a_build_for_one_set_is_refused_on_an_older_cpu(describe_avx2_build, monkeypatch):
    monkeypatch.delenv("TREADLE_ISA", raising=False)
    older = run(*emulator("Nehalem"), *describe_avx2_build)
    assert older.returncode == 1
    assert "no kernels that this CPU can run. Rebuild with" in older.stderr


@pytest.mark.slow
def test_a_build_for_one_set_runs_on_matching_and_newer_cpus(describe_avx2_build, monkeypatch):
    monkeypatch.delenv("TREADLE_ISA", raising=False)
    matching = run(*emulator("Haswell"), *describe_avx2_build)
    assert "avx2 kernels" in matching.stdout and "Rebuild" not in matching.stderr

    if "avx512" in _kernels.instruction_sets():
        newer = run(*describe_avx2_build)
        assert "avx2 kernels" in newer.stdout and "only slower ones. Rebuild" in newer.stderr
        monkeypatch.setenv("TREADLE_ISA", "avx2")
        chosen = run(*describe_avx2_build)
        assert "avx2 kernels" in chosen.stdout and "Rebuild" not in chosen.stderr
