"""Runs the kernels under AddressSanitizer and UBSan, and the thread pool under ThreadSanitizer."""

import platform
import sys

import pytest
from native_builds import (
    ROOT,
    build_extension,
    check_output,
    python_with_extension,
    require_program,
    run,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses GCC's sanitizers on Linux")


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="builds the AVX2 kernels")
def test_the_kernel_tests_under_sanitizers(tmp_path):
    runtimes = [
        check_output(require_program("g++"), f"-print-file-name=lib{name}.so").strip()
        for name in ("asan", "stdc++")
    ]
    library = build_extension(tmp_path, "TREADLE_SANITIZE=ON", "TREADLE_BUILD_ISAS=portable,avx2")
    assert b"__asan_report_load" in library.read_bytes()
    files = [str(ROOT / f"tests/test_{name}.py") for name in ("kernels", "arithmetic")]
    int16_tests = "avx2 and (attention or latent or sums or zero) and not 576 and not 136"
    arguments = ["-q", "--capture=sys", *files, "-k", f"test_kernels.py or ({int16_tests})"]
    python = python_with_extension(library, f"import pytest; sys.exit(pytest.main({arguments}))")
    check_output("env", f"LD_PRELOAD={' '.join(runtimes)}", "ASAN_OPTIONS=detect_leaks=0", *python)


@pytest.fixture(scope="module")
def stress_program(tmp_path_factory):
    program = tmp_path_factory.mktemp("tsan") / "thread_pool_stress"
    flags = ["-std=c++20", "-O1", "-g1", "-fsanitize=thread", "-Wall", "-Wextra", "-Werror"]
    sources = [
        ROOT / "tests/native/thread_pool_stress.cpp",
        ROOT / "csrc/runtime/thread_pool.cpp",
        ROOT / "csrc/runtime/memory.cpp",
    ]
    check_output(require_program("g++"), *flags, "-I", ROOT / "csrc", *sources, "-o", program)
    assert b"__tsan_write" in program.read_bytes()
    return program


@pytest.mark.parametrize("num_threads", [1, 2, 3, 8, 64])
def test_the_thread_pool_under_thread_sanitizer(stress_program, num_threads):
    # GCC's ThreadSanitizer cannot start where the kernel randomises more than 28 bits of an
    # address. setarch turns that off for one process, but containers may forbid it.
    setarch = [require_program("setarch"), platform.machine(), "--addr-no-randomize"]
    if run(*setarch, "true").returncode:
        setarch = []
    command = ["env", "TSAN_OPTIONS=halt_on_error=1", *setarch, stress_program, num_threads]
    result = run(*command, timeout=600)  # a lost wake-up hangs
    if not setarch and "ThreadSanitizer: unexpected memory mapping" in result.stderr:
        pytest.skip("ThreadSanitizer needs setarch to be allowed, or vm.mmap_rnd_bits=28")
    assert (result.returncode, result.stdout) == (0, "1000\n"), result.stderr
