"""Runs llguidance in worker processes, each with one grammar and limits on its time and memory.

llguidance's own limits have gaps: a short regex can take gigabytes, at any token of an answer, and
a failed allocation aborts the process. A fork server indexes the vocabulary once, and forks the
workers. It has one thread, and imports little, so that a fork is safe and quick.
"""

import gc
import os
import re
import resource
import signal
import threading
import time
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

import llguidance
import msgspec

from treadle.text.grammar_dialects import to_llguidance

STACK_BYTES = 1 << 28  # of address space. llguidance recurses through each $ref of a chain
MAX_ITEMS_IN_ROW = 50_000  # Earley items: about one for each tool, and four for each optional key
MAX_ITEMS_IN_STEP = 500_000
# llguidance tokenizes all the text that a grammar forces, at each step, and uses the first token.
MAX_FORCED_LENGTH = 4096  # characters
MAX_ERROR_LENGTH = 300  # characters
# Words from those of llguidance's errors that only its authors would understand.
PLAIN_CAUSES = {
    "NoExtensionBias": "no text fits it",
    "lexer precomputation failed": "a regex in it is too complex",
    "too many expressions constructed": "a regex in it is too complex",
    "symbols.len() <": "it has more than 65,000 rules, once it is expanded",
    "recursion limit exceeded": "it is nested too deeply",
}

_decoder_for = cache(msgspec.msgpack.Decoder)


class Limits(msgspec.Struct, frozen=True):
    """Says what one grammar may cost. Times are processor time, which does not grow with load."""

    compile_seconds: float = 5  # 0 for no limit
    token_seconds: float = 0.025  # on average
    burst_seconds: float = 1  # by which tokens may run ahead of that average
    memory_bytes: int = 512 << 20
    answer_bytes: int = 8 << 20  # more, for each answer that is under way


class Compile(msgspec.Struct, tag=True):
    """Is the first message to a worker, which replies with the Mask for an answer's first token."""

    grammar: str
    limits: Limits


class Advance(msgspec.Struct, tag=True):
    """Adds a token to an answer. An unknown `answer_id` starts a new answer.

    The worker replies with Accepted at once, and then with the Mask for the next token. A Refusal
    in place of either is the last reply.
    """

    answer_id: int
    token: int
    finished_ids: list[int]  # of answers to forget


class Accepted(msgspec.Struct, tag=True):
    """Says that a token fits the grammar, and whether it completes the answer."""

    is_stopped: bool


class Mask(msgspec.Struct, tag=True):
    """Says which tokens may come next."""

    bits: bytes
    seconds: float  # that it took


class Refusal(msgspec.Struct, tag=True):
    """Says why a grammar is invalid, or why an answer cannot go on."""

    reason: str


class Tokenize(msgspec.Struct, tag=True):
    """Asks the parent, which has the tokenizer, for the list of a text's token ids."""

    text: str


def send(connection: Connection, message: object) -> None:
    """Write a message as MessagePack."""
    connection.send_bytes(msgspec.msgpack.encode(message))


def receive(connection: Connection, message_type: Any) -> Any:
    """Wait for a message of this type. Raises EOFError or OSError if the other end is gone."""
    return _decoder_for(message_type).decode(connection.recv_bytes())


class _RemoteTokenizer:
    """Is the tokenizer that llguidance calls. The last of `tokens` is the end of text."""

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens = tokens
        self.eos_token_id = len(tokens) - 1
        self.bos_token_id = None
        self.connection: Connection | None = None  # set in each worker

    def __call__(self, text: bytes) -> list[int]:
        if not self.connection:
            return []  # llguidance is only checking that bytes are accepted
        send(self.connection, Tokenize(text.decode()[:MAX_FORCED_LENGTH]))
        tokens: list[int] = receive(self.connection, list[int])
        return tokens


