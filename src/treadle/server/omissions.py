"""Tells the client and the log about the parts of a request that are not obeyed in full."""

import logging
import string
from collections.abc import Sequence
from urllib.parse import quote

from treadle.server.request_log import MAX_LOGGED_NAME

log = logging.getLogger(__name__)

UNENFORCED_HEADER = "x-treadle-unenforced"
MAX_SUMMARY_LENGTH = 2048  # some proxies allow 4 KiB for all of a response's headers
MAX_PHRASE_LENGTH = 512
UNESCAPED = " " + string.punctuation.replace("%", "").replace(";", "")


def report_omissions(
    request_id: str, left_out: Sequence[str], unenforced: Sequence[str]
) -> dict[str, str]:
    """Log a line for the tools left out and one for what is unenforced. Return headers to send."""
    fields = {"id": request_id[:MAX_LOGGED_NAME]}
    if left_out:
        log.info("Left out built-in tools", extra={"fields": fields | {"types": _join(left_out)}})
    if not unenforced:
        return {}
    summary = _join(unenforced)
    log.warning("Not enforced", extra={"fields": fields | {"parts": summary}})
    return {UNENFORCED_HEADER: summary}


def _join(phrases: Sequence[str]) -> str:
    """Return the distinct phrases as one bounded line of ASCII, with the rest percent-encoded."""
    distinct = dict.fromkeys(phrases)
    kept: list[str] = []
    for phrase in distinct:
        escaped = quote(phrase[:MAX_PHRASE_LENGTH], UNESCAPED, errors="replace")
        escaped = escaped[:MAX_PHRASE_LENGTH].strip()
        rest = f"and {len(distinct) - len(kept)} more"
        if len("; ".join([*kept, escaped, rest])) > MAX_SUMMARY_LENGTH:
            return "; ".join([*kept, rest])
        kept.append(escaped)
    return "; ".join(kept)
