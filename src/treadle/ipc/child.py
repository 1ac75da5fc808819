"""Processes that cannot outlive the one that started them, even if it is killed."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from treadle import progress
from treadle.errors import TreadleError
from treadle.ipc.channel import Channel, Failure

log = logging.getLogger(__name__)


class ChildProcess:
    """Runs `main` with the other end of `link`. `files` keep their numbers there."""

    def __init__(
        self, main: Callable[[Channel], None], name: str, level: int, files: Sequence[int] = ()
    ) -> None:
        fill_standard_files()
        ours, theirs = socket.socketpair()
        script = (
            f"from {__name__} import run; from {main.__module__} import {main.__name__} as main; "
            f"run(main, {theirs.fileno()}, {name!r}, {level})"
        )
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", script],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno(), *files],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent, which may want to drain
            )
        self.link = Channel(ours)

    def wait(self, seconds: float) -> None:
        """For it to end by itself."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        if self._process.stdin:
            self._process.stdin.close()
        self.link.close()


def fill_standard_files() -> None:
    """If one is closed, a file for a child would take its number."""
    while (file := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(file)


def run(main: Callable[[Channel], None], file: int, name: str, level: int) -> None:
    def outlive_nobody() -> None:
        os.read(0, 1)  # returns when the parent's end of the pipe closes
        os._exit(0)

    threading.Thread(target=outlive_nobody, daemon=True).start()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to every process
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {name}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("treadle").setLevel(level)
    progress.quiet = True
    report_failure(main, Channel(socket.socket(fileno=file)))
    os._exit(0)


def report_failure(main: Callable[[Channel], None], link: Channel) -> None:
    try:
        main(link)
    except Exception as error:
        expected = isinstance(error, TreadleError | ConnectionError)
        with suppress(OSError):
            link.send(Failure(str(error) if expected else repr(error)))
            log.debug("It failed.", exc_info=not expected)
