"""Bounds the output of one request, which is a product of several of its fields."""

from collections.abc import Sequence
from dataclasses import replace

from treadle.errors import RequestError
from treadle.text.choice import Choice

MAX_OUTPUT_TOKENS = 1 << 24  # in all of a request's choices
MAX_OUTPUT_LOGPROBS = 1 << 22  # each takes about 100 bytes here, and up to 100 in the response


def count_prompt_logprobs(choices: Sequence[Choice]) -> int:
    """Return how many logprobs of prompts a response holds, if each choice repeats its prompt's."""
    num_top = choices[0].params.prompt_logprobs
    num_tokens = sum(len(choice.request.prompt) for choice in choices)
    return 0 if num_top is None else num_tokens * (num_top + 1)


def limit_output(choices: Sequence[Choice]) -> None:
    """Raise RequestError if one request's choices ask for too much output.

    If the request sets no `max_tokens`, its answers end at the limit instead.
    """
    params = choices[0].params
    limit = f"A response may hold at most {MAX_OUTPUT_LOGPROBS:,} logprobs"
    num_left = MAX_OUTPUT_LOGPROBS - count_prompt_logprobs(choices)
    per_step = 0 if params.logprobs is None else len(choices) * (params.logprobs + 1)
    if num_left < per_step * max(params.min_tokens, 1):
        problem = f"{limit}: n, times the tokens, times one more than logprobs."
        raise RequestError(f"{problem} Lower one of them.", "logprobs")
    max_tokens = MAX_OUTPUT_TOKENS // len(choices)
    if per_step and num_left // per_step < max_tokens:
        max_tokens = num_left // per_step
    else:
        limit = f"A response may hold at most {MAX_OUTPUT_TOKENS:,} tokens"
    for choice in choices:
        if choice.request.max_tokens <= max_tokens:
            continue
        if params.max_tokens is not None or params.min_tokens > max_tokens:
            name = "min_tokens" if params.max_tokens is None else "max_tokens"
            raise RequestError(f"{limit}, so here {name} can be at most {max_tokens}.", name)
        choice.request = replace(choice.request, max_tokens=max_tokens)
