"""Runs an engine on a thread of its own, behind a queue of messages."""

import logging
import queue
import threading
import time

from treadle.engine.engine import Engine
from treadle.engine.messages import Abort, Add, Deliver, Output, Stats
from treadle.errors import TreadleError

log = logging.getLogger(__name__)


class EngineThread:
    """Implements Service. Sleeps while idle."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inbox = queue.SimpleQueue[Add | Abort | None]()
        self._step_began: float | None = None

    def start(self, deliver: Deliver) -> None:
        self._thread = threading.Thread(
            target=self._run, args=[deliver], name="engine", daemon=True
        )
        self._thread.start()

    def stats(self) -> Stats:
        return self._engine.stats()

    def fault(self, step_timeout: float) -> str:
        if not self._thread.is_alive():
            return "The engine has stopped."
        if (began := self._step_began) and (seconds := time.monotonic() - began) > step_timeout:
            return f"The engine has been stuck in one step for {seconds:.0f} s."
        return self._engine.runner.ranks.fault

    def send(self, message: Add | Abort) -> None:
        self._inbox.put(message)

    def stop(self, seconds: float) -> None:
        self._inbox.put(None)
        self._thread.join(seconds)

    def _run(self, deliver: Deliver) -> None:
        if seat := self._engine.runner.ranks.seat:
            seat.take()
        while True:
            if self._engine.has_work and self._inbox.empty():
                deliver(self._step())
            elif not self._obey(self._inbox.get(), deliver):
                return

    def _obey(self, message: Add | Abort | None, deliver: Deliver) -> bool:
        match message:
            case Add(requests, pulled):
                for request in requests:
                    self._engine.add(request, pulled)
            case Abort(request_ids):
                for request_id in request_ids:
                    self._engine.abort(request_id)
                deliver([])
        return message is not None

    def _step(self) -> list[Output]:
        self._step_began = time.monotonic()
        try:
            return self._engine.step()
        except Exception as error:  # such as MemoryError: fail this batch and serve the next
            if not (fault := self._engine.runner.ranks.fault):
                log.exception("A step failed.")
            scheduler = self._engine.scheduler
            failed = list(scheduler.running or scheduler.waiting)
            for request_id in failed:
                self._engine.abort(request_id)
            return [
                Output(id, error=TreadleError(fault or f"The engine failed: {error!r}"))
                for id in failed
            ]
        finally:
            self._step_began = None
