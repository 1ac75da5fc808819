"""Sends a call's answer, whole or as server-sent events, for as long as the client stays."""

import asyncio
from contextlib import aclosing

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle.errors import TreadleError
from treadle.server.client import EngineClient
from treadle.server.protocol import Call, Json, error_json

PING_SECONDS = 5.0  # keeps proxies from closing a stream that waits in the queue or on its prompt
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(content: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


class Reply(Response):
    def __init__(self, call: Call, engine: EngineClient) -> None:
        super().__init__()
        self._call = call
        self._engine = engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = (
            self._stream(send) if self._call.body.stream else self._whole(scope, receive, send)
        )
        async with asyncio.TaskGroup() as tasks:
            answer = tasks.create_task(answering)
            watch = tasks.create_task(_disconnection(receive))
            answer.add_done_callback(lambda _: watch.cancel())
            watch.add_done_callback(lambda _: answer.cancel())

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async for _ in self._engine.generate(self._call.choices):
                pass
            # Scores for long prompts take a while to write out.
            response = await asyncio.to_thread(lambda: json_response(self._call.reply()))
        except TreadleError as error:
            response = json_response(error_json(str(error), 500), 500)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(data: bytes, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def ping() -> None:
            while True:
                await asyncio.sleep(PING_SECONDS)
                await write(b": ping\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        pinging = asyncio.create_task(ping())
        try:
            async with aclosing(self._engine.generate(self._call.choices)) as pieces:
                async for choice, delta in pieces:
                    if chunk := self._call.chunk(choice, delta):
                        await write(_event(chunk))
            closing = list(self._call.closing_chunks())
        except TreadleError as error:
            closing = [error_json(str(error), 500)]
        finally:
            pinging.cancel()
        await write(b"".join(map(_event, closing)) + b"data: [DONE]\n\n", more=False)


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
