"""Compiles grammars, and follows an answer through one, token by token.

Each compiled grammar lives in a process of its own, so that it can fail only its own request.
"""

import itertools
import threading
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

from treadle.engine.messages import GrammarMatcher
from treadle.errors import RequestError, TreadleError
from treadle.text.call_watcher import CallOpenings
from treadle.text.grammar_process import ForkServer, GrammarProcess
from treadle.text.grammar_worker import Limits, Mask
from treadle.text.lark import check_length
from treadle.text.strict_calls import StrictCallMatcher, TokenIndex
from treadle.text.tokenizer import Tokenizer

MAX_DIGITS = 32  # in a row, in a JSON number
LIMITS = Limits()
# Beyond this many processes, a quick grammar waits without one, and compiles again when it is used.
MAX_IDLE_PROCESSES = 32
QUICK_COMPILE_SECONDS = 0.05
SPECIAL_TOKEN_PREFIX = b"\xff"  # tells llguidance that no text matches a token


class GrammarCompiler:
    """Compiles grammars for one vocabulary. Any thread may use it.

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
        self._token_bytes = token_bytes.copy()
        token_bytes.append(b"")  # the end of text, which stands for whichever tokens end a request
        self.tokens = [
            raw or SPECIAL_TOKEN_PREFIX + b"<[%d]>" % id for id, raw in enumerate(token_bytes)
        ]
        self.byte_ids = {raw[0]: id for id, raw in enumerate(self.tokens) if len(raw) == 1}
        self.starts_with_digit = np.array([raw[:1].isdigit() for raw in self.tokens])
        self._fork_server = ForkServer(self.tokens)
        self._processes: weakref.WeakSet[GrammarProcess] = weakref.WeakSet()

    def compile(
        self,
        grammar: str,
        *,
        is_json: bool,
        cancelled: threading.Event | None = None,
        trusted: bool = False,
    ) -> GrammarMatcher:
        """Compile a grammar into a matcher, or raise RequestError. Releases the GIL meanwhile.

        With `is_json`, the matcher also limits a number to MAX_DIGITS digits in a row. Setting
        `cancelled` ends the work. A `trusted` grammar has compiled before, so it is not timed.
        """
        if cancelled and cancelled.is_set():
            raise RequestError("the request was cancelled")
        check_length(len(grammar))
        openings, _, source = grammar.rpartition("\n")
        process, first_mask = self.start_process(source, cancelled, trusted=trusted)
        compiled = _CompiledGrammar(self, source, process, first_mask)
        if len(self._processes) > MAX_IDLE_PROCESSES:
            compiled.release_process()
        if not openings:
            return LLGuidanceMatcher(compiled, is_json)
        call_openings = msgspec.json.decode(openings, type=CallOpenings)
        return StrictCallMatcher(grammar, call_openings, self._token_index, compiled.start_call)

    @cached_property
    def _token_index(self) -> TokenIndex:
        return TokenIndex(self._token_bytes)

    def start_process(
        self, grammar: str, cancelled: threading.Event | None = None, *, trusted: bool
    ) -> tuple[GrammarProcess, Mask]:
        """Compile a grammar in a new process, and return that with the grammar's first mask."""
        limits = msgspec.structs.replace(LIMITS, compile_seconds=0) if trusted else LIMITS
        process = GrammarProcess(self._fork_server, self._tokenize)
        first_mask = process.compile(grammar, limits, cancelled)
        self._processes.add(process)
        return process, first_mask

    def _tokenize(self, text: str) -> list[int]:
        """Tokenize text from the middle of an answer, so without SentencePiece's leading space."""
        raw = text.encode()
        for prefix in ("", "\x02"):
            tokens = self._tokenizer.encode(prefix + text, add_special_tokens=False)
            num_extra_bytes = sum(len(self.tokens[token]) for token in tokens) - len(raw)
            while num_extra_bytes > 0:
                num_extra_bytes -= len(self.tokens[tokens.pop(0)])
            if b"".join(self.tokens[token] for token in tokens) == raw:
                return tokens
        return [self.byte_ids[byte] for byte in raw if byte in self.byte_ids]


