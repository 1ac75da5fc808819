"""Takes a request from its first byte to a checked call, within the server's capacity."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from fastapi import Request, Response

from treadle.frontend import Frontend
from treadle.server.call import Call
from treadle.server.capacity import Capacity
from treadle.server.client import EngineClient
from treadle.server.options import ServerOptions
from treadle.server.reply import Reply
from treadle.server.wire import B, Json, StatusError, decode_body, json_response

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 256 << 20
READ_SECONDS = 60.0


class Intake:
    """Decoding, tokenizing and compiling run off the event loop."""

    def __init__(self, frontend: Frontend, names: Sequence[str], options: ServerOptions) -> None:
        self._frontend, self._names = frontend, names
        self.choices = Capacity(options.max_num_queued_reqs, "choices")
        self._tokens = Capacity(options.max_num_queued_tokens, "prompt tokens")
        self._bytes = Capacity(MAX_HELD_BYTES, "bytes of bodies")
        # Apart from the other threads, so that no number of schemas delays a plain request.
        self._compiling = ThreadPoolExecutor(2, "grammar")
        self._compiling.submit(frontend.grammar_compiler)  # before there are streams to hold up

    def check_name(self, name: str | None) -> None:
        if name and name not in self._names:
            problem = f"This server's model is {self._names[0]!r}, not {name[:200]!r}."
            raise StatusError(404, problem, "model_not_found", "model")

    async def generate(self, request: Request, dialect: type[Call], engine: EngineClient) -> Reply:
        if fault := engine.fault():
            raise fault
        with ExitStack() as held:
            with self.choices.hold(1):
                body = await self._read(request, dialect.body_type, held)
                threads = self._compiling if body.is_constrained else None
                call = await asyncio.get_running_loop().run_in_executor(
                    threads, dialect, body, self._frontend, self._names[0]
                )
            held.enter_context(self.choices.hold(len(call.choices)))
            held.enter_context(self._tokens.hold(sum(len(c.request.prompt) for c in call.choices)))
            return Reply(call, engine, held.pop_all())

    async def compute(
        self, request: Request, kind: type[B], answer: Callable[[B, Frontend], Json]
    ) -> Response:
        with ExitStack() as held:
            body = await self._read(request, kind, held)
            return await asyncio.to_thread(lambda: json_response(answer(body, self._frontend)))

    async def _read(self, request: Request, kind: type[B], held: ExitStack) -> B:
        too_large = StatusError(413, f"The body may be at most {MAX_BODY_BYTES >> 20} MiB.")
        if int(request.headers.get("content-length", 0)) > 2 * MAX_BODY_BYTES:
            raise too_large  # a smaller one is read, or its client might never see the reply
        raw = bytearray()
        try:
            async with asyncio.timeout(READ_SECONDS):
                async for piece in request.stream():
                    raw += piece
                    if len(raw) > MAX_BODY_BYTES:
                        raise too_large
                    held.enter_context(self._bytes.hold(len(piece)))
        except TimeoutError:
            raise StatusError(408, f"The body took over {READ_SECONDS:.0f} s to come.") from None
        body = await asyncio.to_thread(decode_body, bytes(raw), kind)
        self.check_name(body.model)
        return body
