"""Tests that models with windows or recurrent states reuse prompts, and answer the same anyway."""

import json
import logging
import re
from functools import partial
from pathlib import Path

import pytest
from helpers import PASSAGE, TORCH, always_draft, shared_file, wait_until
from serving import serve
from test_handover import (
    BODY,
    BOTH,
    DECODE,
    FALLBACKS,
    NUM_TRANSFERABLE_TOKENS,
    num_cached_tokens,
    run_prefill,
)
from test_invariance import PARAMS, answers
from test_prompt_cache import finish_saving_on_stop, serve_once  # noqa: F401 (a fixture)
from tiny_models import GEMMA4_E2B, GEMMA4_MOE, save_tiny

from treadle import LLM, LoadError, SamplingParams
from treadle.backends.cpu.backend import CpuBackend
from treadle.checkpoint.config import Config
from treadle.models import build_model

restart = partial(serve_once, num_gpu_blocks_override=64)
MODELS = {
    "qwen3.5": ("qwen3_5_moe_text", {}),
    "lfm2": ("lfm2", {}),
    "gemma 4": ("gemma4_text", GEMMA4_MOE | GEMMA4_E2B),
    "gpt-oss": ("gpt_oss", {}),
}
HYBRID_AND_WINDOWED = pytest.mark.parametrize("model", ["qwen3.5", "gemma 4"], indirect=True)
PROMPTS = [list((PASSAGE * 2).encode()[:length]) for length in (270, 275, 9)]
INT4 = {"quantization": "int4", "kv_cache_dtype": "int8"}
OWN_TEMPLATE = Path(__file__).parent / "data" / "templates" / "hermes_reasoning.jinja"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {
        name: save_tiny(
            tmp_path_factory.mktemp("model"),
            model_type,
            **settings | {"max_position_embeddings": 16_384},
        )
        for name, (model_type, settings) in MODELS.items()
    }


@pytest.fixture
def model(request, saved):
    return saved[request.param]


@pytest.fixture(
    scope="module",
    params=[*((name, {}) for name in MODELS), ("qwen3.5", INT4), ("gemma 4", INT4)],
    ids=str,
)
def case(request, saved):
    """Return a model's loader, and each prompt's answer alone on a cold engine."""
    name, format = request.param
    load = partial(LLM, saved[name], **format)
    llm = load(enable_prefix_caching=False, speculation=False, threads=2)
    return load, [answers(llm.generate(*pair))[0] for pair in zip(PROMPTS, PARAMS, strict=True)]


def test_in_a_crowd_and_then_from_the_cache(case):
    load, alone = case
    llm = load()
    others = [PROMPTS[0][i : i + 3 + 5 * i] for i in range(1, 17)]
    noise = [SamplingParams(max_tokens=3 + i) for i in range(16)]
    crowded = llm.generate(others[:8] + PROMPTS + others[8:], noise[:8] + PARAMS + noise[8:])
    assert answers(crowded[8:11]) == alone
    warm = llm.generate(PROMPTS, PARAMS)
    assert [output.num_cached_tokens for output in warm] == [256, 272, 0]
    assert answers(warm) == alone


@pytest.mark.parametrize(
    "options", [{"max_num_batched_tokens": 7}, {"block_size": 48, "threads": 64}], ids=str
)
def test_with_any_chunk_size_and_thread_count(case, options):
    load, alone = case
    assert answers(load(**options).generate(PROMPTS, PARAMS)) == alone


@pytest.mark.parametrize(("caching", "blocks"), [(True, 21), (False, 37)])
def test_across_a_preemption(case, caching, blocks):
    load, alone = case
    llm = load(num_gpu_blocks_override=blocks, enable_prefix_caching=caching)
    assert answers(llm.generate(PROMPTS, PARAMS)) == alone
    assert llm._engine.stats().num_preemptions > 0


def test_with_drafts_of_which_some_are_rejected(case):
    load, alone = case
    llm = load(speculative_model=str(load.args[0]))
    always_draft(llm._engine.speculator)
    assert answers(llm.generate(PROMPTS, PARAMS)) == alone
    counters = llm._engine.stats().counters
    assert counters["draft_tokens"] > counters["accepted_tokens"] > 20


