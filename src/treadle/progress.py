"""Shows progress bars on the terminal."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import rich.console
import rich.progress

Item = TypeVar("Item")

quiet = False  # set in a process that shares its terminal with the one that started it


def track(items: Sequence[Item], title: str) -> Iterable[Item]:
    """Iterate over the items under a progress bar, which shows only on a terminal."""
    console = rich.console.Console(stderr=True)
    hidden = quiet or not console.is_terminal
    return rich.progress.track(items, title, console=console, transient=True, disable=hidden)
