"""Who may call the server: API keys, and pages from other origins."""

import hashlib
import secrets
from collections.abc import Sequence

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.server.options import ServerOptions
from treadle.server.wire import StatusError, error_response

OPEN_PATHS = ("/", "/health", "/metrics", "/version")


def guard(app: FastAPI, options: ServerOptions) -> None:
    if options.api_keys:
        app.add_middleware(_RequireKey, options.api_keys)
    if options.allowed_origins:  # outermost: a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=options.allowed_methods,
            allow_headers=options.allowed_headers,
            allow_credentials=options.allow_credentials,
        )


class _RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and not self._admits(scope):
            problem = "This server needs an API key, as `Authorization: Bearer KEY`."
            app = error_response(StatusError(401, problem, "invalid_api_key"))
        await app(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if scope["path"].removeprefix(scope.get("root_path", "")) in OPEN_PATHS:
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        known = [secrets.compare_digest(digest, own) for own in self._digests]
        return scheme.lower() == "bearer" and any(known)
