"""Turns whatever the engine's work raised into the error of the requests that it was for."""

import logging

from treadle.errors import TreadleError

log = logging.getLogger(__name__)

NAN_MESSAGE = "The model's logits are NaN. Its weights are damaged, or need a wider --dtype."


def as_treadle_error(error: Exception) -> TreadleError:
    """Return an error to give to a request. One that nobody raised on purpose is also logged."""
    if isinstance(error, TreadleError):
        return error.with_traceback(None)  # whose frames would keep a batch's arrays alive
    log.error("A step failed.", exc_info=error)
    return TreadleError(f"The engine failed: {error!r}")
