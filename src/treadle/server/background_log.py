"""Writes the server's log from a thread, so that a slow or absent reader holds up no request."""

import atexit
import logging
import os
import sys
import threading
from collections import deque
from contextlib import suppress

log = logging.getLogger(__name__)

MAX_PENDING_BYTES = 4 << 20
STDERR = 2  # its file descriptor
DRAIN_SECONDS = 2.0  # at exit


def write_log_in_background() -> None:
    """Make the handlers that write to stderr do so from a thread, until the process exits."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream is sys.__stderr__:
            stream = BackgroundStream(STDERR)
            handler.setStream(stream)
            atexit.register(stream.drain, DRAIN_SECONDS)


class BackgroundStream:
    """Queues records for a file descriptor. While its queue is full, it counts and drops them."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pending = deque[bytes]()
        self._num_pending_bytes = 0
        self._num_dropped = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_pending, name="log", daemon=True).start()

    def write(self, record: str) -> None:
        with self._changed:
            if self._num_pending_bytes > MAX_PENDING_BYTES:
                self._num_dropped += 1
                return
            self._pending.append(data := record.encode(errors="backslashreplace"))
            self._num_pending_bytes += len(data)
            self._changed.notify_all()

    def drain(self, seconds: float) -> None:
        """Wait at most this long for all the records to be written."""
        with self._changed:
            self._changed.wait_for(lambda: not self._num_pending_bytes, seconds)

    def _write_pending(self) -> None:
        """Write records as they come. Those that the descriptor refuses are lost."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending)
                rest = data = self._pending.popleft()
                num_dropped = 0
                if not self._pending:
                    num_dropped, self._num_dropped = self._num_dropped, 0
            with suppress(OSError):
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
            with self._changed:
                self._num_pending_bytes -= len(data)
                self._changed.notify_all()
            if num_dropped:
                log.warning("%d records were dropped while the log was not read", num_dropped)
