"""The plain records that pass between an engine and its callers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Blocks, Score
from treadle.engine.block_pool import block_key, root_key
from treadle.engine.images import Image
from treadle.engine.sampling import SamplingParams
from treadle.errors import TreadleError

FinishReason = Literal["stop", "length"]


class Guide(Protocol):
    """Holds an answer to a grammar."""

    grammar: str
    is_json: bool

    def copy(self) -> "Guide": ...

    def allowed(self) -> tuple[NDArray[np.bool_], bool]:
        """Which tokens may come next, and whether the answer may end instead."""

    def advance(self, token: int) -> bool:
        """Returns whether the answer is complete. Raises RequestError if it cannot go on."""


class Ticket(NamedTuple):
    """Where another instance holds a prompt's KV blocks."""

    host: str
    port: int
    secret: str
    num_blocks: int = 0


@dataclass(frozen=True)
class Request:
    """One choice of one prompt, already checked against the model's limits."""

    id: int
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    stop_ids: frozenset[int] = frozenset()
    seed: int = 0
    choice: int = 0  # which of the n; each has its own random numbers
    cache_salt: str = ""
    images: tuple[Image, ...] = ()
    guide: Guide | None = None  # at its start, and shared: a sequence advances a copy
    resumed: tuple[int, ...] = ()  # generated already, by an engine that is gone
    hands_over: bool = False  # its prompt's blocks are for another instance
    copies_from: int | None = None  # its first output carries the prompt's blocks from this one on
    ticket: Ticket | None = None  # for blocks that need not be computed here

    def num_portable_blocks(self, block_size: int) -> int:
        """The last token is computed wherever its logits are needed."""
        return (len(self.prompt) - 1) // block_size

    def digest(self) -> bytes:
        """Of all that the prompt's blocks depend on."""
        images = b"".join(image.digest for image in self.images)
        return block_key(root_key(self.cache_salt), self.prompt, images)


class Prefix(NamedTuple):
    """A run of a prompt's KV blocks, outside any cache."""

    first: int
    contents: Blocks


@dataclass(slots=True)
class Output:
    """What one step produced for one request."""

    request_id: int
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)  # of `tokens`, if asked for
    prompt_scores: list[Score] = field(default_factory=list)  # from the second token on; sent once
    num_cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: TreadleError | None = None
    started: float = 0.0  # when the request was first scheduled, by time.monotonic
    prefix: Prefix | None = None
    ticket: Ticket | None = None  # once that has been put aside for another instance


@dataclass(frozen=True)
class Stats:
    num_running: int
    num_waiting: int
    num_free_blocks: int  # those that only the prefix cache holds count as free
    num_blocks: int
    num_preemptions: int
    num_computed_tokens: int
    counts: dict[str, int]  # of padding, compilations, hand-overs and restarts


class Add(NamedTuple):
    requests: list[Request]
    pulled: Prefix | None = None  # of the prompt that they share

    def by_prompt(self) -> list[list[Request]]:
        return [list(own) for _, own in groupby(self.requests, lambda request: id(request.prompt))]


class Abort(NamedTuple):
    request_ids: list[int]


Deliver = Callable[[list[Output]], object]


class Service(Protocol):
    """An engine, or several, behind messages. Any thread may call these, and none waits."""

    def start(self, deliver: Deliver) -> None:
        """`deliver` is called, on another thread, whenever there are outputs or new stats."""

    def send(self, message: Add | Abort) -> None: ...

    def stats(self) -> Stats: ...

    def fault(self, step_timeout: float) -> str:
        """Why requests cannot be served now, if they cannot."""

    def stop(self, seconds: float) -> None:
        """Waits this long for the last step."""
