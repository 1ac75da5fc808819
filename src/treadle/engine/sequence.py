"""A request's state inside the engine."""

import hashlib
import math
import struct
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Draw, Score
from treadle.engine.messages import FinishReason, Guide, Output, Prefix, Request
from treadle.errors import RequestError

MIN_TEMPERATURE = 1e-5  # below this, sampling is greedy


class Sequence:
    """Only `blocks` and `num_computed` describe the KV cache. The rest survives a preemption."""

    def __init__(self, request: Request, pulled: Prefix | None = None) -> None:
        self.request = request
        self.tokens = [*request.prompt, *request.resumed]
        self.pulled = pulled  # until it has been written to the cache
        self.blocks: list[int] = []
        self.num_computed = 0
        self.num_cached_tokens: int | None = None  # found in the prefix cache at first admission
        self.block_keys: list[bytes] = []
        self.prompt_scores: list[Score] = []
        self.started = 0.0
        self.finish_reason: FinishReason | None = None
        self._error: RequestError | None = None
        self._guide: Guide | None = None
        self._counts = Counter(request.resumed)  # of generated tokens
        self._seen = set(self.tokens) if request.params.repetition_penalty != 1 else set()

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def num_left(self) -> int:
        return self.request.max_tokens - self.num_generated

    @property
    def is_streaming(self) -> bool:
        return self.num_computed + 1 == len(self.tokens) > len(self.request.prompt)

    @property
    def first_logits_position(self) -> int:
        """The first token whose logits are still needed. The prefix cache cannot skip past it."""
        if self.request.params.prompt_logprobs is None or self.num_generated:
            return len(self.tokens) - 1
        return len(self.prompt_scores)

    def next_draw(self) -> Draw:
        draw = self.draw()
        draw.allowed = self._allowed(self.num_generated < self.request.params.min_tokens)
        return draw

    def draw(self, ahead: int = 0) -> Draw:
        """Without the grammar. Further ahead, only the random number is what it will be."""
        request, params = self.request, self.request.params
        bias = dict(params.logit_bias or {})
        if params.presence_penalty or params.frequency_penalty:
            for token, count in self._counts.items():
                penalty = params.presence_penalty + params.frequency_penalty * count
                bias[token] = bias.get(token, 0) - penalty
        if self.num_generated < params.min_tokens:
            bias |= dict.fromkeys(request.stop_ids, -math.inf)
        if params.temperature < MIN_TEMPERATURE:
            return Draw(params.repetition_penalty, self._seen, bias, temperature=0)
        return Draw(
            params.repetition_penalty,
            self._seen,
            bias,
            None,
            min(params.temperature, 1 / MIN_TEMPERATURE),
            max(params.top_k, 0),
            params.top_p,
            params.min_p,
            _uniform(request.seed, request.choice, len(self.tokens) + ahead),
        )

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self._counts[token] += 1
        if self._seen:
            self._seen.add(token)
        try:
            if token in self.request.stop_ids or (self._guide and self._guide.advance(token)):
                self.finish_reason = "stop"
            elif self.num_left <= 0:
                self.finish_reason = "length"
        except RequestError as error:
            self.finish_reason, self._error = "stop", error

    def output(self, tokens: list[int], scores: list[Score]) -> Output:
        """For a step that has reached the end of the known tokens, and appended these."""
        prompt_scores, self.prompt_scores = self.prompt_scores, []
        return Output(
            self.request.id,
            tokens[:-1] if self._error else tokens,
            scores,
            prompt_scores,
            self.num_cached_tokens or 0,
            self.finish_reason if tokens else "length",
            self._error,
            self.started,
        )

    def _allowed(self, early: bool) -> NDArray[np.bool_] | None:
        if not self.request.guide:
            return None
        if not self._guide:
            self._guide = self.request.guide.copy()
            for token in self.request.resumed:
                self._guide.advance(token)
        allowed, may_end = self._guide.allowed()
        if may_end and not (early and allowed.any()):
            allowed[[id for id in self.request.stop_ids if id < len(allowed)]] = True
        return allowed


def _uniform(seed: int, choice: int, position: int) -> float:
    """A random number that depends on nothing else, so neither does a seeded answer."""
    digest = hashlib.blake2b(struct.pack("<3q", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53
