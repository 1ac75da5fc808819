"""Turns a request's sampling settings into what the sampler needs for each of its tokens."""

import hashlib
import math
import struct
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import SamplingMetadata
from treadle.engine.messages import FinishReason, GrammarMatcher, Request

MIN_TEMPERATURE = 1e-5  # below this, sampling is greedy


class SamplingState:
    """Tracks what a request's next token depends on besides its logits: penalties and grammar.

    The runner advances it after each token that it samples, which with drafts is several times in
    a step. So each token is sampled exactly as it would be without drafts.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._num_generated = len(request.resumed_tokens)
        self._generated_counts = Counter(request.resumed_tokens)
        self._seen_tokens: set[int] = set()  # kept only for a repetition penalty
        if request.params.repetition_penalty != 1:
            self._seen_tokens.update(request.prompt, request.resumed_tokens)
        self._matcher: GrammarMatcher | None = None  # copied from the request at its first use

    def next_metadata(self) -> SamplingMetadata:
        """Return the settings for sampling the next token, with the grammar's mask."""
        metadata = self.unconstrained_metadata()
        metadata.allowed_mask = self._grammar_mask()
        return metadata

    def unconstrained_metadata(self, lookahead: int = 0) -> SamplingMetadata:
        """Return the settings for sampling a token, without the grammar's mask.

        The token comes `lookahead` positions after the next one. Its random number is exact, but
        the penalties are those of the next token.
        """
        request, params = self._request, self._request.params
        logit_bias = dict(params.logit_bias)
        if params.presence_penalty or params.frequency_penalty:
            for token, count in self._generated_counts.items():
                penalty = params.presence_penalty + params.frequency_penalty * count
                logit_bias[token] = logit_bias.get(token, 0) - penalty
        if self._num_generated < params.min_tokens:
            logit_bias |= dict.fromkeys(request.stop_ids, -math.inf)
        adjustments = params.repetition_penalty, self._seen_tokens, logit_bias
        if params.temperature < MIN_TEMPERATURE:
            return SamplingMetadata(*adjustments, temperature=0)
        position = len(request.prompt) + self._num_generated + lookahead
        return SamplingMetadata(
            *adjustments,
            temperature=min(params.temperature, 1 / MIN_TEMPERATURE),
            top_k=max(params.top_k, 0),
            top_p=params.top_p,
            min_p=params.min_p,
            uniform=_seeded_uniform(request.seed, request.choice_index, position),
        )

    def accept_token(self, token: int) -> FinishReason | None:
        """Advance past a sampled token, and return why it ends the answer, if it does.

        Raises RequestError if the grammar cannot go on.
        """
        self._num_generated += 1
        self._generated_counts[token] += 1
        if self._seen_tokens:
            self._seen_tokens.add(token)
        if token in self._request.stop_ids or (self._matcher and self._matcher.accept_token(token)):
            return "stop"
        return "length" if self._num_generated >= self._request.max_tokens else None

    def _grammar_mask(self) -> NDArray[np.bool_] | None:
        """Return which tokens the grammar allows next, or None if the request has no grammar."""
        request = self._request
        if not request.grammar_matcher:
            return None
        if not self._matcher:
            self._matcher = request.grammar_matcher.copy()
            for token in request.resumed_tokens:
                self._matcher.accept_token(token)
        mask, may_end = self._matcher.allowed_tokens()
        is_too_short = self._num_generated < request.params.min_tokens
        if may_end and not (is_too_short and mask.any()):
            mask[[token for token in request.stop_ids if token < len(mask)]] = True
        return mask


def _seeded_uniform(seed: int, choice_index: int, position: int) -> float:
    """Return a random number in [0, 1) that depends on these three arguments and nothing else."""
    key = struct.pack("<3q", seed, choice_index, position)
    return (int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little") >> 11) / 2**53
