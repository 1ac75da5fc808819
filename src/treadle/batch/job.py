"""Takes a batch from its input file to its output file, from wherever an earlier run stopped."""

import asyncio
import logging
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from fastapi import FastAPI

from treadle import progress
from treadle.batch.input_file import InputFile
from treadle.batch.output_file import OutputFile, Result
from treadle.batch.runner import run_lines
from treadle.errors import TreadleError

log = logging.getLogger(__name__)

LOG_SECONDS = 30  # between reports of progress, where there is no terminal for a bar
MAX_LOGGED_FAILURES = 10


class Job:
    """One run of a batch. Creating it checks both files, and needs no model."""

    def __init__(
        self, input_path: Path, output_path: Path, model: str, overwrite: bool, cleanup: ExitStack
    ) -> None:
        self.num_failed = 0
        self._input = InputFile(input_path, model)
        self._ids = self._read_ids()
        if output_path.exists() and output_path.samefile(input_path):
            raise TreadleError("The output file must not be the input file.")
        self._output = OutputFile(output_path, cleanup)
        if not overwrite:
            self._output.find_answers(set(self._ids))

    @property
    def num_lines(self) -> int:
        return len(self._ids)

    @property
    def num_done(self) -> int:
        return len(self._output.offsets)

    async def run(self, app: FastAPI, max_running: int) -> None:
        """Start the app, run the lines that have no answer, and stop the app."""
        self.tidy_output()
        lines = (line for line in self._input if line.id not in self._output.offsets)
        is_logged, log_time = progress.is_logged(), time.monotonic()

        def record(result: Result) -> None:
            nonlocal log_time
            self._output.append(result)
            report(self.num_done)
            self.num_failed += bool(result.error)
            if result.error and self.num_failed <= MAX_LOGGED_FAILURES:
                log.warning("%s", result.error.message)
            if is_logged and time.monotonic() > log_time + LOG_SECONDS:
                log_time = time.monotonic()
                log.info("%d of %d lines are done", self.num_done, self.num_lines)

        with progress.counter("Running the batch", self.num_lines) as report:
            report(self.num_done)
            async with app.router.lifespan_context(app):
                # The app stops its engine only if this block ends without an exception.
                task = asyncio.create_task(run_lines(app, lines, max_running, record))
                with suppress(Exception, asyncio.CancelledError):
                    await task
        task.result()

    def tidy_output(self) -> None:
        """Put the results in the order of the input, and drop whatever else the output holds."""
        self._output.rewrite(self._ids)

    def _read_ids(self) -> list[str]:
        """Return the id of each line's result. Raises TreadleError if no line is a request."""
        ids, has_request, first_fault = [], False, ""
        for line in self._input:
            ids.append(line.id)
            has_request |= not line.error
            if line.error and not first_fault:
                first_fault = f" Line {line.number}: {line.error}"
        if not has_request:
            raise TreadleError(f"{self._input.path} holds no request.{first_fault}")
        if keys := sorted(self._input.other_keys):
            log.warning("These keys are outside any body, and are ignored: %.300r", keys)
        return ids
