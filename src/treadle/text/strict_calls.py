"""Enforces the arguments of strict tools in an answer that is otherwise free.

The answer is only watched until it names a strict tool in a call. A grammar then takes over, from
that name to the end of the call. So free text costs no mask, and may hold any token.
"""

import bisect
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.engine.messages import GrammarMatcher
from treadle.text.call_watcher import CallOpenings, CallWatcher

# A mask bans the ids past its end, and a model may have more of them than its tokenizer.
EVERY_TOKEN = np.ones(1 << 20, np.bool_)


class TokenIndex:
    """Finds a vocabulary's tokens by how they start. A token that is no text has no bytes."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self.token_bytes = token_bytes
        self._ids = sorted(range(len(token_bytes)), key=token_bytes.__getitem__)

    def starting_with(self, prefix: bytes) -> list[int]:
        """Return the ids of the tokens that start with these bytes."""

        def start_of(id: int) -> bytes:
            return self.token_bytes[id][: len(prefix)]

        start = bisect.bisect_left(self._ids, prefix, key=start_of)
        return self._ids[start : bisect.bisect_right(self._ids, prefix, start, key=start_of)]


class StrictCallMatcher:
    """Implements the engine's GrammarMatcher. `start_call` gives the matcher for a call's start."""

    def __init__(
        self,
        grammar: str,
        openings: CallOpenings,
        index: TokenIndex,
        start_call: Callable[[bytes], GrammarMatcher],
    ) -> None:
        self.grammar = grammar
        self.is_json = True
        self._openings = openings
        self._index = index
        self._start_call = start_call
        self._watcher = CallWatcher(openings)
        self._call: GrammarMatcher | None = None  # the latest, which keeps the process alive
        self._is_in_call = False

    def copy(self) -> "StrictCallMatcher":
        return StrictCallMatcher(self.grammar, self._openings, self._index, self._start_call)

    def allowed_tokens(self) -> tuple[NDArray[np.bool_], bool]:
        if call := self._open_call():
            return call.allowed_tokens()
        written, endings, is_name = self._watcher.awaited()
        decisive = [id for ending in endings for id in self._index.starting_with(ending)]
        if not decisive:
            return EVERY_TOKEN, True
        allowed = EVERY_TOKEN.copy()
        allowed[decisive] = False
        if is_name:  # a token that ends the name may reach into the arguments
            self._call = self._start_call(written)
            allowed[decisive] = self._call.allowed_tokens()[0][decisive]
        return allowed, True

    def accept_token(self, token: int) -> None:
        token_bytes = self._index.token_bytes
        call = self._open_call()
        call_start = self._watcher.add(token_bytes[token] if token < len(token_bytes) else b"")
        if call:
            call.accept_token(token)
        elif call_start:
            self._call, self._is_in_call = self._start_call(call_start), True

    def is_complete(self) -> bool:
        return False

    def _open_call(self) -> GrammarMatcher | None:
        """Return the matcher of the call that is under way, unless its latest token ended it."""
        if self._call and self._is_in_call:
            self._is_in_call = not self._call.allowed_tokens()[1]
        return self._call if self._is_in_call else None
