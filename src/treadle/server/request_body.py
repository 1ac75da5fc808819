"""Decodes JSON request bodies, and refuses those that would cost too much to decode."""

import re
from typing import TypeVar

import msgspec
import numpy as np

from treadle.errors import RequestError
from treadle.server.errors import HTTPStatusError

MAX_DEPTH = 128
MAX_DELIMITERS = 1 << 20  # brackets and quotes: each few bytes of them can decode to an object
MAX_COMMAS = 1 << 22
_NON_DELIMITERS = bytes(set(range(256)) - set(b'[]{}"'))


class RequestBody(msgspec.Struct, kw_only=True):
    """The base class of all request bodies. Null means absent, and unknown fields are ignored.

    /openapi.json publishes the name and the docstring of each route's body class, and of every
    struct inside it. So notes for developers go in comments there.
    """

    model: str | None = None


BodyT = TypeVar("BodyT", bound=RequestBody)


def decode_body(raw: bytes, body_type: type[BodyT]) -> BodyT:
    """Parse JSON into a `body_type`. A RequestError names the field that is invalid."""
    _check_complexity(raw)
    try:
        return msgspec.json.decode(raw, type=body_type)
    except msgspec.ValidationError as error:
        match = re.search(r"`\$\.([^`]+)`|required field `(\w+)`", str(error))
        field = (match[1] or match[2]).removesuffix("[...]") if match else None
        raise RequestError(f"Invalid {field or 'request'}: {error}.", field) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None


def _check_complexity(raw: bytes) -> None:
    """Raise if a JSON text has too many values or nests too deeply, without parsing it."""
    without_escapes = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    delimiters = without_escapes.translate(None, _NON_DELIMITERS)
    if len(delimiters) > MAX_DELIMITERS or raw.count(b",") > MAX_COMMAS:
        limits = f"{MAX_DELIMITERS:,} brackets and quotes, and {MAX_COMMAS:,} commas"
        raise HTTPStatusError(413, f"The body may hold at most {limits}.")
    if len(delimiters) > MAX_DEPTH:
        outside_strings = b"".join(delimiters.split(b'"')[::2])
        brackets = np.frombuffer(outside_strings, np.uint8)
        depth_changes = np.where((brackets == ord("[")) | (brackets == ord("{")), 1, -1)
        if depth_changes.cumsum().max(initial=0) > MAX_DEPTH:
            raise RequestError(f"The body may nest at most {MAX_DEPTH} levels deep.")
