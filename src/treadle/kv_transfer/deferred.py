"""Holds requests back from an engine while something slow is done for them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from treadle.engine.messages import AbortRequests, AddRequests, Request


class DeferredRequests:
    """Prepares requests in the background, and then sends an engine those not aborted meanwhile.

    At most `max_workers` are prepared at once, and the others wait in their order of arrival.
    """

    def __init__(
        self, send: Callable[[AddRequests | AbortRequests], None], max_workers: int | None = None
    ) -> None:
        self._send = send
        self._pending_ids: set[int] = set()
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(max_workers, "deferred")

    def add(self, requests: list[Request], prepare: Callable[[], AddRequests]) -> Future[None]:
        """Call `prepare` on another thread, and send the engine the requests that it returns.

        They must have the ids of `requests`, and `prepare` must not raise. It is not called if
        all of them are aborted before their turn.
        """
        request_ids = {request.id for request in requests}

        def prepare_and_send() -> None:
            """Prepare the requests, and send those that have not been aborted."""
            with self._lock:
                if self._pending_ids.isdisjoint(request_ids):
                    return
            message = prepare()
            with self._lock:
                pending = [
                    request for request in message.requests if request.id in self._pending_ids
                ]
                self._send(message._replace(requests=pending))
                self._pending_ids -= request_ids

        with self._lock:
            self._pending_ids |= request_ids
        return self._executor.submit(prepare_and_send)

    def abort(self, message: AbortRequests) -> None:
        """Abort requests, whether they are still being prepared or have reached the engine."""
        with self._lock:
            self._pending_ids.difference_update(message.request_ids)
            self._send(message)

    def clear(self) -> None:
        """Drop the requests that have not been sent, so that no more of them are prepared."""
        with self._lock:
            self._pending_ids.clear()