def run_fork_server() -> None:
    """Read a vocabulary from stdin, and then fork a worker for each socket that arrives there.

    It replies with each worker's process id. When stdin closes, it kills its process group.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to every process
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that workers need no reaping
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends a worker that is out of time
    parent = Connection(0)
    with suppress(EOFError, OSError):
        tokenizer = _RemoteTokenizer(receive(parent, list[bytes]))
        ll_tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(tokenizer))
        gc.freeze()  # or each worker's collector would copy the pages that they share
        while True:
            with Connection(recv_handle(parent)) as connection:
                try:
                    pid = os.fork()
                except OSError as error:
                    send(parent, Refusal(str(error)))
                    continue
                if not pid:
                    try:
                        tokenizer.connection = connection
                        _run_worker(connection, ll_tokenizer)
                    finally:
                        os._exit(0)
            send(parent, pid)
    os.killpg(os.getpid(), signal.SIGKILL)


def _run_worker(connection: Connection, ll_tokenizer: llguidance.LLTokenizer) -> None:
    """Make a new worker safe to crash, and serve its grammar on a thread with a large stack."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):  # the parent reports a crash, to the request that caused it
        os.dup2(null, fd)
    _set_limit(resource.RLIMIT_CORE, 0)
    with suppress(OSError):  # if the machine runs out of memory, Linux ends a worker first
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=_serve_grammar, args=(connection, ll_tokenizer))
    thread.start()
    thread.join()


def _serve_grammar(connection: Connection, ll_tokenizer: llguidance.LLTokenizer) -> None:
    """Compile a grammar, and then follow its answers until the connection closes."""
    request: Compile = receive(connection, Compile)
    limits = request.limits
    start = _limit_work(limits.compile_seconds, limits.memory_bytes)
    try:
        initial = _compile(request.grammar, ll_tokenizer)
    except ValueError as error:
        send(connection, Refusal(_cause(str(error))))
        return
    send(connection, _next_mask(initial, start))

    matchers: dict[int, llguidance.LLMatcher] = {}
    seconds_left = limits.burst_seconds
    while True:
        step: Advance = receive(connection, Advance)
        for id in step.finished_ids:
            matchers.pop(id, None)
        seconds_left = min(max(seconds_left, 0) + limits.token_seconds, limits.burst_seconds)
        start = _limit_work(seconds_left, limits.memory_bytes + len(matchers) * limits.answer_bytes)
        if step.answer_id not in matchers:
            matchers[step.answer_id] = initial.deep_copy()
        matcher = matchers[step.answer_id]
        matcher.consume_token(step.token)
        if not matcher.is_error():
            send(connection, Accepted(matcher.is_stopped()))
        send(connection, _next_mask(matcher, start))
        seconds_left -= time.thread_time() - start
        if seconds_left < 0:  # the timer is too coarse to catch many small overruns
            return


def _compile(grammar: str, ll_tokenizer: llguidance.LLTokenizer) -> llguidance.LLMatcher:
    """Return a grammar's matcher, which may hold an error, or raise ValueError."""
    limits = llguidance.LLParserLimits(
        max_items_in_row=MAX_ITEMS_IN_ROW, step_max_items=MAX_ITEMS_IN_STEP, verbose_errors=False
    )
    try:
        grammar = to_llguidance(grammar)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    matcher = llguidance.LLMatcher(ll_tokenizer, grammar, log_level=0, limits=limits)
    for warning in matcher.get_grammar_warnings():  # each names something that is not enforced
        if not warning.startswith("oneOf"):  # which is documented to be read as anyOf
            raise ValueError(warning)
    return matcher


def _next_mask(matcher: llguidance.LLMatcher, start: float) -> Mask | Refusal:
    """Return a matcher's mask, or its error. A failed matcher would just allow the end of text."""
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        return Refusal(_cause(matcher.get_error()))
    return Mask(bits, time.thread_time() - start)


def _cause(error: str) -> str:
    """Return one line that says what is wrong, out of an error of llguidance's."""
    if regex_error := re.search(r"regex parse error:\n.*?^error: ([^\n]*)", error, re.M | re.S):
        return f"a regex is invalid: {regex_error[1]}"
    line = error.partition("\n")[0]
    if len(line) > MAX_ERROR_LENGTH:  # it quotes the grammar, and then gives the cause
        line = f"{line[: MAX_ERROR_LENGTH // 2]}...{line[-MAX_ERROR_LENGTH // 2 :]}"
    return next((plain for clue, plain in PLAIN_CAUSES.items() if clue in line), line)


def _limit_work(seconds: float, num_bytes: int) -> float:
    """Make this process die if it uses more time from now on, or more memory. Return the time."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    _set_limit(resource.RLIMIT_DATA, STACK_BYTES + num_bytes)
    return time.thread_time()


def _set_limit(kind: int, value: int) -> None:
    """Set a soft resource limit, unless the hard one is lower or the system refuses."""
    with suppress(ValueError, OSError):
        resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))
