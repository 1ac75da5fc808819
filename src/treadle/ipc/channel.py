"""Typed messages over a socket, as MessagePack. Nothing that arrives is ever unpickled."""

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

LENGTH = struct.Struct("<Q")
ARRAY, ERROR = 1, 2  # extension types


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Failure(Message):
    reason: str


class Channel:
    """Any thread may send, and one may receive. Both raise OSError once the other end is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.Lock()
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: Message) -> None:
        data = msgspec.msgpack.encode(message, enc_hook=_encode)
        with self._sending:
            self.socket.sendall(LENGTH.pack(len(data)) + data)

    def receive(self, kind: Any, most: float = float("inf")) -> Any:
        """`most` bounds the bytes from a sender that is not yet trusted."""
        [length] = LENGTH.unpack(self._read(LENGTH.size))
        if length > most:
            raise ConnectionError("the other end speaks another protocol")
        try:
            return _decoder(kind).decode(self._read(length))
        except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
            raise ConnectionError(f"a message is malformed: {error}") from None

    def fill(self, buffer: memoryview) -> None:
        while buffer:
            if not (count := self.socket.recv_into(buffer)):
                raise ConnectionError("the connection closed")
            buffer = buffer[count:]

    def close(self) -> None:
        """Wakes a thread that waits to receive."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _read(self, count: int) -> bytearray:
        self.fill(memoryview(data := bytearray(count)))
        return data


def _encode(value: Any) -> msgspec.msgpack.Ext | str:
    pack = msgspec.msgpack.encode
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, TreadleError):
        return msgspec.msgpack.Ext(ERROR, pack((str(value), isinstance(value, RequestError))))
    data = value.ravel().view(np.uint8).data
    return msgspec.msgpack.Ext(ARRAY, pack((value.dtype == np.float32, value.shape, data)))


def _decode(code: int, data: memoryview) -> Any:
    if code == ERROR:
        text, is_request = msgspec.msgpack.decode(data)
        return RequestError(text) if is_request else TreadleError(text)
    is_float, shape, raw = msgspec.msgpack.decode(data)
    return np.frombuffer(raw, np.float32 if is_float else np.uint8).reshape(shape)


@cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind, ext_hook=_decode, dec_hook=lambda _, value: value)
