"""Defines the errors whose message is all that a user needs to see."""

OUT_OF_MEMORY_MESSAGE = "The system refused to provide more memory."


class TreadleError(Exception):
    """The base class of the errors that Treadle raises on purpose."""


class LoadError(TreadleError):
    """The model cannot run with these files and options on this machine."""


class RequestError(TreadleError, ValueError):
    """A request is invalid. `field` names the part at fault, and `code` is OpenAI's, if any."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code


class ContextLengthError(RequestError):
    """A prompt, or a prompt and its answer, cannot fit the model's context."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message, field, "context_length_exceeded")
