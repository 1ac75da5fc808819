"""Runs an engine on a thread of its own, behind a queue of messages."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from treadle.engine.engine import Engine
from treadle.engine.messages import Output, Request
from treadle.errors import TreadleError

log = logging.getLogger(__name__)


class Add(NamedTuple):
    requests: list[Request]


class Abort(NamedTuple):
    request_ids: list[int]


class EngineThread:
    """Calls `deliver`, on the engine's thread, with each step's outputs. Sleeps while idle."""

    def __init__(self, engine: Engine, deliver: Callable[[list[Output]], object]) -> None:
        self._engine = engine
        self._deliver = deliver
        self._inbox = queue.SimpleQueue[Add | Abort | None]()
        self._step_began: float | None = None
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def step_seconds(self) -> float:
        """How long the current step has taken so far."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def send(self, message: Add | Abort) -> None:
        self._inbox.put(message)

    def stop(self, seconds: float) -> None:
        self._inbox.put(None)
        self._thread.join(seconds)

    def _run(self) -> None:
        while True:
            if self._engine.has_work and self._inbox.empty():
                if outputs := self._step():
                    self._deliver(outputs)
                continue
            match self._inbox.get():
                case Add(requests):
                    for request in requests:
                        self._engine.add(request)
                case Abort(request_ids):
                    for request_id in request_ids:
                        self._engine.abort(request_id)
                case None:
                    return

    def _step(self) -> list[Output]:
        self._step_began = time.monotonic()
        try:
            return self._engine.step()
        except Exception as error:  # such as MemoryError: fail this batch and serve the next
            log.exception("A step failed.")
            scheduler = self._engine.scheduler
            failed = list(scheduler.running or scheduler.waiting)
            for request_id in failed:
                self._engine.abort(request_id)
            return [
                Output(id, error=TreadleError(f"The engine failed: {error!r}")) for id in failed
            ]
        finally:
            self._step_began = None
