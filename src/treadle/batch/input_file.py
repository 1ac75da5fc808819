"""Reads a batch's input file, in which each line is a request."""

import hashlib
import itertools
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO, TypeVar

import msgspec

from treadle.errors import RequestError, TreadleError
from treadle.server.field_limits import MAX_BODY_BYTES

T = TypeVar("T")

ID_PREFIX = "batch_req_v1_"  # with the version of how the rest of an id is made
MAX_NAME_LENGTH = 4096  # of a custom_id or a url
MAX_LINE_LENGTH = MAX_BODY_BYTES + 4 * MAX_NAME_LENGTH  # characters
KEYS = "custom_id", "method", "url", "body"


@dataclass(frozen=True)
class Line:
    """Holds one line's request, or else what is wrong with the line."""

    number: int
    id: str  # of its result. It changes with the request and the model, but not with `number`
    custom_id: str | None
    url: str = ""
    body: bytes = b""
    error: RequestError | None = None


class _StreamField(msgspec.Struct):
    stream: Any = None


class InputFile:
    """An input file, which can be read any number of times and holds one line at a time."""

    def __init__(self, path: Path, model: str) -> None:
        self.path = path
        self.other_keys: set[str] = set()  # the first few that lines have beyond KEYS
        self._model = model
        with self._reading():
            self._first_status = path.stat()
        if not stat.S_ISREG(self._first_status.st_mode):
            raise TreadleError(f"{path} must be a regular file, since it is read twice.")

    def __iter__(self) -> Iterator[Line]:
        """Yield the lines that are not blank. Raises TreadleError if the file changes meanwhile."""
        first_numbers: dict[str, int] = {}  # by custom_id
        with (
            self._reading(),
            self.path.open(encoding="utf-8-sig", errors="surrogateescape") as file,
        ):
            for number in itertools.count(1):
                text = _read_line(file)
                status, first = os.fstat(file.fileno()), self._first_status
                if (status.st_size, status.st_mtime_ns) != (first.st_size, first.st_mtime_ns):
                    raise TreadleError(f"{self.path} changed during the run. Run it again.")
                if not text:
                    return
                if len(text) > MAX_LINE_LENGTH or not text.isspace():
                    yield self._parse(number, text, first_numbers)

    def _parse(self, number: int, text: str, first_numbers: dict[str, int]) -> Line:
        """Return a line's request, or its fault."""
        custom_id = None
        try:
            fields = _decode_fields(text)
            custom_id = _decode_name(fields, "custom_id")
            if (first := first_numbers.setdefault(custom_id, number)) != number:
                problem = f"Line {first} has the same custom_id."
                raise RequestError(problem, code="duplicate_custom_id")
            if _decode_name(fields, "method").upper() != "POST":
                raise RequestError("method must be POST.", code="invalid_method")
            url = _decode_name(fields, "url")
            if not (url.startswith("/") and url.isascii()):
                problem = "url must be a path, such as /v1/chat/completions."
                raise RequestError(problem, code="invalid_url")
            if _decode_field(fields, "body", _StreamField, "an object").stream:
                raise RequestError("A batch cannot stream. Remove stream from the body.")
        except RequestError as error:
            return Line(number, f"{ID_PREFIX}line_{number}", custom_id, error=error)
        if len(self.other_keys) < 10:
            self.other_keys.update(itertools.islice(fields.keys() - KEYS, 10))
        body = msgspec.json.format(fields["body"], indent=-1)
        digest = hashlib.sha256(ascii((self._model, custom_id, url)).encode() + body)
        return Line(number, ID_PREFIX + digest.hexdigest()[:32], custom_id, url, body)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TreadleError(f"Cannot read {self.path}: {error.strerror}.") from None


def _read_line(file: TextIO) -> str:
    """Return the next line. One that is too long is cut off just beyond MAX_LINE_LENGTH."""
    text = rest = file.readline(MAX_LINE_LENGTH + 1)
    while rest and not rest.endswith("\n"):
        rest = file.readline(1 << 20)
    return text


def _decode_fields(text: str) -> dict[str, msgspec.Raw]:
    """Split a line into the JSON of each of its fields, or raise RequestError."""
    try:
        if len(text) > MAX_LINE_LENGTH:
            problem = f"A body may be at most {MAX_BODY_BYTES >> 20} MiB."
        else:
            return msgspec.json.decode(text.encode(), type=dict[str, msgspec.Raw])
    except UnicodeError:
        problem = "It is not UTF-8 text."
    except (msgspec.DecodeError, RecursionError) as error:
        problem = f"Each line must be one JSON object, in UTF-8: {error}."
    raise RequestError(problem, code="invalid_json_line")


def _decode_field(fields: dict[str, msgspec.Raw], key: str, kind: type[T], description: str) -> T:
    """Return one field of a line, or raise RequestError if it is missing or of another kind."""
    if key not in fields:
        raise RequestError(f"{key} is missing.", code="missing_required_parameter")
    try:
        return msgspec.json.decode(fields[key], type=kind)
    except (msgspec.DecodeError, RecursionError):
        raise RequestError(f"{key} must be {description}.") from None


def _decode_name(fields: dict[str, msgspec.Raw], key: str) -> str:
    """Return a field that must be a short text."""
    name = _decode_field(fields, key, str, "a string")
    if len(name) > MAX_NAME_LENGTH:
        raise RequestError(f"{key} may have at most {MAX_NAME_LENGTH:,} characters.")
    return name
