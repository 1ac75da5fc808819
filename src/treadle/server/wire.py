"""JSON in and out: bodies within their limits, and errors in OpenAI's shape."""

import re
from typing import Any, TypeVar

import msgspec
import numpy as np
from starlette.responses import Response

from treadle.errors import RequestError, TreadleError

Json = dict[str, Any]

MAX_DEPTH = 128
MAX_MARKS = 1 << 20  # brackets and quotes: each few bytes of them can decode to an object
MAX_COMMAS = 1 << 22
_NOT_MARKS = bytes(set(range(256)) - set(b'[]{}"'))


class StatusError(TreadleError):
    """Any refusal but a 400, which is a RequestError."""

    def __init__(
        self, status: int, message: str, code: str | None = None, field: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.field = status, code, field


class ForModel(msgspec.Struct, kw_only=True):
    """Null means the same as absent, and unknown fields are ignored."""

    model: str | None = None


B = TypeVar("B", bound=ForModel)


def decode_body(raw: bytes, kind: type[B]) -> B:
    _check_shape(raw)
    try:
        return msgspec.json.decode(raw, type=kind)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.([^`]+)`|required field `(\w+)`", str(error))
        field = (named[1] or named[2]).removesuffix("[...]") if named else None
        raise RequestError(f"Invalid {field or 'request'}: {error}.", field) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None


def _check_shape(raw: bytes) -> None:
    marks = raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_MARKS)
    if len(marks) > MAX_MARKS or raw.count(b",") > MAX_COMMAS:
        limits = f"{MAX_MARKS:,} brackets and quotes, and {MAX_COMMAS:,} commas"
        raise StatusError(413, f"The body may hold at most {limits}.")
    if len(marks) > MAX_DEPTH:
        outside = np.frombuffer(b"".join(marks.split(b'"')[::2]), np.uint8)
        steps = np.where((outside == ord("[")) | (outside == ord("{")), 1, -1)
        if steps.cumsum().max(initial=0) > MAX_DEPTH:
            raise RequestError(f"The body may nest at most {MAX_DEPTH} levels deep.")


def json_response(content: Json, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_json(error: TreadleError) -> tuple[Json, int]:
    """With its status."""
    status = getattr(error, "status", 400 if isinstance(error, RequestError) else 500)
    kinds = {401: "authentication_error", 429: "rate_limit_error"}
    own = {
        "message": str(error).encode(errors="replace").decode(),
        "type": "server_error" if status >= 500 else kinds.get(status, "invalid_request_error"),
        "param": getattr(error, "field", None),
        "code": getattr(error, "code", None),
    }
    return {"error": own}, status


def error_response(error: TreadleError) -> Response:
    content, status = error_json(error)
    response = json_response(content, status)
    response.headers.update(
        {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status, {})
    )
    return response
