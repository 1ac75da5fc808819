"""Runs benchmarks/soak.py for a fixed number of requests, and checks its report."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "benchmarks/soak.py"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")


def run_soak(model, *flags):
    """Run the script to its end, and return its parsed report."""
    return json.loads(subprocess.check_output([sys.executable, SCRIPT, model, *flags]))


def test_128_clients_on_a_small_pool_get_right_answers_and_leak_nothing(tiny):
    # The pool is so small that a few requests at once cause preemptions.
    small_pool = "--num-gpu-blocks-override", "72"
    report = run_soak(tiny, "--warm-up", "--requests-per-client", "16", *small_pool)
    assert report["valid"] + report["invalid"] + report["abandoned"] == 128 * 16, report
    assert all(
        report[kind]
        for kind in ("valid", "invalid", "abandoned", "costly", "compared", "preemptions")
    ), report
    assert not any(report[kind] for kind in ("wrong", "differing", "blocks_in_use", "log")), report
    assert report["mib_by_fifth"][-1] < 1.15 * report["mib_by_fifth"][1]


def test_a_run_whose_time_is_up_at_once_still_reports_memory(tiny):
    report = run_soak(tiny, "--clients", "1", "--seconds", "0")
    assert report["valid"] + report["invalid"] + report["abandoned"] == 1
    assert [mib > 0 for mib in report["mib_by_fifth"]] == [True] * 5
