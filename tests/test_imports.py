"""Tests which modules a use of Treadle imports. `make lint` checks the direction of imports."""

import subprocess
import sys
from pathlib import Path


def imported_modules(script):
    """Run a script in a fresh interpreter, and return the names of the modules that it imported."""
    command = [sys.executable, "-c", f"{script}\nimport sys\nprint(*sys.modules)"]
    return subprocess.check_output(command, cwd=Path(__file__).parent, text=True).split()


def test_a_single_local_model_needs_no_ranks_replicas_or_kv_connectors(tiny):
    modules = imported_modules(f"""
import treadle.cli, treadle.server.app, treadle.server.listener
from treadle.engine.options import EngineOptions
from treadle.kv_transfer.options import KVTransferOptions
from treadle.launch import load_engine_core
treadle.LLM({str(tiny)!r}).generate("Hello")
load_engine_core({str(tiny)!r}, EngineOptions(), None, KVTransferOptions())""")
    packages = ("treadle.distributed", "treadle.ipc", "treadle.kv_transfer", "treadle.replicas")
    assert "treadle.engine.thread" in modules
    assert {name for name in modules if name.startswith(packages)} == {
        "treadle.kv_transfer",
        "treadle.kv_transfer.options",  # the defaults of the flags, and no code
        "treadle.kv_transfer.rank_table",  # for the `ranktable` command
    }


def test_the_scheduler_tests_do_not_import_pytorch():
    modules = imported_modules("import conftest, test_scheduler")
    assert "treadle.engine.scheduler" in modules
    assert "torch" not in modules
