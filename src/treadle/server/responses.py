"""Encodes JSON as an HTTP response or as a server-sent event."""

from typing import Any

import msgspec
from starlette.responses import Response

Json = dict[str, Any]


def json_response(content: Json, status: int = 200) -> Response:
    """Return an HTTP response whose body is `content` as JSON."""
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def encode_event(content: Json) -> bytes:
    """Return one server-sent event whose data is `content` as JSON."""
    return b"data: " + msgspec.json.encode(content) + b"\n\n"