@HYBRID_AND_WINDOWED
def test_pytorch_resumes_and_drafts_too(model):
    params = SamplingParams(
        temperature=0, max_tokens=40, logprobs=0, ignore_eos=True, frequency_penalty=0.3
    )
    expected = LLM(model, enable_prefix_caching=False, **TORCH).generate(PROMPTS, params)
    llm = LLM(model, speculative_model=str(model), **TORCH)
    always_draft(llm._engine.speculator)
    for num_cached in [0, 256, 0], [256, 272, 0]:
        outputs = llm.generate(PROMPTS, params)
        assert [output.num_cached_tokens for output in outputs] == num_cached
        for [actual], [wanted] in (
            (a.outputs, b.outputs) for a, b in zip(outputs, expected, strict=True)
        ):
            assert actual.token_ids == wanted.token_ids
            assert actual.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=0.005)
    counters = llm._engine.stats().counters
    assert counters["draft_tokens"] > counters["accepted_tokens"] > 20


@HYBRID_AND_WINDOWED
def test_after_a_restart_and_after_damage(model, tmp_path):
    expected, _ = restart(model, tmp_path)
    assert restart(model, tmp_path) == (expected, NUM_TRANSFERABLE_TOKENS)
    snapshot, *_, block = sorted(tmp_path.iterdir(), key=lambda path: -path.stat().st_size)
    for path in snapshot, block:
        good = path.read_bytes()
        path.write_bytes(good[:-1])
        assert restart(model, tmp_path) == (expected, 0)
        assert path.read_bytes() == good


@HYBRID_AND_WINDOWED
def test_a_system_prompt_survives_a_restart(model, tmp_path):
    def chat(question):
        messages = [
            {"role": "system", "content": PASSAGE},
            {"role": "user", "content": question * 40},
        ]
        return {"messages": messages, "max_tokens": 8, "seed": 1, "logprobs": True}

    restart(model, tmp_path / "warm", chat("a"))
    choices, num_cached = restart(model, tmp_path / "warm", chat("b"))
    assert num_cached >= len(PASSAGE)
    assert (choices, 0) == restart(model, tmp_path / "cold", chat("b"))


@HYBRID_AND_WINDOWED
@pytest.mark.parametrize(
    "options", [{}, TORCH, {"tensor_parallel_size": 2}], ids=["cpu", "torch", "ranks"]
)
def test_across_a_hand_over(model, options, tmp_path):
    body = {"messages": [{"role": "user", "content": PASSAGE}], "max_tokens": 20, "seed": 1}
    body |= {} if options is TORCH else {"n": 2, "logprobs": True}
    with (
        serve(model, kv_options=BOTH | {"prompt_cache_dir": str(tmp_path)}, **options) as first,
        serve(model, kv_options=DECODE, **options) as second,
    ):
        reply = second.post(**run_prefill(first, body))
        assert num_cached_tokens(reply) >= reply["usage"]["prompt_tokens"] - 16
        assert reply["choices"] == first.choices(**body)
        wait_until(lambda: first.is_idle() and second.is_idle())
        for server in first, second:
            snapshots = server.engine.scheduler.snapshots
            assert all(
                pool.num_free == pool.num_blocks for pool in (snapshots.windows, snapshots.states)
            )


def test_a_hand_over_between_different_numbers_of_ranks_is_computed_instead(saved):
    with (
        serve(saved["lfm2"], kv_options=BOTH, tensor_parallel_size=2) as first,
        serve(saved["lfm2"], kv_options=DECODE) as second,
    ):
        assert num_cached_tokens(second.post(**run_prefill(first, BODY))) == 0
        assert second.metrics()[FALLBACKS] == 1


def num_shared(first, second):
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b),
        min(len(first), len(second)),
    )


