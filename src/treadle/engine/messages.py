"""The plain records that pass between an engine and its callers."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Score
from treadle.engine.images import Image
from treadle.engine.sampling import SamplingParams
from treadle.errors import TreadleError

FinishReason = Literal["stop", "length"]


class Guide(Protocol):
    """Holds an answer to a grammar."""

    def copy(self) -> "Guide": ...

    def allowed(self) -> tuple[NDArray[np.bool_], bool]:
        """Which tokens may come next, and whether the answer may end instead."""

    def advance(self, token: int) -> bool:
        """Returns whether the answer is complete. Raises RequestError if it cannot go on."""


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


@dataclass(frozen=True)
class Stats:
    num_running: int
    num_waiting: int
    num_free_blocks: int  # those that only the prefix cache holds count as free
    num_blocks: int
    num_preemptions: int
    num_computed_tokens: int
    device_counts: dict[str, int]  # of padding and compilations
