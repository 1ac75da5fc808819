"""Sockets, and the server's life from the first request until it has drained."""

import asyncio
import logging
import os
import resource
import socket
from contextlib import suppress
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.errors import TreadleError
from treadle.network import address_family
from treadle.server.wire import StatusError, error_response

log = logging.getLogger(__name__)

GOODBYE_SECONDS = 2  # for requests that were cut short to send their error
KEEP_ALIVE_SECONDS = 75  # above the 60 s for which proxies and clients keep an idle connection


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=address_family(host), backlog=2048)
    except (OSError, TypeError) as error:
        # A failed look-up is raised again with its own kind of number, which on macOS is positive.
        unknown = isinstance(error.__context__, socket.gaierror)
        number = 0 if unknown else getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "there is no such host"
        raise TreadleError(f"Cannot listen on {host}, port {port}: {reason}.") from None


def allow_many_connections() -> None:
    """Each is an open file, and the usual limit on those is far below the queue's."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (1 << 16, 10_240):  # macOS refuses more than the second
        most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
            return


class Server(uvicorn.Server):
    """On SIGTERM it takes no more requests, and gives those that it has `shutdown_timeout`."""

    def __init__(
        self, app: FastAPI, shutdown_timeout: int, metrics_port: int | None = None, **settings: Any
    ) -> None:
        self._app, self._shutdown_timeout = app, shutdown_timeout
        config = uvicorn.Config(
            _only_metrics_on(metrics_port, app) if metrics_port else app,
            log_config=None,
            access_log=False,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=shutdown_timeout + GOODBYE_SECONDS,
            **settings,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if count := self._app.state.intake.choices.used:
            log.info("Finishing %d requests, for at most %d s", count, self._shutdown_timeout)
        error = StatusError(503, "The server is shutting down.")
        loop = asyncio.get_running_loop()
        loop.call_later(self._shutdown_timeout, self._app.state.engine.fail_all, error)
        await super().shutdown(sockets)


def _only_metrics_on(port: int, app: ASGIApp) -> ASGIApp:
    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        chosen = app
        if scope["type"] == "http" and scope["server"][1] == port:
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if path not in ("/metrics", "/health"):
                chosen = error_response(StatusError(404, "This port serves /metrics and /health."))
        await chosen(scope, receive, send)

    return route
