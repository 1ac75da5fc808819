"""Compiles grammars with llguidance, and follows an answer through one, token by token."""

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
SPECIAL_TOKEN_PREFIX = b"\xff"  # tells llguidance that no text matches a token


class GrammarCompiler:
    """Compiles grammars for one vocabulary. It is also the tokenizer that llguidance calls.

    A grammar can match the `markers` as text, even where they are special tokens.
    """

    def __init__(
        self, tokenizer: Tokenizer, markers: Collection[str], eos_ids: Collection[int]
    ) -> None:
        self._tokenizer = tokenizer
        non_text_ids = (tokenizer.special_ids - tokenizer.token_ids(markers)) | set(eos_ids)
        token_bytes = [
            b"" if id in non_text_ids else tokenizer.token_bytes(id)
            for id in range(tokenizer.vocab_size)
        ]
        token_bytes.append(b"")  # the end of text, which stands for whichever tokens end a request
        # llguidance reads these three attributes.
        self.tokens = [
            raw or SPECIAL_TOKEN_PREFIX + b"<[%d]>" % id for id, raw in enumerate(token_bytes)
        ]
        self.eos_token_id = tokenizer.vocab_size
        self.bos_token_id = None

        self.byte_ids = {raw[0]: id for id, raw in enumerate(self.tokens) if len(raw) == 1}
        self.starts_with_digit = np.array([raw[:1].isdigit() for raw in self.tokens])
        self._ll_tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize text from the middle of an answer, so without SentencePiece's leading space."""
        for prefix in ("", "\x02"):
            tokens = self._tokenizer.encode(prefix + text.decode(), add_special_tokens=False)
            num_extra_bytes = sum(len(self.tokens[token]) for token in tokens) - len(text)
            while num_extra_bytes > 0:
                num_extra_bytes -= len(self.tokens[tokens.pop(0)])
            if b"".join(self.tokens[token] for token in tokens) == text:
                return tokens
        return [self.byte_ids[byte] for byte in text if byte in self.byte_ids]

    def compile(
        self,
        grammar: str,
        *,
        is_json: bool,
        cancelled: threading.Event | None = None,
        trusted: bool = False,
    ) -> "LLGuidanceMatcher":
        """Compile a grammar into a matcher, or raise RequestError. Releases the GIL meanwhile.

        With `is_json`, the matcher also limits a number to MAX_DIGITS digits in a row. Setting
        `cancelled` abandons the work. A `trusted` grammar has already compiled in another process.
        """
        if cancelled and cancelled.is_set():
            raise RequestError("the request was cancelled")
        if len(grammar) > MAX_GRAMMAR_LENGTH:
            raise RequestError(f"it is longer than {MAX_GRAMMAR_LENGTH:,} characters")
        with ThreadPoolExecutor(1) as pool:
            with _STACK_SIZE_LOCK:  # the size is a setting of the whole process
                previous_size = threading.stack_size(STACK_BYTES)
                try:
                    future = pool.submit(self._create_matcher, grammar)
                finally:
                    threading.stack_size(previous_size)
            return LLGuidanceMatcher(self, future.result(), grammar, is_json)

    def _create_matcher(self, grammar: str) -> llguidance.LLMatcher:
        """Return llguidance's matcher for a grammar. The calling thread needs a large stack."""
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._ll_tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some errors show only here
        if matcher.is_error():
            raise RequestError(_error_message(matcher))
        return matcher


class LLGuidanceMatcher:
    """Implements the engine's GrammarMatcher with llguidance."""

    def __init__(
        self, compiler: GrammarCompiler, matcher: llguidance.LLMatcher, grammar: str, is_json: bool
    ) -> None:
        self._compiler = compiler
        self._matcher = matcher
        self.grammar = grammar
        self.is_json = is_json
        self._num_trailing_digits = 0

    def copy(self) -> "LLGuidanceMatcher":
        duplicate = copy.copy(self)
        duplicate._matcher = self._matcher.deep_copy()
        return duplicate

    def allowed_tokens(self) -> tuple[NDArray[np.bool_], bool]:
        compiler = self._compiler
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=len(compiler.tokens), bitorder="little").view(np.bool_)
        if self.is_json and self._num_trailing_digits >= MAX_DIGITS:
            # If a quote may come next, the digits are inside a string.
            in_number = not allowed[compiler.byte_ids[ord('"')]]
            if in_number and (non_digits := allowed & ~compiler.starts_with_digit).any():
                allowed = non_digits
        return allowed[:-1], bool(allowed[-1])

    def accept_token(self, token: int) -> bool:
        if not self._matcher.consume_token(token):
            raise RequestError(
                f"The answer's structure cannot be kept: {_error_message(self._matcher)}"
            )
        raw = self._compiler.tokens[token]
        self._num_trailing_digits = self._num_trailing_digits + len(raw) if raw.isdigit() else 0
        return self._matcher.is_stopped()


def _error_message(matcher: llguidance.LLMatcher) -> str:
    """Return the first line of a matcher's error, cut to 300 characters."""
    return matcher.get_error().partition("\n")[0][:300]
