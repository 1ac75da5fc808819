"""Starts the processes of grammar_worker.py, and talks to them."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle

from treadle.errors import RequestError, TreadleError
from treadle.text.grammar_worker import (
    Advance,
    Compile,
    Limits,
    Mask,
    Refusal,
    Tokenize,
    receive,
    send,
)

MAX_WAIT_SECONDS = 60  # by the clock, for a process that is stopped or gets no processor
POLL_SECONDS = 0.02  # between looks at whether a compile is cancelled
# Special tokens cut a forced text into any number of parts, and only the first ones decide a mask.
LATER_TEXT_LENGTH = 64  # characters
# This skips treadle/__init__.py, which imports the whole engine, and with it NumPy's threads.
FORK_SERVER_SCRIPT = """\
import importlib.util, sys
sys.modules["treadle"] = importlib.util.module_from_spec(importlib.util.find_spec("treadle"))
from treadle.text.grammar_worker import run_fork_server
run_fork_server()"""


class ForkServer:
    """A handle to the process that forks workers, which starts at first use and after any death.

    That process and its workers end with this object, or with this process, even if it is killed.
    """

    def __init__(self, tokens: list[bytes]) -> None:
        self._tokens = tokens
        self._lock = threading.Lock()
        self._connection: Connection | None = None

    def fork(self) -> tuple[Connection, int]:
        """Return the connection to a new worker, and its process id, or raise TreadleError."""
        try:
            with self._lock:
                try:
                    return self._request_worker()
                except (EOFError, ConnectionError):
                    return self._request_worker()
        except (EOFError, OSError) as error:
            raise TreadleError(f"A process for the grammar cannot start: {error!r}") from None

    def _request_worker(self) -> tuple[Connection, int]:
        """Hand the server one end of a new connection. A server that fails is forgotten."""
        ours, theirs = Pipe()
        with theirs:
            server, self._connection = self._connection or self._start(), None
            send_handle(server, theirs.fileno(), 0)
            _wait_for_message(server)
            reply: int | Refusal = receive(server, int | Refusal)
        self._connection = server
        if isinstance(reply, Refusal):
            raise OSError(reply.reason)
        return ours, reply

    def _start(self) -> Connection:
        """Start the server, and return the connection to it. Closing that ends it."""
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", FORK_SERVER_SCRIPT],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "RUST_BACKTRACE": "0"},
                start_new_session=True,  # Ctrl-C is for the parent, which may want to drain
            )
        threading.Thread(target=process.wait, name="grammar-reaper", daemon=True).start()
        send(ours, self._tokens)
        return ours


class GrammarProcess:
    """A handle to the worker that holds one grammar, for one thread at a time.

    The worker exits once this object is dropped. Its methods raise RequestError with the cause if
    the grammar is invalid or passes a limit.
    """

    def __init__(self, server: ForkServer, tokenize: Callable[[str], list[int]]) -> None:
        self._connection, self._pid = server.fork()
        self._tokenize = tokenize
        self._limits = Limits()
        self._finished_ids: deque[int] = deque()
        self._failure = ""  # why the worker is gone

    def compile(self, grammar: str, limits: Limits, cancelled: threading.Event | None) -> Mask:
        """Compile a grammar, and return its first mask. Setting `cancelled` kills the worker."""
        self._limits = limits
        return self._call(Compile(grammar, limits), f"{limits.compile_seconds:g} s", cancelled)

    def add_answer(self, owner: object, answer_id: int) -> None:
        """Have the worker forget an answer once `owner` is dropped."""
        weakref.finalize(owner, self._finished_ids.append, answer_id)

    def advance(self, answer_id: int, token: int) -> Mask:
        """Add a token to an answer, and return the mask for the next one."""
        finished_ids = [self._finished_ids.popleft() for _ in range(len(self._finished_ids))]
        time_limit = f"{self._limits.token_seconds * 1000:g} ms a token"
        return self._call(Advance(answer_id, token, finished_ids), time_limit)

    def _call(
        self, message: object, time_limit: str, cancelled: threading.Event | None = None
    ) -> Mask:
        """Send a message, tokenize whatever the worker asks for, and return its reply."""
        if self._failure:
            raise RequestError(self._failure)
        try:
            for num_texts in itertools.count():
                send(self._connection, message)
                _wait_for_message(self._connection, cancelled)
                match receive(self._connection, Mask | Refusal | Tokenize):
                    case Tokenize(text):
                        message = self._tokenize(
                            text if num_texts < 2 else text[:LATER_TEXT_LENGTH]
                        )
                    case Refusal(reason):
                        raise RequestError(reason)
                    case Mask() as mask:
                        return mask
        except (InterruptedError, TimeoutError) as error:
            with suppress(ProcessLookupError):  # its end is still open, so the id is still its own
                os.kill(self._pid, signal.SIGKILL)
            self._failure = str(error)
        except (EOFError, OSError):
            memory_limit = f"{self._limits.memory_bytes >> 20} MiB"
            self._failure = f"it is too complex: it needs more than {time_limit} or {memory_limit}"
        self._connection.close()
        raise RequestError(self._failure)


def _wait_for_message(connection: Connection, cancelled: threading.Event | None = None) -> None:
    """Wait until there is something to read, or raise InterruptedError or TimeoutError."""
    deadline = time.monotonic() + MAX_WAIT_SECONDS
    while not connection.poll(POLL_SECONDS):
        if cancelled and cancelled.is_set():
            raise InterruptedError("the request was cancelled")
        if time.monotonic() > deadline:
            raise TimeoutError(f"its process has not answered for {MAX_WAIT_SECONDS} s")
