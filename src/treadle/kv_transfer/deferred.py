"""Holds requests back from an engine while something slow is done for them."""

import threading
from collections.abc import Callable

from treadle.engine.messages import AbortRequests, AddRequests, Request


class DeferredRequests:
    def __init__(self, send: Callable[[AddRequests | AbortRequests], None]) -> None:
        self._send = send
        self._held: set[int] = set()
        self._lock = threading.Lock()

    def add(self, requests: list[Request], prepare: Callable[[], AddRequests]) -> None:
        """`prepare` runs on a thread of its own, and must not raise."""
        ids = {request.id for request in requests}

        def run() -> None:
            ready = prepare()
            with self._lock:
                self._send(
                    ready._replace(requests=[r for r in ready.requests if r.id in self._held])
                )
                self._held -= ids

        with self._lock:
            self._held |= ids
        threading.Thread(target=run, daemon=True).start()

    def abort(self, message: AbortRequests) -> None:
        with self._lock:
            self._held.difference_update(message.request_ids)
            self._send(message)
