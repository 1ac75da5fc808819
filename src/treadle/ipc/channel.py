"""Sends typed messages over a socket, as MessagePack. Nothing that arrives is ever unpickled."""

import socket
import struct
import threading
from contextlib import suppress
from functools import cache
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np

from treadle.errors import RequestError, TreadleError
from treadle.ipc.messages import Message

LENGTH_PREFIX = struct.Struct("<Q")  # the number of bytes in the message that follows
ARRAY_EXTENSION, ERROR_EXTENSION = 1, 2  # MessagePack's codes for types that it lacks


class Channel:
    """Sends and receives messages on a connected socket.

    Any thread may send, and one may receive. Both raise OSError once the other end is gone.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._send_lock = threading.Lock()
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: Message) -> None:
        """Write a message to the socket. Blocks while the socket's buffer is full."""
        data = msgspec.msgpack.encode(message, enc_hook=_encode_extension)
        with self._send_lock:
            self.socket.sendall(LENGTH_PREFIX.pack(len(data)) + data)

    def receive(self, message_type: Any, max_bytes: float = float("inf")) -> Any:
        """Wait for the next message, and return it. `message_type` is a class or a union of them.

        Raises ConnectionError if it is malformed, of another type, or longer than `max_bytes`.
        Set that limit for a sender that is not yet trusted.
        """
        [length] = LENGTH_PREFIX.unpack(self._read_exactly(LENGTH_PREFIX.size))
        if length > max_bytes:
            raise ConnectionError("the other end speaks another protocol")
        try:
            return _decoder_for(message_type).decode(self._read_exactly(length))
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
            raise ConnectionError(f"a message is malformed: {error}") from None

    def close(self) -> None:
        """Close the socket, and wake any thread that is waiting to receive."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _read_exactly(self, num_bytes: int) -> bytearray:
        """Read this many bytes, or raise ConnectionError if the connection closes first."""
        data = bytearray(num_bytes)
        unfilled = memoryview(data)
        while unfilled:
            if not (num_received := self.socket.recv_into(unfilled)):
                raise ConnectionError("the connection closed")
            unfilled = unfilled[num_received:]
        return data


def _encode_extension(value: Any) -> msgspec.msgpack.Ext | str:
    """Encode what MessagePack has no type for: a path, an error, or a float32 or uint8 array."""
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, TreadleError):
        details = (value.field, value.code) if isinstance(value, RequestError) else None
        error_fields = str(value), details
        return msgspec.msgpack.Ext(ERROR_EXTENSION, msgspec.msgpack.encode(error_fields))
    array_fields = value.dtype == np.float32, value.shape, value.ravel().view(np.uint8).data
    return msgspec.msgpack.Ext(ARRAY_EXTENSION, msgspec.msgpack.encode(array_fields))


def _decode_extension(code: int, data: memoryview) -> Any:
    """Rebuild an error or an array that `_encode_extension` encoded."""
    if code == ERROR_EXTENSION:
        text, details = msgspec.msgpack.decode(data)
        return RequestError(text, *details) if details else TreadleError(text)
    is_float, shape, elements = msgspec.msgpack.decode(data)
    return np.frombuffer(elements, np.float32 if is_float else np.uint8).reshape(shape)


@cache
def _decoder_for(message_type: Any) -> msgspec.msgpack.Decoder[Any]:
    """Return the decoder for a message class or a union of them, which is built only once."""
    return msgspec.msgpack.Decoder(
        message_type, ext_hook=_decode_extension, dec_hook=lambda _, value: value
    )
