"""Sends a call's answer, whole or as server-sent events, for as long as the client stays."""

import asyncio
from contextlib import ExitStack, aclosing, suppress
from functools import partial

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle.errors import TreadleError
from treadle.server.call import Call
from treadle.server.client import EngineClient
from treadle.server.wire import Json, error_json, error_response, json_response

PING_SECONDS = 5.0  # keeps proxies from closing a stream that waits in the queue or on its prompt
WRITE_SECONDS = 60.0  # a client that reads nothing for this long is dropped
WRITE_BYTES = 1 << 16
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Response):
    """Gives back what is `held` of the server's capacity when the last byte has left."""

    def __init__(self, call: Call, engine: EngineClient, held: ExitStack) -> None:
        super().__init__()
        self._call, self._engine, self._held = call, engine, held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._held:
            async with asyncio.TaskGroup() as tasks:
                answer = tasks.create_task(self._answer(send))
                watch = tasks.create_task(_disconnection(receive))
                answer.add_done_callback(lambda _: watch.cancel())
                watch.add_done_callback(lambda _: answer.cancel())

    async def _answer(self, send: Send) -> None:
        with suppress(TimeoutError):
            await (self._stream if self._call.body.stream else self._whole)(send)

    async def _whole(self, send: Send) -> None:
        try:
            async for _ in self._engine.generate(self._call.choices):
                pass
            # Scores for long prompts take a while to write out.
            response = await asyncio.to_thread(lambda: json_response(self._call.reply()))
        except TreadleError as error:
            response = error_response(error)
        head = {"status": response.status_code, "headers": response.raw_headers}
        await send({"type": "http.response.start", **head})
        await _write(send, bytes(response.body), more=False)

    async def _stream(self, send: Send) -> None:
        write = partial(_write, send)

        async def ping() -> None:
            with suppress(TimeoutError):
                while True:
                    await asyncio.sleep(PING_SECONDS)
                    async with turn:
                        await write(b": ping\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        turn = asyncio.Lock()  # a long event takes several writes
        pinging = asyncio.create_task(ping())
        try:
            async with aclosing(self._engine.generate(self._call.choices, streams=True)) as pieces:
                async for choice, delta in pieces:
                    if chunk := self._call.chunk(choice, delta):
                        async with turn:
                            await write(_event(chunk))
            closing = list(self._call.closing_chunks())
        except TreadleError as error:
            closing = [error_json(error)[0]]
        finally:
            pinging.cancel()
        await write(b"".join(map(_event, closing)) + b"data: [DONE]\n\n", more=False)


async def _write(send: Send, data: bytes, *, more: bool = True) -> None:
    """In pieces, each of which waits for the socket, so that its buffer stays small."""
    for start in range(0, len(data), WRITE_BYTES):
        end = start + WRITE_BYTES
        piece = {"body": data[start:end], "more_body": more or end < len(data)}
        async with asyncio.timeout(WRITE_SECONDS):
            await send({"type": "http.response.body", **piece})


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
