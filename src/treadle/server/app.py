"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from treadle.engine.engine import Engine
from treadle.errors import RequestError
from treadle.frontend import Frontend
from treadle.server.chat import ChatCall
from treadle.server.client import EngineClient
from treadle.server.completions import CompletionCall
from treadle.server.protocol import Call, Json, decode_body, error_json
from treadle.server.reply import Reply, json_response

MAX_BODY_BYTES = 32 << 20


class UnknownModel(RequestError):
    pass


def create_app(frontend: Frontend, engine: Engine, names: Sequence[str]) -> FastAPI:
    """Requests may use any of `names`. Replies carry the first."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.engine = EngineClient(engine)
        yield
        app.state.engine.thread.stop()

    app = FastAPI(title="Treadle", lifespan=lifespan, openapi_url=None)
    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    started = int(time.time())

    def check_name(name: str | None) -> None:
        if name and name not in names:
            raise UnknownModel(f"This server's model is {names[0]!r}, not {name[:200]!r}.", "model")

    def card(name: str) -> Json:
        length = frontend.max_model_len
        fixed = {"object": "model", "created": started, "owned_by": "treadle"}
        return {"id": name, **fixed, "max_model_len": length}

    def prepare(dialect: type[Call], raw: bytes) -> Call:
        body = decode_body(raw, dialect.body_type)
        check_name(body.model)
        return dialect(body, frontend, names[0])

    async def answer(dialect: type[Call], request: Request) -> Response:
        # Off the event loop: a long prompt takes a while to tokenize.
        call = await asyncio.to_thread(prepare, dialect, await _read_body(request))
        return Reply(call, app.state.engine)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(ChatCall, request)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(CompletionCall, request)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_name(name)
        return json_response(card(name or names[0]))

    @app.get("/health")
    async def health() -> Response:
        if not app.state.engine.thread.alive:
            raise HTTPException(503, "The engine has stopped.")
        return Response()

    return app


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body may be at most {MAX_BODY_BYTES >> 20} MiB.")
    return bytes(body)


async def _error_response(request: Request, error: Exception) -> Response:
    message, status, field, code = "Internal error: see the server's log.", 500, None, None
    match error:
        case UnknownModel():
            message, status, field, code = str(error), 404, error.field, "model_not_found"
        case RequestError():
            message, status, field = str(error), 400, error.field
        case HTTPException():
            message, status = error.detail, error.status_code
        case ClientDisconnect():
            message, status = "The body was cut off.", 400
    return json_response(error_json(message, status, field, code), status)
