"""Reads binary, text and JSON files, and turns any failure into a LoadError that names one."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from treadle.errors import LoadError

NUM_SAMPLES, SAMPLE_BYTES = 64, 4096


@contextmanager
def open_binary(path: Path) -> Iterator[BufferedReader]:
    """Open a file for reading bytes. An OSError while it is open becomes a LoadError too."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from None


def file_id(path: Path) -> str:
    """Return a text that changes when a large file does, without reading all of it."""
    path = path.resolve()
    if path.parent.name == "blobs" and re.search("[0-9a-f]{40}$", path.name):  # the hub's hash
        return path.name
    # Images and packages can give all their files one time, so some of the bytes count too.
    samples = hashlib.sha256()
    with open_binary(path) as file:
        status = path.stat()
        for index in range(NUM_SAMPLES):
            file.seek(status.st_size * index // NUM_SAMPLES)
            samples.update(file.read(SAMPLE_BYTES))
    return f"{status.st_size} {status.st_mtime_ns} {samples.hexdigest()}"


def read_text(path: Path) -> str:
    """Read a file in UTF-8, or in UTF-16 with a byte order mark, and turn CRLF into LF."""
    with open_binary(path) as file:
        data = file.read()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        raise LoadError(f"{path} is not UTF-8 text.") from None
    if "\0" in text:  # such as UTF-16 without its mark
        raise LoadError(f"{path} is not UTF-8 text.")
    return text.replace("\r\n", "\n")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Read a file that holds a JSON object. If it is `optional`, a missing file gives {}."""
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise LoadError(f"{path} must hold a JSON object.")
    return content
