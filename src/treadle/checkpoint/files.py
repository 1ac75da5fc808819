"""Reads binary, text and JSON files, and turns any failure into a LoadError that names one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from treadle.errors import LoadError


@contextmanager
def open_binary(path: Path) -> Iterator[BufferedReader]:
    """Open a file for reading bytes. An OSError while it is open becomes a LoadError too."""
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from None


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
