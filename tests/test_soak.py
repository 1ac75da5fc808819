"""The short version of benchmarks/soak.py."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")
def test_128_clients_and_a_small_pool(tiny):
    script = Path(__file__).parents[1] / "benchmarks/soak.py"
    report = json.loads(subprocess.check_output([sys.executable, script, tiny, "--seconds", "10"]))
    assert all(
        report[kind] for kind in ("valid", "invalid", "abandoned", "compared", "preemptions")
    )
    assert not any(report[kind] for kind in ("wrong", "differing", "blocks_in_use", "log")), report
    assert report["mib_by_fifth"][-1] < 1.15 * report["mib_by_fifth"][1]
