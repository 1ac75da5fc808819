"""Connects the server's event loop to the engine core."""

import asyncio
import math
from collections.abc import AsyncGenerator
from dataclasses import replace

from treadle.engine.core import EngineCore
from treadle.engine.messages import AbortRequests, AddRequests, EngineOutput, EngineStats
from treadle.errors import TreadleError
from treadle.server.errors import HTTPStatusError
from treadle.server.metrics import ChoiceTiming, Metrics
from treadle.text.choice import Choice, Delta

MAX_UNREAD_OUTPUTS = 8192  # how far a stream's client may fall behind
HEALTH_CHECK_SECONDS = 1.0


class _OutputQueue(asyncio.Queue[EngineOutput]):
    """Holds the engine's outputs for all the choices of one HTTP request, until they are read."""

    def __init__(self, max_unread: float) -> None:
        super().__init__()
        self.max_unread = max_unread  # unlike maxsize, it leaves room for an error


class EngineClient:
    """Sends requests to an engine core, and routes its outputs to the coroutines that await them.

    Creating it starts the core. It must be created and used on the event loop.
    """

    def __init__(self, core: EngineCore, model_name: str, step_timeout: float) -> None:
        self._core = core
        self._step_timeout = step_timeout
        self._queues: dict[int, _OutputQueue] = {}  # by the id of each unfinished engine request
        self._loop = asyncio.get_running_loop()
        self._is_monitoring = False
        self.metrics = Metrics(model_name, self.stats)
        core.start(self._on_outputs)

    def health_error(self) -> HTTPStatusError | None:
        """Return a 503 error if the engine is dead or stuck, or None if it can serve requests."""
        reason = self._core.failure_reason(self._step_timeout)
        return HTTPStatusError(503, reason) if reason else None

    def stats(self) -> EngineStats:
        """Return the engine's stats, counting as waiting the requests that it has yet to see.

        Those are the ones that arrived during the current step.
        """
        stats = self._core.stats()
        return replace(stats, num_waiting=max(len(self._queues) - stats.num_running, 0))

    async def generate(
        self, choices: list[Choice], *, stream: bool = False
    ) -> AsyncGenerator[tuple[Choice, Delta]]:
        """Run the choices on the engine, and yield each new delta along with its choice.

        Closing or cancelling the generator aborts the unfinished choices. With `stream`, it fails
        if the caller falls MAX_UNREAD_OUTPUTS behind.
        """
        queue = _OutputQueue(MAX_UNREAD_OUTPUTS if stream else math.inf)
        pending = {choice.request.id: (choice, ChoiceTiming()) for choice in choices}
        self._queues |= dict.fromkeys(pending, queue)
        self._core.send(AddRequests([choice.request for choice in choices]))
        if not self._is_monitoring:
            self._monitor_health()
        early_finish_reason = "abort"
        try:
            while pending:
                output = await queue.get()
                if output.request_id not in pending:
                    continue  # the engine ran on past a stop string
                choice, timing = pending[output.request_id]
                delta = choice.advance(output)
                self.metrics.record_output(choice, output, timing)
                if delta.finish_reason:
                    del pending[output.request_id]
                    self._abort([output.request_id])
                yield choice, delta
        except TreadleError:
            early_finish_reason = "error"
            raise
        finally:
            self.metrics.record_finished(early_finish_reason, len(pending))
            self._abort(list(pending))

    def fail_all(self, error: TreadleError) -> None:
        """End every unfinished request with this error."""
        self._fail(list(self._queues), error)

    def _fail(self, request_ids: list[int], error: TreadleError) -> None:
        """Queue an error as the last output of each of these requests, and abort them."""
        for request_id in request_ids:
            self._queues[request_id].put_nowait(EngineOutput(request_id, error=error))
        self._abort(request_ids)

    def _monitor_health(self) -> None:
        """Fail all requests if the engine is dead or stuck, so that none waits for ever.

        It schedules itself again for as long as there are requests.
        """
        if error := self.health_error():
            self.fail_all(error)
        self._is_monitoring = bool(self._queues)
        if self._is_monitoring:
            self._loop.call_later(HEALTH_CHECK_SECONDS, self._monitor_health)

    def _abort(self, request_ids: list[int]) -> None:
        """Stop routing these requests' outputs, and tell the engine to drop them, once each."""
        if removed_ids := [id for id in request_ids if self._queues.pop(id, None)]:
            self._core.send(AbortRequests(removed_ids))

    def _on_outputs(self, outputs: list[EngineOutput]) -> None:
        """Pass a step's outputs from the core's thread to the event loop, in a single wake-up."""
        if outputs:
            self._loop.call_soon_threadsafe(self._dispatch, outputs)

    def _dispatch(self, outputs: list[EngineOutput]) -> None:
        """Put each output in its request's queue, or fail the request if that queue is full."""
        for output in outputs:
            if not (queue := self._queues.get(output.request_id)):
                continue
            if queue.qsize() < queue.max_unread:
                queue.put_nowait(output)
            else:
                self._fail([output.request_id], HTTPStatusError(408, "The client stopped reading."))
