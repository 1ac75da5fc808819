"""Compares Treadle's logprobs with those of transformers in float32."""

from typing import NamedTuple

import numpy as np
import torch
import transformers

from treadle import SamplingParams


class LogprobGaps(NamedTuple):
    """Holds absolute differences between Treadle's logprobs and those of transformers."""

    text_mean: float  # over the text's own tokens
    mean: float  # over those and each position's five likeliest tokens
    max: float  # over the same
    # The most by which transformers prefers another token to Treadle's greedy one. It is 0 if the
    # two agree at every position.
    greedy_margin: float


def logprob_gaps(llm, model, tokens, auto_model=transformers.AutoModelForCausalLM):
    """Score the tokens with `llm` and with transformers' own copy of `model`, and compare."""
    [output] = llm.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=5))
    reference = auto_model.from_pretrained(
        model, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        expected = reference(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1).numpy()
    text_gaps, gaps, margins = [], [], []
    for row, actual, next_token in zip(
        expected, output.prompt_logprobs[1:], tokens[1:], strict=True
    ):
        by_token = {token: abs(entry.logprob - row[token]) for token, entry in actual.items()}
        text_gaps.append(by_token[next_token])
        gaps += by_token.values()
        margins.append(row.max() - row[max(actual, key=lambda token: actual[token].logprob)])
    return LogprobGaps(
        *map(float, (np.mean(text_gaps), np.mean(gaps), np.max(gaps), np.max(margins)))
    )
