"""Turns errors into HTTP responses. Every route uses the shape of OpenAI's error object."""

from starlette.responses import Response

from treadle.errors import RequestError, TreadleError
from treadle.server.responses import Json, json_response

CLIENT_CLOSED = 499  # nginx's status for a request whose client left; only logs and metrics see it
ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class HTTPStatusError(TreadleError):
    """Refuses a request with a given HTTP status. For status 400, raise RequestError instead."""

    def __init__(
        self, status: int, message: str, code: str | None = None, field: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.field = field


def error_json(error: TreadleError) -> Json:
    """Return the JSON object that reports an error to the client."""
    status = http_status(error)
    default_type = "server_error" if status >= 500 else "invalid_request_error"
    details = {
        "message": str(error).encode(errors="replace").decode(),
        "type": ERROR_TYPES.get(status, default_type),
        "param": getattr(error, "field", None),
        "code": getattr(error, "code", None),
    }
    return {"error": details}


def error_response(error: TreadleError) -> Response:
    """Return the HTTP response for an error, with its status and the headers that go with that."""
    status = http_status(error)
    response = json_response(error_json(error), status)
    response.headers.update(ERROR_HEADERS.get(status, {}))
    return response


def http_status(error: TreadleError) -> int:
    """Return the status that an error carries, or else 400 for a RequestError and 500 otherwise."""
    if isinstance(error, HTTPStatusError):
        return error.status
    return 400 if isinstance(error, RequestError) else 500
