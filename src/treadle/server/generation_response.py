"""Runs a request on the engine and sends its result, whole or as server-sent events."""

import asyncio
from contextlib import ExitStack, aclosing, suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from treadle.errors import TreadleError
from treadle.server.endpoint import Endpoint
from treadle.server.engine_client import EngineClient
from treadle.server.errors import error_response
from treadle.server.responses import json_response

PING_SECONDS = 5.0  # keeps proxies from closing a stream that waits in the queue or on its prompt
WRITE_TIMEOUT_SECONDS = 60.0  # a client that reads nothing for this long is dropped
MAX_WRITE_BYTES = 1 << 16
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class GenerationResponse(Response):
    """An HTTP response that generates an endpoint's choices while it is being sent.

    It closes `reservations`, the request's share of the server's limits, after the last byte.
    """

    def __init__(
        self, endpoint: Endpoint, engine_client: EngineClient, reservations: ExitStack
    ) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._engine_client = engine_client
        self._reservations = reservations

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Generate and send the response, and abort the generation if the client disconnects."""
        with self._reservations:
            async with asyncio.TaskGroup() as tasks:
                send_task = tasks.create_task(self._send(send))
                disconnect_task = tasks.create_task(_wait_for_disconnect(receive))
                send_task.add_done_callback(lambda _: disconnect_task.cancel())
                disconnect_task.add_done_callback(lambda _: send_task.cancel())

    async def _send(self, send: Send) -> None:
        """Send the response, streamed or whole. Gives up silently if the client stops reading."""
        with suppress(TimeoutError):
            if self._endpoint.stream:
                await self._send_stream(send)
            else:
                await self._send_whole(send)

    async def _send_whole(self, send: Send) -> None:
        """Wait for all the choices to finish, and then send one JSON response, or the error."""
        endpoint = self._endpoint
        try:
            async for _ in self._engine_client.generate(endpoint.choices):
                pass
            # The logprobs of long prompts take a while to format.
            response = await asyncio.to_thread(lambda: json_response(endpoint.format_response()))
        except TreadleError as error:
            response = error_response(error)
        head = {"status": response.status_code, "headers": response.raw_headers}
        await send({"type": "http.response.start", **head})
        await _write_body(send, bytes(response.body), more_body=False)

    async def _send_stream(self, send: Send) -> None:
        """Send each delta as server-sent events when it comes, and pings in between."""
        endpoint = self._endpoint
        write_lock = asyncio.Lock()  # a long event takes several writes

        async def send_pings() -> None:
            """Write a comment line every PING_SECONDS, until cancelled or a write times out."""
            with suppress(TimeoutError):
                while True:
                    await asyncio.sleep(PING_SECONDS)
                    async with write_lock:
                        await _write_body(send, b": ping\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        ping_task = asyncio.create_task(send_pings())
        try:
            deltas = self._engine_client.generate(endpoint.choices, stream=True)
            async with aclosing(deltas):
                async for choice, delta in deltas:
                    if events := endpoint.encode_delta(choice, delta):
                        async with write_lock:
                            await _write_body(send, events)
            last_events = endpoint.encode_stream_end()
        except TreadleError as error:
            last_events = endpoint.encode_stream_error(error)
        finally:
            ping_task.cancel()
        await _write_body(send, last_events, more_body=False)


async def _write_body(send: Send, data: bytes, *, more_body: bool = True) -> None:
    """Send bytes of a response's body. Raises TimeoutError if the client stops reading.

    They go in pieces, each of which waits for the socket, so that its buffer stays small.
    """
    for start in range(0, len(data), MAX_WRITE_BYTES):
        end = start + MAX_WRITE_BYTES
        piece = {"body": data[start:end], "more_body": more_body or end < len(data)}
        async with asyncio.timeout(WRITE_TIMEOUT_SECONDS):
            await send({"type": "http.response.body", **piece})


async def _wait_for_disconnect(receive: Receive) -> None:
    """Return once the client has closed its connection."""
    while (await receive())["type"] != "http.disconnect":
        pass
