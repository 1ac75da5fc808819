"""Starts child processes that cannot outlive their parent, even if it is killed."""

import ctypes
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from treadle import logs, progress
from treadle.errors import OUT_OF_MEMORY_MESSAGE, TreadleError
from treadle.ipc.channel import Channel
from treadle.ipc.messages import Failure

log = logging.getLogger(__name__)

PR_SET_PDEATHSIG = 1


class ChildProcess:
    """A handle to a new Python process, which calls `main` with the other end of `channel`.

    `main` must be a module's top-level function. `name` goes before each of the child's log lines,
    and the file descriptors in `pass_fds` keep their numbers there.
    """

    def __init__(
        self,
        main: Callable[[Channel], None],
        name: str,
        log_level: int,
        pass_fds: Sequence[int] = (),
    ) -> None:
        reserve_standard_fds()
        parent_socket, child_socket = socket.socketpair()
        arguments = child_socket.fileno(), name, log_level, logs.get_format().value
        script = (
            f"from {__name__} import run_child; "
            f"from {main.__module__} import {main.__name__} as main; "
            f"run_child(main, *{arguments!r})"
        )
        with child_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", script],
                stdin=subprocess.PIPE,
                pass_fds=[child_socket.fileno(), *pass_fds],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=0,  # Ctrl-C is for the parent, which may want to drain
            )
        self.channel = Channel(parent_socket)

    def wait(self, seconds: float) -> None:
        """Wait at most this long for the process to exit by itself."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def kill(self) -> None:
        """Kill the process if it is still running, wait until it is gone, and close the channel."""
        self._process.kill()
        self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()
        self.channel.close()


def reserve_standard_fds() -> None:
    """Open /dev/null in place of stdin, stdout or stderr, if any of them is closed.

    Otherwise a file that is meant for a child could get one of their numbers.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def run_child(
    main: Callable[[Channel], None], socket_fd: int, name: str, log_level: int, log_format: str
) -> None:
    """Set up a new child's logging and signals, call `main`, and exit.

    It is the entry point of a ChildProcess. It also exits as soon as the parent has gone.
    """

    def exit_with_parent() -> None:
        """Wait for the parent's end of stdin to close, and then end this process."""
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    if sys.platform == "linux":
        # A stopped child must wake to see the parent go. SIGKILL would not do, since the signal
        # also comes when just the thread that started the child ends.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to every process
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it logs to the terminal from the background
    logs.configure(log_level, name)
    logs.set_format(log_format)
    progress.quiet = True
    run_and_report_failure(main, Channel(socket.socket(fileno=socket_fd)))
    os._exit(0)


def run_and_report_failure(main: Callable[[Channel], None], channel: Channel) -> None:
    """Call `main` with the channel. If it raises, send the error to the other end as a Failure."""
    try:
        main(channel)
    except Exception as error:
        if isinstance(error, TreadleError | ConnectionError):
            reason = str(error)
        elif isinstance(error, MemoryError):
            reason = OUT_OF_MEMORY_MESSAGE
        else:  # logged first, since the parent may kill this process once it hears
            log.exception("It failed unexpectedly")
            reason = repr(error)
        with suppress(OSError):
            channel.send(Failure(reason))
