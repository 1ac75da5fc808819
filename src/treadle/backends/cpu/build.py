"""Identifies this build of Treadle, for the caches whose bytes another build may read otherwise."""

import hashlib
from functools import cache
from pathlib import Path

from treadle.backends.cpu import _kernels


@cache
def build_digest() -> str:
    """Return a hash of the compiled kernels and of every Python file in the package."""
    paths = [Path(_kernels.__file__), *sorted(Path(__file__).parents[2].rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
