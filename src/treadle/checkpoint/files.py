"""Reads files, with errors that name them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from treadle.errors import LoadError


@contextmanager
def reading(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    """Takes UTF-8, or UTF-16 with its byte order mark, and any line ending."""
    with reading(path) as file:
        data = file.read()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        raise LoadError(f"{path} is not UTF-8 text.") from None
    if "\0" in text:  # such as UTF-16 without its mark
        raise LoadError(f"{path} is not UTF-8 text.")
    return text.replace("\r\n", "\n")


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise LoadError(f"{path} must hold a JSON object.")
    return content
