"""Runs an engine on a thread of its own, behind a queue of messages."""

import queue
import threading
import time

from treadle.engine.core import OutputCallback
from treadle.engine.engine import Engine
from treadle.engine.failures import as_treadle_error
from treadle.engine.messages import AbortRequests, AddRequests, EngineOutput, EngineStats
from treadle.errors import TreadleError


class EngineThread:
    """Implements EngineCore with a thread that steps one engine, and sleeps while it is idle."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._process_group = engine.runner.process_group
        self._inbox = queue.SimpleQueue[AddRequests | AbortRequests | None]()  # None stops it
        self._step_start_time: float | None = None

    def start(self, on_outputs: OutputCallback) -> None:
        self._thread = threading.Thread(
            target=self._run_loop, args=[on_outputs], name="engine", daemon=True
        )
        self._thread.start()

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def failure_reason(self, step_timeout: float) -> str:
        if not self._thread.is_alive():
            return "The engine has stopped."
        start_time = self._step_start_time
        if start_time and (seconds := time.monotonic() - start_time) > step_timeout:
            return f"The engine has been stuck in one step for {seconds:.0f} s."
        return self._process_group.failure_reason

    def send(self, message: AddRequests | AbortRequests) -> None:
        self._inbox.put(message)

    def stop(self, seconds: float) -> None:
        self._inbox.put(None)
        self._thread.join(seconds)

    def _run_loop(self, on_outputs: OutputCallback) -> None:
        """Handle queued messages, and step the engine whenever there are none, until stopped."""
        if resources := self._process_group.resources:
            resources.pin_thread()
        while True:
            if self._engine.has_unfinished_requests and self._inbox.empty():
                on_outputs(self._step())
            elif not self._handle_next_message(on_outputs):
                self._engine.finish_exports()
                return

    def _handle_next_message(self, on_outputs: OutputCallback) -> bool:
        """Wait for a message and apply it to the engine. Return False if it says to stop."""
        match message := self._inbox.get():
            case AddRequests(requests, imported_blocks):
                for request in requests:
                    self._engine.add_request(request, imported_blocks)
            case AbortRequests(request_ids):
                for request_id in request_ids:
                    self._engine.abort_request(request_id)
                on_outputs([])
        return message is not None

    def _step(self) -> list[EngineOutput]:
        """Step the engine. If that raises, return an error for each request of the batch."""
        self._step_start_time = time.monotonic()
        try:
            return self._engine.step()
        except Exception as error:  # such as MemoryError: fail this batch and serve the next
            reason = self._process_group.failure_reason or str(as_treadle_error(error))
            request_ids = self._engine.abort_failed_batch()
            return [EngineOutput(id, error=TreadleError(reason)) for id in request_ids]
        finally:
            self._step_start_time = None
