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
        self._guide: Guide | None = None
        self._counts = Counter(request.resumed)  # of generated tokens
        self._seen = set(self.tokens) if request.params.repetition_penalty != 1 else set()

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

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
        request, params = self.request, self.request.params
        bias = dict(params.logit_bias or {})
        if params.presence_penalty or params.frequency_penalty:
            for token, count in self._counts.items():
                penalty = params.presence_penalty + params.frequency_penalty * count
                bias[token] = bias.get(token, 0) - penalty
        early = self.num_generated < params.min_tokens
        if early:
            bias |= dict.fromkeys(request.stop_ids, -math.inf)
        allowed = self._allowed(early)
        if params.temperature < MIN_TEMPERATURE:
            return Draw(params.repetition_penalty, self._seen, bias, allowed, temperature=0)
        return Draw(
            params.repetition_penalty,
            self._seen,
            bias,
            allowed,
            min(params.temperature, 1 / MIN_TEMPERATURE),
            max(params.top_k, 0),
            params.top_p,
            params.min_p,
            _uniform(request.seed, request.choice, len(self.tokens)),
        )

    def extend(self, tokens: list[int], scores: list[Score]) -> Output:
        """Takes what a step produced once it had reached the end of the known tokens."""
        self.tokens += tokens
        self._counts.update(tokens)
        if self._seen:
            self._seen.update(tokens)
        reason: FinishReason | None = None
        if tokens and tokens[-1] in self.request.stop_ids:
            reason = "stop"
        elif self._guide:
            try:
                reason = "stop" if any(map(self._guide.advance, tokens)) else None
            except RequestError as error:
                return Output(self.request.id, finish_reason="stop", error=error)
        if not reason and self.num_generated >= self.request.max_tokens:
            reason = "length"
        prompt_scores, self.prompt_scores = self.prompt_scores, []
        cached = self.num_cached_tokens or 0
        return Output(
            self.request.id, tokens, scores, prompt_scores, cached, reason, started=self.started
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
