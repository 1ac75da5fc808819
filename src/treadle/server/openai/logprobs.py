"""Writes logprobs as OpenAI's APIs do."""

import math
from collections.abc import Callable, Iterable

from msgspec import Raw

from treadle.server.responses import Json, pre_encode
from treadle.text.choice import Token
from treadle.text.tokenizer import Tokenizer

MIN_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


def to_json_logprob(logprob: float) -> float:
    """Return the logprob if it is finite, or else MIN_LOGPROB, which JSON can hold."""
    return logprob if math.isfinite(logprob) else MIN_LOGPROB


def encode_logprobs(
    tokens: Iterable[Token], tokenizer: Tokenizer, token_name: Callable[[int], str]
) -> list[Raw]:
    """Return the text, logprob, bytes and likeliest alternatives of each visible token."""

    def describe(token: int, logprob: float) -> Json:
        return {
            "token": token_name(token),
            "logprob": to_json_logprob(logprob),
            "bytes": list(tokenizer.token_bytes(token)),
        }

    entries = []
    for token in tokens:
        if token.logprobs and token.visible:
            entry = describe(token.id, token.logprobs.logprob)
            entry["top_logprobs"] = [describe(*pair) for pair in token.logprobs.top_logprobs]
            entries.append(pre_encode(entry))
    return entries
