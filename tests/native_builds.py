"""Builds and runs the native code for tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def require_program(name):
    """Return a program's path, or skip the test if it is not installed."""
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def emulator(cpu):
    """Return the command that runs a program on this x86 CPU, or skip if NumPy cannot run there."""
    if cpu == "Nehalem" and "OPENBLAS_CORETYPE" in os.environ:
        pytest.skip("OPENBLAS_CORETYPE makes NumPy use instructions that this CPU may lack")
    return [require_program("qemu-x86_64"), "-cpu", cpu]


def run(*command, timeout=None):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout)


def check_output(*command):
    """Return a command's standard output, or fail the test with all that it printed."""
    result = run(*command)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build_extension(folder, *settings):
    """Install Treadle into a folder with these CMake settings, and return its compiled library."""
    options = [f"--config-settings=cmake.define.{setting}" for setting in settings]
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder]
    check_output(*install, *options, ROOT)
    [library] = folder.rglob("_kernels*.so")
    return library


def python_with_extension(library, code):
    """Return a command that runs Python code with `library` in place of the installed kernels."""
    script = f"""
import importlib.util as util, sys
spec = util.spec_from_file_location("treadle.backends.cpu._kernels", {str(library)!r})
sys.modules[spec.name] = util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
from treadle.backends.cpu.backend import _kernels
assert _kernels.__file__ == spec.origin
{code}
"""
    return sys.executable, "-c", script
