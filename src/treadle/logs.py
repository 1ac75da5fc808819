"""Sets up the log of the `treadle` command and of its child processes, as text or as JSON lines.

A record may carry `extra={"fields": {...}}`. Those become keys of its JSON object, or `key=value`
after its text. Importing Treadle as a library leaves logging to the program that does so.
"""

import json
import logging
import re
import sys
import threading
from datetime import datetime
from enum import StrEnum
from typing import Any

log = logging.getLogger(__name__)

_PLAIN_VALUE = re.compile(r"[\w./:@+-]+", re.ASCII)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class LogFormat(StrEnum):
    """Names the ways to write a record."""

    text = "text"
    json = "json"


class Formatter(logging.Formatter):
    """Formats records so that no message or field can pass for the start of another record."""

    def __init__(self, log_format: LogFormat = LogFormat.text, process: str | None = None) -> None:
        super().__init__()
        self.log_format = log_format
        self.process = process  # a child's name

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created).astimezone()
        time = moment.isoformat(timespec="milliseconds")
        fields = getattr(record, "fields", {})
        traceback = self.formatException(record.exc_info) if record.exc_info else None
        if self.log_format == LogFormat.json:
            entry = {
                "time": time,
                "level": record.levelname,
                "logger": record.name,
                "process": self.process,
                "message": record.getMessage(),
                "traceback": traceback,
            }
            entry = {key: value for key, value in entry.items() if value is not None}
            others = {key: value for key, value in fields.items() if key not in entry}
            return _to_json(entry | others)
        words = [time, record.levelname, self.process and f"{self.process}:", record.getMessage()]
        words += [f"{key}={_quote(value)}" for key, value in fields.items()]
        text = " ".join(filter(None, words)) + (f"\n{traceback}" if traceback else "")
        text = _CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
        return text.rstrip().replace("\n", "\n    ")


def _quote(value: object) -> str:
    """Return a field's value for a line of text: a plain word as it is, and all else as JSON."""
    return value if isinstance(value, str) and _PLAIN_VALUE.fullmatch(value) else _to_json(value)


def _to_json(value: object) -> str:
    """Return a value as compact JSON in ASCII, which any locale and log collector can carry."""
    return json.dumps(value, separators=(",", ":"), default=str)


_formatter = Formatter()


def configure(level: int = logging.INFO, process: str | None = None) -> None:
    """Log Treadle's records from `level` up to stderr, with warnings and uncaught exceptions.

    Libraries log from WARNING up. `process` names a child in each of its records.
    """
    _formatter.process = process
    handler = logging.StreamHandler()
    handler.setFormatter(_formatter)
    logging.basicConfig(handlers=[handler])
    logging.getLogger("treadle").setLevel(level)
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda failure: _log_uncaught(*failure[:3])


def _log_uncaught(*exc_info: Any) -> None:
    """Log an exception that ended a thread or the process."""
    if not issubclass(exc_info[0], SystemExit):
        name = threading.current_thread().name
        log.critical("An unexpected error ended the thread %s", name, exc_info=exc_info)


def set_format(log_format: str) -> None:
    """Write records in this format from now on, here and in children that start later."""
    _formatter.log_format = LogFormat(log_format)


def get_format() -> LogFormat:
    """Return the format that records are written in."""
    return _formatter.log_format


def adopt(library: str) -> None:
    """Replace the handler that a library gave itself on import with this log, if it is set up."""
    if any(handler.formatter is _formatter for handler in logging.getLogger().handlers):
        logger = logging.getLogger(library)
        logger.handlers.clear()
        logger.propagate = True
