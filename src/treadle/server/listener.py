"""Runs the HTTP server on its listening sockets, until it has drained."""

import asyncio
import logging
import socket
from typing import Any

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.server.background_log import write_log_in_background
from treadle.server.connection import Connection
from treadle.server.errors import HTTPStatusError, error_response
from treadle.server.responses import route_path

log = logging.getLogger(__name__)

SHUTDOWN_GRACE_SECONDS = 2  # for requests that were cut short to send their error
KEEP_ALIVE_SECONDS = 75  # above the 60 s for which proxies and clients keep an idle connection


class Server(uvicorn.Server):
    """Runs the app with uvicorn, and drains it on SIGTERM.

    It then takes no more requests, and gives those that it has `shutdown_timeout` seconds.
    """

    def __init__(
        self, app: FastAPI, shutdown_timeout: int, metrics_port: int | None = None, **settings: Any
    ) -> None:
        self._app = app
        self._shutdown_timeout = shutdown_timeout
        config = uvicorn.Config(
            _restrict_metrics_port(app, metrics_port) if metrics_port else app,
            log_config=None,
            access_log=False,
            http=Connection,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=shutdown_timeout + 2 * SHUTDOWN_GRACE_SECONDS,
            **settings,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        write_log_in_background()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop listening, wait for running requests, and fail those that outlast the timeout."""
        state = self._app.state
        if num_choices := state.request_handler.choice_limit.num_reserved:
            log.info("Finishing %d requests, for at most %d s", num_choices, self._shutdown_timeout)
        error = HTTPStatusError(503, "The server is shutting down.")
        loop = asyncio.get_running_loop()
        for holder in (state.request_handler, state.engine_client):
            loop.call_later(self._shutdown_timeout, holder.fail_all, error)
        loop.call_later(self._shutdown_timeout + SHUTDOWN_GRACE_SECONDS, self._reset_connections)
        await super().shutdown(sockets)

    def _reset_connections(self) -> None:
        """Close the connections that are left, whose clients have not read their last bytes."""
        for connection in list(self.server_state.connections):
            if isinstance(connection, Connection):
                connection.reset()


def _restrict_metrics_port(app: ASGIApp, metrics_port: int) -> ASGIApp:
    """Wrap an app so that the metrics port serves only /metrics and /health."""

    async def restricted_app(scope: Scope, receive: Receive, send: Send) -> None:
        """Answer 404 to any other path on the metrics port, and pass the rest on to the app."""
        responder = app
        if scope["type"] == "http" and scope["server"][1] == metrics_port:
            path = route_path(scope)
            if path not in ("/metrics", "/health"):
                error = HTTPStatusError(404, "This port serves /metrics and /health.")
                responder = error_response(error, scope)
        await responder(scope, receive, send)

    return restricted_app
