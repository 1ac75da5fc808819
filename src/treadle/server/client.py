"""The event loop's side of the engine."""

import asyncio
import math
from collections.abc import AsyncGenerator
from dataclasses import replace

from treadle.engine.core import EngineCore
from treadle.engine.messages import AbortRequests, AddRequests, EngineOutput, EngineStats
from treadle.errors import TreadleError
from treadle.server.metrics import Metrics, Timing
from treadle.server.wire import StatusError
from treadle.text.choice import Choice, Delta

MAX_UNREAD = 8192  # outputs that a stream's client may fall behind by
WATCH_SECONDS = 1.0


class _Outputs(asyncio.Queue[EngineOutput]):
    def __init__(self, most: float) -> None:
        super().__init__()
        self.most = most  # unlike maxsize, it leaves room for an error


class EngineClient:
    def __init__(self, core: EngineCore, model: str, step_timeout: float) -> None:
        self.core, self._step_timeout = core, step_timeout
        self._queues: dict[int, _Outputs] = {}
        self._loop = loop = asyncio.get_running_loop()
        self._watching = False
        self.metrics = Metrics(model, self.stats)
        # One wake-up a step, however many requests it served.
        core.start(lambda outputs: outputs and loop.call_soon_threadsafe(self._dispatch, outputs))

    def fault(self) -> StatusError | None:
        fault = self.core.failure_reason(self._step_timeout)
        return StatusError(503, fault) if fault else None

    def stats(self) -> EngineStats:
        """Requests that arrive during a step are waiting, though the engine has yet to see them."""
        stats = self.core.stats()
        return replace(stats, num_waiting=max(len(self._queues) - stats.num_running, 0))

    async def generate(
        self, choices: list[Choice], *, streams: bool = False
    ) -> AsyncGenerator[tuple[Choice, Delta]]:
        """Yields the choices' pieces as they come. Closing or cancelling it aborts the rest."""
        queue = _Outputs(MAX_UNREAD if streams else math.inf)
        pending = {choice.request.id: (choice, Timing()) for choice in choices}
        self._queues |= dict.fromkeys(pending, queue)
        self.core.send(AddRequests([choice.request for choice in choices]))
        if not self._watching:
            self._watch()
        ending = "abort"
        try:
            while pending:
                output = await queue.get()
                if output.request_id not in pending:
                    continue  # the engine ran on past a stop string
                choice, timing = pending[output.request_id]
                delta = choice.advance(output)
                self.metrics.count_output(choice, output, timing)
                if delta.finish_reason:
                    del pending[output.request_id]
                    self._forget([output.request_id])
                yield choice, delta
        except TreadleError:
            ending = "error"
            raise
        finally:
            self.metrics.count_ending(ending, len(pending))
            self._forget(list(pending))

    def fail_all(self, error: TreadleError) -> None:
        self._fail(list(self._queues), error)

    def _fail(self, request_ids: list[int], error: TreadleError) -> None:
        for request_id in request_ids:
            self._queues[request_id].put_nowait(EngineOutput(request_id, error=error))
        self._forget(request_ids)

    def _watch(self) -> None:
        """For as long as there are requests, so that none waits for an engine that is gone."""
        if fault := self.fault():
            self.fail_all(fault)
        self._watching = bool(self._queues)
        if self._watching:
            self._loop.call_later(WATCH_SECONDS, self._watch)

    def _forget(self, request_ids: list[int]) -> None:
        if known := [id for id in request_ids if self._queues.pop(id, None)]:
            self.core.send(AbortRequests(known))

    def _dispatch(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            if not (queue := self._queues.get(output.request_id)):
                continue
            if queue.qsize() < queue.most:
                queue.put_nowait(output)
            else:
                self._fail([output.request_id], StatusError(408, "The client stopped reading."))