class _CompiledGrammar:
    """Holds what the answers to one request share: the grammar's first mask, and its process."""

    def __init__(
        self, compiler: GrammarCompiler, source: str, process: GrammarProcess, first_mask: Mask
    ) -> None:
        self.compiler = compiler
        self.source = source
        self.first_mask = first_mask
        self.answer_ids = itertools.count()
        self._process = weakref.ref(process)
        self._held_process: GrammarProcess | None = process

    def release_process(self) -> None:
        """Let the process end whenever no answer is under way, if it is quick to start another."""
        if self.first_mask.seconds <= QUICK_COMPILE_SECONDS:
            self._held_process = None

    def start_call(self, text: bytes) -> GrammarMatcher:
        """Return a new matcher that has read the first bytes of a call."""
        matcher = LLGuidanceMatcher(self, is_json=True)
        for byte in text:
            if byte not in self.compiler.byte_ids:
                raise RequestError(f"A strict call cannot be kept: no token is the byte {byte}.")
            matcher.accept_token(self.compiler.byte_ids[byte])
        return matcher

    def take_process(self) -> GrammarProcess:
        """Return the grammar's process for an answer to hold, and start one if there is none."""
        if not (process := self._process()):
            process, _ = self.compiler.start_process(self.source, trusted=True)
            self._process = weakref.ref(process)
        self.release_process()
        return process


class LLGuidanceMatcher:
    """Implements the engine's GrammarMatcher.

    The worker computes each mask between `accept_token` and `allowed_tokens`, while the model runs.
    """

    def __init__(self, compiled: _CompiledGrammar, is_json: bool) -> None:
        self.grammar = compiled.source
        self.is_json = is_json
        self._compiled = compiled
        self._answer_id = next(compiled.answer_ids)
        self._process: GrammarProcess | None = None  # from the first token on
        self._num_trailing_digits = 0

    def copy(self) -> "LLGuidanceMatcher":
        assert not self._process, "only a matcher at the start of its answer can be copied"
        return LLGuidanceMatcher(self._compiled, self.is_json)

    def allowed_tokens(self) -> tuple[NDArray[np.bool_], bool]:
        compiler = self._compiled.compiler
        mask = self._compiled.first_mask
        if self._process:
            with _in_mid_answer():
                mask = self._process.next_mask(self._answer_id)
        bits = np.frombuffer(mask.bits, np.uint8)
        allowed = np.unpackbits(bits, count=len(compiler.tokens), bitorder="little").view(np.bool_)
        if self.is_json and self._num_trailing_digits >= MAX_DIGITS:
            # If a quote may come next, the digits are inside a string.
            in_number = not allowed[compiler.byte_ids[ord('"')]]
            if in_number and (non_digits := allowed & ~compiler.starts_with_digit).any():
                allowed = non_digits
        return allowed[:-1], bool(allowed[-1])

    def accept_token(self, token: int) -> None:
        with _in_mid_answer():
            if not self._process:
                self._process = self._compiled.take_process()
                self._process.add_answer(self, self._answer_id)
            self._process.advance(self._answer_id, token)
        raw = self._compiled.compiler.tokens[token]
        self._num_trailing_digits = self._num_trailing_digits + len(raw) if raw.isdigit() else 0

    def is_complete(self) -> bool:
        assert self._process, "an answer has at least one token"
        with _in_mid_answer():
            return self._process.is_complete(self._answer_id)


@contextmanager
def _in_mid_answer() -> Iterator[None]:
    """Turn a worker's error into the RequestError that ends an answer."""
    try:
        yield
    except TreadleError as error:
        raise RequestError(f"The answer's structure cannot be kept: {error}") from None
