"""The kernels that this CPU cannot run, against the portable ones: under qemu, or over SIMDe and a
model of AMX's tiles. See tests/native/. And the kernels under sanitizers."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from treadle.backends.cpu import _kernels

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or platform.machine() != "x86_64", reason="emulates from x86-64 Linux"
)


def needs(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def output(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(folder, *settings):
    cmake = needs("cmake")
    options = [f"-D{setting}" for setting in ("TREADLE_WERROR=ON", *settings)]
    output(cmake, "-S", ROOT, "-B", folder, *options)
    output(cmake, "--build", folder, "--parallel", os.cpu_count())
    return folder / "compare"


@pytest.mark.slow
def test_avx512_vnni_and_amx(tmp_path):
    if "avx2" not in _kernels.instruction_sets() or not Path("/usr/include/simde").exists():
        pytest.skip("needs AVX2 and libsimde-dev")
    program = build(tmp_path, "TREADLE_EMULATE=ON", "CMAKE_CXX_FLAGS=-O1")
    assert output(program).split() == ["amx", "avx2", "avx512", "avx512_vnni"]


@pytest.fixture(scope="module")
def arm_program(tmp_path_factory):
    needs("qemu-aarch64")
    return build(
        tmp_path_factory.mktemp("arm"),
        "CMAKE_SYSTEM_NAME=Linux",
        "CMAKE_SYSTEM_PROCESSOR=aarch64",
        f"CMAKE_CXX_COMPILER={needs('aarch64-linux-gnu-g++')}",
        "CMAKE_CXX_FLAGS=-O1 -static",
    )


@pytest.mark.parametrize(
    ("cpu", "sets"),
    [
        ("cortex-a53", ["neon"]),
        pytest.param("neoverse-n1", ["neon", "neon_dotprod"], marks=pytest.mark.slow),
        pytest.param("max", ["neon", "neon_dotprod", "neon_i8mm"], marks=pytest.mark.slow),
    ],
)
def test_arm(arm_program, cpu, sets):
    assert output("qemu-aarch64", "-cpu", cpu, arm_program).split() == sets


def test_the_kernel_tests_under_sanitizers(tmp_path):
    runtimes = [
        output(needs("g++"), f"-print-file-name=lib{name}.so") for name in ("asan", "stdc++")
    ]
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path]
    output(*install, "--config-settings=cmake.define.TREADLE_SANITIZE=ON", ROOT)
    [library] = tmp_path.rglob("_kernels*.so")
    assert b"__asan_report_load" in library.read_bytes()
    script = f"""
import importlib.util as util, sys, pytest
spec = util.spec_from_file_location("treadle.backends.cpu._kernels", {str(library)!r})
sys.modules[spec.name] = util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
from treadle.backends.cpu.backend import _kernels
assert _kernels.__file__ == spec.origin
sys.exit(pytest.main(["-q", "--capture=sys", {str(ROOT / "tests/test_kernels.py")!r}]))
"""
    preload = f"LD_PRELOAD={' '.join(map(str.strip, runtimes))}"
    output("env", preload, "ASAN_OPTIONS=detect_leaks=0", sys.executable, "-c", script)
