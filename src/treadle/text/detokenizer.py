"""Turns tokens into text as they arrive, and finds stop strings in that text."""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from treadle.text.tokenizer import Tokenizer


class Detokenizer:
    """Decodes one sequence of tokens incrementally.

    It holds back the bytes of an unfinished character, and drops them if it never ends.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        skip_special_tokens: bool,
        special_tokens_to_keep: Sequence[str] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped_ids = tokenizer.special_ids if skip_special_tokens else set()
        self._kept_ids = tokenizer.token_ids(special_tokens_to_keep)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def is_skipped(self, token: int) -> bool:
        """Return whether this is a special token that is left out of the text."""
        return token in self._skipped_ids and token not in self._kept_ids

    def add(self, token: int) -> str:
        """Decode the next token, and return the characters that it completes."""
        if self.is_skipped(token):
            return ""
        return self._decoder.decode(self._tokenizer.token_bytes(token))


class StopStringMatcher:
    """Finds the first stop string in a stream of text, and holds back what may begin one."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool) -> None:
        self._stops = tuple(sorted(stops))
        self._include_stop = include_stop
        self._pending = ""

    def add(self, text: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """Take more text, and return what is now safe to send, and the stop string if one matched.

        No stop string matches while `may_stop` is false.
        """
        if not self._stops:
            return text, None
        num_searched = len(self._pending)
        text = self._pending + text
        # The first to end wins, so the result is the same however the text is cut into tokens.
        for end in range(num_searched + 1, len(text) + 1) if may_stop else ():
            if text.endswith(self._stops, 0, end):
                stop = max((stop for stop in self._stops if text.endswith(stop, 0, end)), key=len)
                self._pending = ""
                return text[: end if self._include_stop else end - len(stop)], stop
        num_safe = next(start for start in range(len(text) + 1) if self._may_begin(text[start:]))
        self._pending = text[num_safe:]
        return text[:num_safe], None

    def flush(self) -> str:
        """Return the text that was held back, once no more will come."""
        pending, self._pending = self._pending, ""
        return pending

    def _may_begin(self, text: str) -> bool:
        """Return whether some stop string begins with this text."""
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
