"""Closes connections whose clients send endless headers, send nothing, or read nothing."""

import asyncio
import fcntl
import socket
import struct
import termios
from contextlib import suppress

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 << 10  # of a request's line and headers
HEAD_TIMEOUT_SECONDS = 75.0
WRITE_TIMEOUT_SECONDS = 60.0  # a client that reads nothing for this long is dropped
CHECKS_PER_TIMEOUT = 12


class Connection(HttpToolsProtocol):
    """Adds limits to uvicorn's HTTP connection, which has none on headers or on unread output."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_start_time: float | None = self.loop.time()  # None once a head is complete
        self._num_head_bytes = 0
        self._num_unread_bytes = 0
        self._last_read_time = self.loop.time()
        self._schedule_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._check_timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_start_time is not None and not self.transport.is_closing():
            self._num_head_bytes += len(data)
            if self._num_head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The headers may be at most {MAX_HEAD_BYTES >> 10} KiB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_start_time = self._head_start_time or self.loop.time()

    def on_headers_complete(self) -> None:
        self._head_start_time, self._num_head_bytes = None, 0
        super().on_headers_complete()

    def resume_writing(self) -> None:
        self._last_read_time = self.loop.time()
        super().resume_writing()

    def reset(self) -> None:
        """Close the connection now. An ordinary close would wait for the client to read it all."""
        with suppress(OSError, AttributeError):  # the socket may have gone already
            no_linger = struct.pack("ii", 1, 0)
            sock = self.transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        self.transport.abort()

    def _schedule_check(self) -> None:
        delay = WRITE_TIMEOUT_SECONDS / CHECKS_PER_TIMEOUT
        self._check_timer = self.loop.call_later(delay, self._check_progress)

    def _check_progress(self) -> None:
        """Reset the connection if its client is overdue, or else check again later."""
        now = self.loop.time()
        num_buffered = self.transport.get_write_buffer_size()
        is_waiting = num_buffered or self.flow.write_paused
        num_unread = num_buffered + self._num_bytes_in_kernel() if is_waiting else 0
        if not is_waiting or num_unread < self._num_unread_bytes:
            self._last_read_time = now
        self._num_unread_bytes = num_unread
        is_head_late = now - (self._head_start_time or now) > HEAD_TIMEOUT_SECONDS
        is_idle = self.cycle is None or self.cycle.response_complete
        if (is_head_late and is_idle) or now - self._last_read_time > WRITE_TIMEOUT_SECONDS:
            self.reset()
        else:
            self._schedule_check()

    def _num_bytes_in_kernel(self) -> int:
        """Return how much the socket has yet to deliver, where the system tells.

        Its buffer holds megabytes, so a slow reader can take minutes to make it writable again.
        """
        with suppress(OSError, AttributeError):
            descriptor = self.transport.get_extra_info("socket").fileno()
            return int(struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0])
        return 0
