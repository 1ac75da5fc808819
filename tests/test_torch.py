"""The PyTorch backend on PyTorch's CPU device, against transformers and the CPU kernels."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from helpers import PADDED, PASSAGE, SMOLLM, TORCH, run
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import logprob_gaps
from safetensors.torch import load_file, save_file
from serving import serve
from test_families import CASES, LARGE_FAMILIES, TOKENS
from test_sampling import by_sorting, rows_of_logits
from tiny_models import save_tiny

from treadle import LLM, LoadError, SamplingParams, StructuredOutputsParams
from treadle.backends.base import Batch, BatchLimits, Chunk
from treadle.backends.torch import buckets
from treadle.backends.torch.devices.cpu import Cpu
from treadle.backends.torch.passes import Layout
from treadle.backends.torch.sampling import weigh
from treadle.engine.options import EngineOptions
from treadle.selftest.checks import run_checks

FAMILIES = CASES | LARGE_FAMILIES


@pytest.mark.parametrize(("model_type", "settings"), FAMILIES.values(), ids=FAMILIES)
def test_every_family_matches_transformers(tmp_path, nan_padding, model_type, settings):
    folder = save_tiny(tmp_path, model_type, **copy.deepcopy(settings))
    llm = LLM(folder, **PADDED, max_num_batched_tokens=200)
    # Three decode together, and then read their own answers as prompts.
    params = SamplingParams(max_tokens=4, logprobs=0, ignore_eos=True, seed=0)
    for output in llm.generate([TOKENS[:290], TOKENS[9:137], TOKENS[:2]], params):
        [answer] = output.outputs
        whole = output.prompt_token_ids + answer.token_ids
        [again] = llm.generate(whole, SamplingParams(max_tokens=0, prompt_logprobs=0))
        read = [
            own[token].logprob
            for own, token in zip(again.prompt_logprobs[-4:], whole[-4:], strict=True)
        ]
        assert answer.cumulative_logprob == pytest.approx(sum(read), abs=1e-3)
    assert logprob_gaps(llm, folder, TOKENS).mean < 0.0002


def test_a_real_checkpoint():
    llm = LLM(SMOLLM, **TORCH)
    [output] = llm.generate(PASSAGE, SamplingParams(temperature=0, max_tokens=5))
    assert (
        logprob_gaps(llm, SMOLLM, output.prompt_token_ids + output.outputs[0].token_ids).mean
        < 0.0002
    )


def mixed_traffic(llm):
    """Shared prefixes, every kind of sampling, and more than the cache holds."""
    base = SamplingParams(max_tokens=12, seed=1, logprobs=2, ignore_eos=True)
    kinds = [
        replace(base, temperature=0),
        replace(base, top_k=5, n=2, max_tokens=20),
        replace(base, top_p=0.8, prompt_logprobs=1),
        replace(base, top_k=100, min_p=0.1, repetition_penalty=1.5, frequency_penalty=1),
        replace(base, logit_bias={7: 4}, max_tokens=3),
        replace(base, structured_outputs=StructuredOutputsParams(regex="[a-f]{9}")),
    ]
    prompts = [
        TOKENS[:170],
        TOKENS[:200],
        TOKENS[5:50],
        TOKENS[:130] + [1] * 60,
        TOKENS[:1],
        TOKENS[3:130],
    ]
    outputs = llm.generate(prompts, kinds) + llm.generate(prompts[1], base)
    return [own.token_ids for output in outputs for own in output.outputs]


@pytest.mark.parametrize("options", [TORCH, PADDED], ids=["eager", "padded"])
@pytest.mark.parametrize("block_size", [16, 48])
def test_mixed_traffic_gets_the_cpu_kernels_answers(tiny, monkeypatch, options, block_size):
    monkeypatch.setattr(buckets, "PAIRS", 64 * 256)  # so that steps take several passes
    monkeypatch.setattr(buckets, "DECODE_CONTEXT", 512)
    small = {"block_size": block_size, "num_gpu_blocks_override": 26 * 16 // block_size}
    llm = LLM(tiny, **options | small)
    assert mixed_traffic(llm) == mixed_traffic(LLM(tiny))
    assert llm._engine.stats().num_preemptions


def test_a_request_that_overflows_spoils_no_other(tiny):
    llm, params = LLM(tiny, **PADDED), SamplingParams(temperature=0, ignore_eos=True)
    [alone] = llm.generate([1, 2, 3], params)
    weights, model = llm._engine.runner.backend._weights, llm._engine.runner._model
    weights.matrices[model.embedding].values[0, 300] = math.nan
    assert llm.generate([[300] * 5, [1, 2, 3]], params)[1].outputs == alone.outputs


@settings(max_examples=150)
@given(
    logits=rows_of_logits(),
    temperature=st.sampled_from([0.5, 1, 2]),
    top_k=st.one_of(st.just(0), st.integers(1, 64), st.integers(1, 60_000)),
    top_p=st.one_of(st.just(1.0), st.floats(0, 1), st.floats(0.8, 0.999)),
    min_p=st.sampled_from([0, 0, 0.05, 1]),
    spare=st.sampled_from([0, 9]),
)
def test_the_kept_set_is_that_of_a_sort(logits, temperature, top_k, top_p, min_p, spare):
    top_k *= top_k < len(logits)
    most = min((top_k or len(logits)) + spare, len(logits))
    own = torch.tensor([temperature, top_k, top_p, min_p], dtype=torch.float32).view(4, 1, 1)
    kept = weigh(Cpu(), torch.from_numpy(logits)[None], *own, most)[0].numpy() > 0
    slack = 1e-6 if top_p < 1 else 0  # as for the CPU kernels: there, rounding decides
    fewest, most = (
        by_sorting(logits, temperature, top_k, top_p + shift, min_p) > 0
        for shift in (-slack, slack)
    )
    assert (fewest <= kept).all()
    assert (kept <= most).all()


@settings(max_examples=150)
@given(st.data())
def test_every_pass_is_in_a_bucket_and_every_token_in_one_pass(data):
    tokens, requests, length = (
        data.draw(st.sampled_from(own))
        for own in ([1, 20, 500, 3000], [1, 3, 128], [9, 900, 70_000])
    )
    shapes = buckets.Buckets(BatchLimits(tokens, requests, length, 1), padded=True)
    block_size, chunks, left = data.draw(st.sampled_from([16, 48, 256])), [], tokens
    wanted = data.draw(st.integers(1, requests))
    while left and len(chunks) < wanted:
        size = data.draw(st.just(1) | st.integers(1, min(left, length)))
        start = data.draw(st.integers(0, length - size))
        shared = data.draw(st.integers(0, start // block_size))
        own = range(
            10**4 * (len(chunks) + 1) + shared,
            10**4 * (len(chunks) + 1) - (-(start + size) // block_size),
        )
        chunks.append(Chunk(start, size, [*range(shared), *own]))
        left -= size
    count = tokens - left
    batch, seen = Batch(list(range(1, count + 1)), [0] * count, chunks, []), []
    for laid in Layout(shapes, block_size, -1).passes(batch):
        shape = laid.rows.shape[1], laid.pages.shape[1] * buckets.PAGE // buckets.SPAN
        assert shape in shapes.shapes(decoding=not len(laid.sees))
        seen += laid.rows[0][laid.rows[2] >= 0].tolist()
    assert sorted(seen) == batch.tokens


def test_the_server_reports_padding_and_late_compilations(tiny):
    with serve(tiny, **PADDED) as server:
        server.complete([1] * 20, max_tokens=3, extra_body={"ignore_eos": True})
        metrics = server.metrics()
    assert (metrics["treadle:rows_total"], metrics["treadle:padding_rows_total"]) == (34, 12)
    assert metrics["treadle:compilations_after_warmup_total"] == 4  # two passes, head and draw


def test_the_selftest_passes():
    result = run("selftest", "--device", "cpu", "--graph-mode", "padded", "--dtype", "float32")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "All 39 checks passed" in result.stdout


def test_the_selftest_finds_a_faulty_device(monkeypatch):
    monkeypatch.setattr(Cpu, "float_product", lambda self, left, right: 0.9 * (left @ right))
    monkeypatch.setattr(Cpu, "top_k_top_p", lambda *_: 1 / 0)
    options = EngineOptions(**TORCH)
    verdicts = [
        own
        for name in ("attention, window", "llama", "sample")
        for own in run_checks(options, name)
    ]
    assert [own.passed for own in verdicts] == [False] * 3
    assert "ZeroDivisionError" in verdicts[-1].failure


def test_large_keys_keep_their_precision_in_decoding():
    """Qwen2's biases give queries and keys a few large channels."""
    keys = torch.tensor([[[260, 1], [260, 2]]], dtype=torch.float16)
    assert Cpu().float_product(keys[:, :1], keys.mT).tolist() == [[[67601, 67602]]]


def test_an_overflow_of_float16_is_reported(tiny_copy, caplog):
    tensors = load_file(path := tiny_copy / "model.safetensors")
    save_file({k: v * 1000 if "mlp" in k else v for k, v in tensors.items()}, path)
    LLM(tiny_copy, **TORCH | {"dtype": "float16"}).generate("Hi")
    assert caplog.text.count("Try a wider --dtype") == 1


def test_a_failed_compilation_is_one_message(tiny, monkeypatch):
    monkeypatch.setattr(Cpu, "compiler", staticmethod(lambda graph, inputs: 1 / 0))
    with pytest.raises(LoadError, match=r"division by zero\. Try --enforce-eager"):
        LLM(tiny, **TORCH, graph_mode="compile")