@pytest.mark.parametrize(
    ("model", "template"),
    [
        ("qwen3.5", None),
        ("gemma 4", None),
        ("qwen3.5", "Qwen3.5-4B"),
        ("gemma 4", "gemma-4-31B-it"),
        ("gpt-oss", "gpt-oss"),
    ],
    indirect=["model"],
)
def test_an_agent_computes_little_more_than_what_changed_at_each_turn(model, template):
    """Each user turn has two tool calls, whose reasoning the next user turn drops."""
    path = shared_file(f"data/templates/{template}.jinja") if template else OWN_TEMPLATE
    llm, params = (
        LLM(model, chat_template=str(path)),
        SamplingParams(max_tokens=30, ignore_eos=True),
    )
    function = {
        "name": "look",
        "description": "Looks.",
        "parameters": {"type": "object", "properties": {}},
    }
    tools = [{"type": "function", "function": function}]
    messages, earlier, wasted = [{"role": "system", "content": PASSAGE}], [], []
    for turn in range(10):
        messages.append({"role": "user", "content": f"Question {turn}. " * 7})
        for step in range(3):
            [output] = llm.chat(messages, params, tools=tools)
            tokens = output.prompt_token_ids
            num_unchanged = max((num_shared(tokens, other) for other in earlier), default=0)
            wasted.append(num_unchanged - output.num_cached_tokens)
            earlier.append(tokens)
            reply = {"role": "assistant", "content": "", "reasoning_content": f"Step {step}. " * 10}
            if step == 2:
                messages.append(reply | {"content": "That is all. " * 6})
                continue
            call = {
                "id": "call",
                "type": "function",
                "function": {"name": "look", "arguments": "{}"},
            }
            result = {"role": "tool", "tool_call_id": "call", "content": json.dumps([turn] * 20)}
            messages += [reply | {"tool_calls": [call]}, result]
    print(f"{template}: at most {max(wasted)} tokens")
    assert max(wasted) <= 64


@HYBRID_AND_WINDOWED
def test_sixteen_clients_read_their_system_prompt_once(model):
    system, params = {"role": "system", "content": PASSAGE * 3}, SamplingParams(max_tokens=2)
    chats = [[system, {"role": "user", "content": letter * 40}] for letter in "abcdefghijklmnop"]
    llm = LLM(model)
    together = llm.chat(chats, params)
    llm = LLM(model)
    in_turn = [llm.chat(chat, params)[0] for chat in chats]
    for outputs in together, in_turn:
        first, *others = sorted(output.num_cached_tokens for output in outputs)
        assert (first, min(others) > 3 * len(PASSAGE)) == (0, True)


def test_a_limit_that_truncates_nothing_keeps_a_chats_snapshots(saved):
    with serve(saved["lfm2"]) as server:
        for letter in "ab":
            messages = [
                {"role": "system", "content": PASSAGE},
                {"role": "user", "content": letter * 99},
            ]
            reply = server.post(messages=messages, max_tokens=1, truncate_prompt_tokens=5000)
    assert num_cached_tokens(reply) >= len(PASSAGE)


def test_gemma_4_takes_20_kib_of_cache_for_each_token():
    caches = build_model(Config.read(shared_file("data/configs/gemma-4-26B-A4B.json"))).caches
    kib = [CpuBackend().kv_bytes_per_token(shape) / 1024 for shape in (caches.full, caches.window)]
    assert kib == pytest.approx([20, 200], rel=0.005)


@HYBRID_AND_WINDOWED
def test_the_least_memory_runs_one_sequence_at_a_time(model, caplog):
    with pytest.raises(LoadError, match="--state-cache-memory-bytes must be at least") as error:
        LLM(model, state_cache_memory_bytes=1)
    least = int(re.search(r"[\d,]{3,}", str(error.value))[0].replace(",", ""))
    with caplog.at_level(logging.INFO):
        llm = LLM(model, state_cache_memory_bytes=least)
    assert "sequences that run at once: 1" in caplog.text
    assert answers(llm.generate(PROMPTS, PARAMS)) == answers(LLM(model).generate(PROMPTS, PARAMS))


def test_settings_that_cannot_apply_are_refused(tiny, saved):
    with pytest.raises(LoadError, match="--state-cache-memory-bytes is for models with"):
        LLM(tiny, state_cache_memory_bytes=2**20)
    with pytest.raises(LoadError, match="--state-cache-memory-bytes may be at most"):
        LLM(saved["lfm2"], state_cache_memory_bytes=2**50)
    with (
        pytest.raises(LoadError, match="--kv-role needs the prefix cache"),
        serve(saved["lfm2"], kv_options=BOTH, enable_prefix_caching=False),
    ):
        pass
