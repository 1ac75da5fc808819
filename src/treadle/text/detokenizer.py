"""Turns tokens into text as they arrive."""

import codecs
from collections.abc import Sequence

from treadle.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character. If it never ends, they are dropped."""

    def __init__(
        self, tokenizer: Tokenizer, *, skip_special_tokens: bool, kept: Sequence[str] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else set()
        self._kept = tokenizer.ids_of(kept)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def skips(self, token: int) -> bool:
        return token in self._skipped and token not in self._kept

    def add(self, token: int) -> str:
        return "" if self.skips(token) else self._decoder.decode(self._tokenizer.token_bytes(token))


class StopStrings:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], *, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def add(self, text: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is now certain, and the stop string that ended it, if one did."""
        if not self._stops:
            return text, None
        old, text = len(self._held), self._held + text
        # The first to end wins, so the result is the same however the text is cut into tokens.
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            end, start, stop = min(matches)
            self._held = ""
            return text[: end if self._include_stop else start], stop
        certain = next(
            start
            for start in range(len(text) + 1)
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        self._held = text[certain:]
        return text[:certain], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
