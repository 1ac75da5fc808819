"""The event loop's side of the engine thread."""

import asyncio
from collections.abc import AsyncGenerator

from treadle.engine.engine import Engine
from treadle.engine.messages import Output
from treadle.engine.thread import Abort, Add, EngineThread
from treadle.errors import TreadleError
from treadle.text.choice import Choice, Delta


class EngineClient:
    def __init__(self, engine: Engine) -> None:
        self._queues: dict[int, asyncio.Queue[Output]] = {}
        # One wake-up a step, however many requests it served.
        post = asyncio.get_running_loop().call_soon_threadsafe
        self.thread = EngineThread(engine, lambda outputs: post(self._dispatch, outputs))

    async def generate(self, choices: list[Choice]) -> AsyncGenerator[tuple[Choice, Delta]]:
        """Yields the choices' pieces as they come. Closing or cancelling it aborts the rest."""
        if not self.thread.alive:
            raise TreadleError("The engine has stopped.")
        queue = asyncio.Queue[Output]()
        pending = {choice.request.id: choice for choice in choices}
        self._queues |= dict.fromkeys(pending, queue)
        self.thread.send(Add([choice.request for choice in choices]))
        try:
            while pending:
                output = await queue.get()
                if (choice := pending.get(output.request_id)) is None:
                    continue  # the engine ran on past a stop string
                delta = choice.advance(output)
                if delta.finish_reason:
                    del pending[output.request_id]
                    self._forget([output.request_id])
                yield choice, delta
        finally:
            self._forget(list(pending))

    def _forget(self, request_ids: list[int]) -> None:
        for request_id in request_ids:
            del self._queues[request_id]
        if request_ids:
            self.thread.send(Abort(request_ids))

    def _dispatch(self, outputs: list[Output]) -> None:
        for output in outputs:
            if queue := self._queues.get(output.request_id):
                queue.put_nowait(output)
