"""Measures the memory that a piece of code takes."""

import mmap
import tracemalloc
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace


@contextmanager
def allocation_peak():
    """Yield an object whose `num_bytes` becomes the most that Python and numpy held at once."""
    peak = SimpleNamespace()
    tracemalloc.start()
    try:
        yield peak
        peak.num_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def resident_bytes():
    """Return this process's resident memory, on Linux."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
