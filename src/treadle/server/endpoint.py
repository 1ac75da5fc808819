"""Defines what an API dialect implements for each of its routes that generate text."""

from abc import ABC, abstractmethod
from typing import ClassVar

from treadle.errors import TreadleError
from treadle.frontend import Frontend
from treadle.server.request_body import RequestBody
from treadle.server.responses import Json
from treadle.text.choice import Choice, Delta


class EndpointBody(RequestBody, kw_only=True):
    """The base class of the bodies that ask for text to be generated."""

    stream: bool | None = None

    @property
    def needs_grammar(self) -> bool:
        """Return whether the request constrains its answer, so that a grammar must be compiled."""
        return False


class Endpoint(ABC):
    """Translates one request into choices for the engine, and their results into the response.

    An instance serves a single request. A subclass's constructor checks the body and fills
    `choices`, or raises RequestError. It runs on a worker thread, so it may take its time.
    """

    body_type: ClassVar[type[EndpointBody]]

    def __init__(self, body: EndpointBody, frontend: Frontend, model_name: str) -> None:
        self.stream = bool(body.stream)
        self.frontend = frontend
        self.model_name = model_name
        self.choices: list[Choice] = []

    @abstractmethod
    def format_response(self) -> Json:
        """Return the body of a response that is not streamed. All the choices have finished."""

    @abstractmethod
    def encode_delta(self, choice: Choice, delta: Delta) -> bytes:
        """Return the server-sent events for a choice's new output, or no bytes to send nothing."""

    @abstractmethod
    def encode_stream_end(self) -> bytes:
        """Return the server-sent events that end a stream after all the choices have finished."""

    @abstractmethod
    def encode_stream_error(self, error: TreadleError) -> bytes:
        """Return the server-sent events that report an error and end the stream."""
