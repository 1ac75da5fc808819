"""Reads a checkpoint's small text files."""

import json
from pathlib import Path
from typing import Any

from treadle.errors import LoadError


def read_text(path: Path) -> str:
    """Takes UTF-8, or UTF-16 with its byte order mark, and any line ending."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from None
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
