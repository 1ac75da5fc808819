"""Steps an engine on the threads that wait for its outputs."""

import gc
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence

from treadle.engine.engine import Engine
from treadle.engine.messages import EngineOutput
from treadle.errors import RequestError, TreadleError
from treadle.text.choice import Choice, Delta

CLOSED_MESSAGE = "This LLM has been closed."


class Stepper:
    """Shares an engine among calls, which may overlap or nest. Their requests run in one batch.

    It has no thread of its own: whichever call needs an output runs the next step for all.
    """

    def __init__(self, engine: Engine | None) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._queues: dict[int, deque[EngineOutput]] = {}  # by unfinished request id
        self._unwanted_ids = deque[int]()

    @property
    def engine(self) -> Engine:
        """Return the engine, or raise TreadleError if it has been closed."""
        if not self._engine:
            raise TreadleError(CLOSED_MESSAGE)
        return self._engine

    def stream(self, choices: Sequence[Choice]) -> Generator[tuple[Choice, Delta]]:
        """Run the choices, and yield each new delta with its choice until all have ended.

        Closing the generator aborts those that have not.
        """
        pending = {choice.request.id: choice for choice in choices}
        queue = deque[EngineOutput]()
        try:
            with self._lock:
                self._queues |= dict.fromkeys(pending, queue)
                for choice in choices:
                    self.engine.add_request(choice.request)
            while pending:
                while not queue:
                    with self._lock:
                        if not queue:
                            self._step()
                output = queue.popleft()
                if output.request_id not in pending:
                    continue  # another call stepped it on past a stop string
                choice = pending[output.request_id]
                delta = choice.advance(output)
                if delta.finish_reason:
                    del pending[output.request_id]
                    self._unwanted_ids.append(output.request_id)
                yield choice, delta
        finally:
            self._unwanted_ids += pending
            # The garbage collector may close a generator in the middle of this thread's own step.
            if self._lock.acquire(blocking=False):
                try:
                    self._abort_unwanted()
                finally:
                    self._lock.release()

    def close(self) -> None:
        """Wait for any step to end, stop the other ranks, and let go of the engine."""
        with self._lock:
            self._drop_engine()

    def replace_engine(self, load: Callable[[], Engine]) -> None:
        """Free the engine, and then load another. If that fails, the stepper is closed."""
        with self._lock:
            self._abort_unwanted()
            if self._queues:
                problem = "An adapter cannot be loaded while other calls are running."
                raise RequestError(f"{problem} Name it in lora_modules.", "lora_request")
            self._drop_engine()
            gc.collect()
            self._engine = load()

    def _drop_engine(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.runner.process_group.close()

    def _step(self) -> None:
        """Run one step, and queue its outputs. If it raises, its whole batch gets an error."""
        self._abort_unwanted()
        outputs: list[EngineOutput] = []
        try:
            outputs = self.engine.step()
        except BaseException as cause:
            error = TreadleError(f"A step that this request shared has failed: {cause!r}")
            outputs = [EngineOutput(id, error=error) for id in self.engine.abort_failed_batch()]
            raise
        finally:
            for output in outputs:
                if output.request_id in self._queues:
                    self._queues[output.request_id].append(output)

    def _abort_unwanted(self) -> None:
        while self._unwanted_ids and self._engine:
            request_id = self._unwanted_ids.popleft()
            self._queues.pop(request_id, None)
            self._engine.abort_request(request_id)
