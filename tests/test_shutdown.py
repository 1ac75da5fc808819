"""Checks that a server which is told to stop exits cleanly, whatever state its children are in."""

import ctypes
import os
import signal
import sys
from contextlib import ExitStack, suppress

import pytest
from helpers import children, is_running, wait_until
from serving import launch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")


def descendants(pid):
    """Return the ids of a process's children, and then those of their descendants."""
    direct = children(pid)
    return direct + [other for child in direct for other in descendants(child)]


def kill_any_left(pids):
    for pid in filter(is_running, pids):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def adopt_orphans():
    """Adopt a dead server's children, as a container's init does. They then get no SIGHUP."""
    prctl, set_child_subreaper = ctypes.CDLL(None).prctl, 36
    assert prctl(set_child_subreaper, ctypes.c_ulong(1)) == 0
    yield
    prctl(set_child_subreaper, ctypes.c_ulong(0))


@pytest.mark.usefixtures("adopt_orphans")
@pytest.mark.parametrize(
    ("flags", "is_busy", "signum"),
    [
        ("-tp 2", True, signal.SIGTERM),
        ("-tp 2", False, signal.SIGTERM),
        ("-dp 2", True, signal.SIGTERM),
        ("-dp 2 -tp 2", False, signal.SIGTERM),
        ("-tp 2", False, signal.SIGKILL),
    ],
)
def test_a_server_leaves_nothing_though_its_children_are_stopped(tiny, flags, is_busy, signum):
    line = ["serve", tiny, "--port", 0, "--shutdown-timeout", 0, *flags.split()]
    with launch(*line) as (process, server, _), ExitStack() as stack:
        pids = descendants(process.pid)
        assert pids
        stack.callback(kill_any_left, pids)
        if is_busy:
            stream = server.events(prompt="Hi", max_tokens=2000, ignore_eos=True, n=8)
            stack.callback(stream.close)
            next(stream)
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        process.send_signal(signum)
        assert process.wait(60) == (0 if signum == signal.SIGTERM else -signum)
        wait_until(lambda: not any(map(is_running, pids)), 10)
        assert "Traceback" not in process.stderr.read()
