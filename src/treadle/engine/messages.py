"""The plain records that pass between an engine and its callers."""

from dataclasses import dataclass, field
from typing import Literal

from treadle.backends.base import Score
from treadle.engine.images import Image
from treadle.engine.sampling import SamplingParams

FinishReason = Literal["stop", "length"]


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


@dataclass(slots=True)
class Output:
    """What one step produced for one request."""

    request_id: int
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)  # of `tokens`, if asked for
    prompt_scores: list[Score] = field(default_factory=list)  # from the second token on; sent once
    num_cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: str | None = None


@dataclass(frozen=True)
class Stats:
    num_running: int
    num_waiting: int
    num_free_blocks: int  # those that only the prefix cache holds count as free
    num_blocks: int
    num_preemptions: int
    num_computed_tokens: int
