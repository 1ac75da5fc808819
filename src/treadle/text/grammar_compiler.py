"""Compiles grammars, and follows an answer through one, token by token."""

import copy
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import llguidance
import numpy as np
from numpy.typing import NDArray

from treadle.errors import RequestError
from treadle.text.tokenizer import Tokenizer

MAX_DIGITS = 32  # in a row, in a JSON number
MAX_GRAMMAR_LENGTH = 1 << 19  # characters
# llguidance recurses through each $ref of a chain, which within that length can be 20,000 long.
STACK_BYTES = 1 << 29  # of address space
_STACK_SIZE_LOCK = threading.Lock()
SPECIAL = b"\xff"  # to llguidance, starts a token that no text matches


class GrammarCompiler:
    """The `markers` count as text, even where they are special tokens."""

    def __init__(
        self, tokenizer: Tokenizer, markers: Collection[str], eos_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        hidden = (tokenizer.special_ids - tokenizer.ids_of(markers)) | set(eos_ids)
        spelt = (b"" if id in hidden else tokenizer.token_bytes(id) for id in range(tokenizer.size))
        # What llguidance reads of a tokenizer. The end of text is an extra token, which stands for
        # whichever tokens end the request.
        self.tokens = [raw or SPECIAL + b"<[%d]>" % id for id, raw in enumerate([*spelt, b""])]
        self.eos_token_id, self.bos_token_id = tokenizer.size, None
        self.byte_ids = {raw[0]: id for id, raw in enumerate(self.tokens) if len(raw) == 1}
        self.starts_with_digit = np.array([raw[:1].isdigit() for raw in self.tokens])
        self._vocabulary = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes text from the middle of an answer, so without SentencePiece's first space."""
        for lead in ("", "\x02"):
            tokens = self._tokenizer.encode(lead + text.decode(), add_special_tokens=False)
            extra = sum(len(self.tokens[token]) for token in tokens) - len(text)
            while extra > 0:
                extra -= len(self.tokens[tokens.pop(0)])
            if b"".join(self.tokens[token] for token in tokens) == text:
                return tokens
        return [self.byte_ids[byte] for byte in text if byte in self.byte_ids]

    def compile(self, grammar: str, *, json: bool) -> "LLGuidanceMatcher":
        """Releases the GIL while it works."""
        if len(grammar) > MAX_GRAMMAR_LENGTH:
            raise RequestError(f"it is longer than {MAX_GRAMMAR_LENGTH:,} characters")
        with ThreadPoolExecutor(1) as pool:
            with _STACK_SIZE_LOCK:  # the size is a setting of the whole process
                usual = threading.stack_size(STACK_BYTES)
                try:
                    matcher = pool.submit(self._matcher, grammar)
                finally:
                    threading.stack_size(usual)
            return LLGuidanceMatcher(self, matcher.result(), grammar, json)

    def _matcher(self, grammar: str) -> llguidance.LLMatcher:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only here
        if matcher.is_error():
            raise RequestError(_reason(matcher))
        return matcher


class LLGuidanceMatcher:
    """Implements Guide."""

    def __init__(
        self, compiler: GrammarCompiler, matcher: llguidance.LLMatcher, grammar: str, is_json: bool
    ) -> None:
        self._compiler, self._matcher = compiler, matcher
        self.grammar, self.is_json = grammar, is_json
        self._digits = 0

    def copy(self) -> "LLGuidanceMatcher":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def allowed_tokens(self) -> tuple[NDArray[np.bool_], bool]:
        compiler = self._compiler
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(compiler.tokens), bitorder="little").view(np.bool_)
        if self.is_json and self._digits >= MAX_DIGITS:
            in_number = not allowed[compiler.byte_ids[ord('"')]]
            if in_number and (others := allowed & ~compiler.starts_with_digit).any():
                allowed = others
        return allowed[:-1], bool(allowed[-1])

    def accept_token(self, token: int) -> bool:
        if not self._matcher.consume_token(token):
            raise RequestError(f"The answer's structure cannot be kept: {_reason(self._matcher)}")
        raw = self._compiler.tokens[token]
        self._digits = self._digits + len(raw) if raw.isdigit() else 0
        return self._matcher.is_stopped()


def _reason(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:300]
