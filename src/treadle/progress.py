"""Shows progress: as bars on a terminal, and as lines in a log."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import rich.console
import rich.filesize
import rich.progress

log = logging.getLogger(__name__)

Item = TypeVar("Item")

quiet = False  # set in a process that shares its terminal with the one that started it


def track(items: Sequence[Item], title: str) -> Iterable[Item]:
    """Iterate over the items under a progress bar, which shows only on a terminal."""
    console = rich.console.Console(stderr=True)
    hidden = quiet or not console.is_terminal
    return rich.progress.track(items, title, console=console, transient=True, disable=hidden)


@contextmanager
def counter(title: str, total: int, *, show: bool = True) -> Iterator[Callable[[int], None]]:
    """Show a bar with a count on a terminal, and yield the function that sets how many are done."""
    console = rich.console.Console(stderr=True)
    if quiet or not (show and console.is_terminal):
        yield lambda _: None
        return
    columns = *rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn()
    with rich.progress.Progress(
        *columns, console=console, redirect_stdout=False, refresh_per_second=2
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda num_done: bar.update(task, completed=num_done)


def is_logged() -> bool:
    """Return whether progress belongs in the log, because there is one and no terminal."""
    return log.isEnabledFor(logging.INFO) and not rich.console.Console(stderr=True).is_terminal


class TransferLog:
    """Logs how many bytes of a transfer have arrived, and how long the rest should take."""

    def __init__(self, title: str, total_bytes: int) -> None:
        self._title = title
        self._total_bytes = total_bytes
        self._start_time = time.monotonic()

    def report(self, num_bytes: int, num_resumed_bytes: int = 0) -> None:
        """Log one line. The resumed bytes were there before, so they say nothing of the speed."""
        num_present = min(num_bytes + num_resumed_bytes, self._total_bytes)
        text = " of ".join(map(rich.filesize.decimal, (num_present, self._total_bytes)))
        if num_bytes > 0 and (num_left := self._total_bytes - num_present):
            seconds = (time.monotonic() - self._start_time) * num_left / num_bytes
            text += f", {timedelta(seconds=round(min(seconds, 1e9)))} left"
        log.info("%s: %s", self._title, text)
