"""The routes."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib import metadata, resources

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from treadle.engine.core import EngineCore
from treadle.errors import RequestError, TreadleError
from treadle.frontend import Frontend
from treadle.server import openapi, tokens
from treadle.server.access import guard
from treadle.server.chat import ChatBody, ChatCall
from treadle.server.client import EngineClient
from treadle.server.completions import CompletionBody, CompletionCall
from treadle.server.intake import Intake
from treadle.server.options import ServerOptions
from treadle.server.wire import Json, StatusError, error_response, json_response

STOP_SECONDS = 10.0  # for the engine to end its last step
METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; frame-ancestors 'none'"
)


def create_app(
    frontend: Frontend, core: EngineCore, names: Sequence[str], options: ServerOptions | None = None
) -> FastAPI:
    """Requests may use any of `names`. Replies carry the first."""
    options = options or ServerOptions()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.engine = EngineClient(core, names[0], options.step_timeout)
        yield
        core.stop(STOP_SECONDS)

    app = FastAPI(title="Treadle", lifespan=lifespan, openapi_url=None)
    for kind in (TreadleError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    guard(app, options)
    app.state.intake = intake = Intake(frontend, names, options)
    started = int(time.time())

    def card(name: str) -> Json:
        length = frontend.max_model_len
        fixed = {"object": "model", "created": started, "owned_by": "treadle"}
        return {"id": name, **fixed, "max_model_len": length}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await intake.generate(request, ChatCall, app.state.engine)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await intake.generate(request, CompletionCall, app.state.engine)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await intake.compute(request, tokens.TokenizeBody, tokens.tokenize)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await intake.compute(request, tokens.DetokenizeBody, tokens.detokenize)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        intake.check_name(name)
        return json_response(card(name or names[0]))

    @app.get("/health")
    async def health() -> Response:
        if fault := app.state.engine.fault():
            raise fault
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(app.state.engine.metrics.text(), media_type=METRICS_TYPE)

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": metadata.version("treadle")})

    @app.get("/openapi.json")
    async def specification() -> Response:
        bodies = {
            "/v1/chat/completions": ChatBody,
            "/v1/completions": CompletionBody,
            "/tokenize": tokens.TokenizeBody,
            "/detokenize": tokens.DetokenizeBody,
        }
        plain = "/v1/models", "/v1/models/{name}", "/health", "/metrics", "/version"
        return json_response(openapi.describe(metadata.version("treadle"), bodies, plain))

    @app.get("/")
    async def page() -> Response:
        html = resources.files(__package__).joinpath("page.html").read_bytes()
        return HTMLResponse(html, headers={"Content-Security-Policy": PAGE_POLICY})

    return app


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case TreadleError():
            return error_response(error)
        case HTTPException():
            response = error_response(StatusError(error.status_code, error.detail))
            response.headers.update(error.headers or {})
            return response
        case ClientDisconnect():
            return error_response(RequestError("The body was cut off."))
    return error_response(TreadleError("Internal error: see the server's log."))
