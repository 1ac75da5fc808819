"""Holds requests back from an engine while something slow is done for them."""

import threading
from collections.abc import Callable

from treadle.engine.messages import AbortRequests, AddRequests, Request


class DeferredRequests:
    """Prepares requests in the background, and then sends an engine those not aborted meanwhile."""

    def __init__(self, send: Callable[[AddRequests | AbortRequests], None]) -> None:
        self._send = send
        self._pending_ids: set[int] = set()
        self._lock = threading.Lock()

    def add(self, requests: list[Request], prepare: Callable[[], AddRequests]) -> None:
        """Call `prepare` on a new thread, and send the engine the requests that it returns.

        They must have the ids of `requests`, and `prepare` must not raise.
        """
        request_ids = {request.id for request in requests}

        def prepare_and_send() -> None:
            """Prepare the requests, and send those that have not been aborted."""
            message = prepare()
            with self._lock:
                pending = [
                    request for request in message.requests if request.id in self._pending_ids
                ]
                self._send(message._replace(requests=pending))
                self._pending_ids -= request_ids

        with self._lock:
            self._pending_ids |= request_ids
        threading.Thread(target=prepare_and_send, daemon=True).start()

    def abort(self, message: AbortRequests) -> None:
        """Abort requests, whether they are still being prepared or have reached the engine."""
        with self._lock:
            self._pending_ids.difference_update(message.request_ids)
            self._send(message)
