"""Tests that tokens and logprobs are the same under any load, bit for bit."""

from dataclasses import replace
from functools import partial

import pytest
from helpers import GRANITE, PASSAGE, SMOLLM
from tiny_models import save_tiny

from treadle import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=20, logprobs=3, ignore_eos=True)
PARAMS = [
    GREEDY,
    replace(GREEDY, temperature=0.9, seed=1, top_k=40, top_p=0.9, repetition_penalty=1.2),
    replace(
        GREEDY, temperature=1.1, seed=2, top_p=0.95, frequency_penalty=0.5, n=2, prompt_logprobs=1
    ),
]
# The first two share more than a span of attention.
LENGTHS = [270, 275, 9]
INT8 = {"quantization": "int8", "kv_cache_dtype": "int8"}
INT4 = {"quantization": "int4"}
CASES = [
    *(
        (family, format)
        for family in ("mistral", "granitemoe", "ernie4_5_moe")
        for format in ({}, INT8, INT4)
    ),
    ("deepseek_v3", {}),
    ("deepseek_v3", {"quantization": "int8"}),
    ("deepseek_v2", INT4),
    ("qwen2_moe", INT4),
    ("qwen3_moe", {"quantization": "int16"}),
    (SMOLLM, {}),
    (SMOLLM, INT8),
    (SMOLLM, INT4),
    pytest.param((GRANITE, {}), marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", params=CASES, ids=str)
def case(request, tmp_path_factory):
    """Return a model's loader, three prompts, and each one's answer alone on a cold engine."""
    model, format = request.param
    if "/" not in model:
        model = save_tiny(tmp_path_factory.mktemp(model), model, sliding_window=100)
    load = partial(LLM, model, **format)
    llm = load(enable_prefix_caching=False, threads=2)
    tokens = llm._frontend.text_prompt(PASSAGE * 4).tokens
    prompts = [tokens[:length] for length in LENGTHS]
    alone = [answers(llm.generate(*pair))[0] for pair in zip(prompts, PARAMS, strict=True)]
    return load, prompts, alone


def answers(outputs):
    return [(output.outputs, output.prompt_logprobs) for output in outputs]


def test_among_16_others_and_then_with_a_warm_cache(case):
    load, prompts, alone = case
    llm = load()
    others = [prompts[0][i : i + 3 + i] for i in range(1, 17)]
    noise = [SamplingParams(max_tokens=3 + i) for i in range(16)]
    crowded = llm.generate(others[:8] + prompts + others[8:], noise[:8] + PARAMS + noise[8:])
    assert answers(crowded[8:11]) == alone
    warm = llm.generate(prompts, PARAMS)
    assert [output.num_cached_tokens for output in warm] == [256, 272, 0]
    assert answers(warm) == alone


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 7},
        {"max_num_batched_tokens": 100, "block_size": 48, "threads": 3},
        {"threads": 1},
        {"threads": 64},
    ],
    ids=str,
)
def test_with_any_chunk_size_and_thread_count(case, options):
    load, prompts, alone = case
    assert answers(load(**options).generate(prompts, PARAMS)) == alone


@pytest.mark.parametrize(("caching", "blocks"), [(True, 21), (False, 37)])
def test_across_a_preemption(case, caching, blocks):
    load, prompts, alone = case
    llm = load(num_gpu_blocks_override=blocks, enable_prefix_caching=caching)
    assert answers(llm.generate(prompts, PARAMS)) == alone
    stats = llm._engine.stats()
    assert stats.num_preemptions > 0
    assert stats.num_free_blocks == blocks
