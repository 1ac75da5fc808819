"""Runs the families that have windows, states or other new layers from GGUF files."""

import json
from functools import cache

import gguf
import numpy as np
import pytest
import torch
from gguf_files import (
    MIXED_TYPES,
    convert_tensors,
    llama_cpp_source,
    random_blocks,
    run_converter,
    save_gguf,
    save_quantized_and_twin,
)
from helpers import edit_json, score
from safetensors.torch import load_file, save_file
from test_newer_families import CASES as CHECKPOINTS
from test_newer_families import PRECISE
from tiny_models import GEMMA4_MOE, SHAPES, TINY, TINY_TOKENS, save_tiny

from treadle import LLM, LoadError
from treadle.backends.weights import Matrix, Precision, Vector, read_floats, read_vector
from treadle.checkpoint.dummy import DummyTensors
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.options import EngineOptions
from treadle.layers.mtp import MTPLayer

GEMMA = {"vocab_size": TINY_TOKENS}  # the converter cuts the embedding down to the tokenizer
# The checkpoints to convert, each with changes to the settings that GGUF cannot record.
CASES = {
    "qwen3.5": {},
    "qwen3.5 moe": {},
    "qwen3-next": {"mlp_only_layers": []},
    "gemma 3": GEMMA | {"layer_types": None, "num_hidden_layers": 6, "query_pre_attn_scalar": 24},
    "gemma 4": GEMMA,
    "gemma 4 moe": GEMMA,
    "gemma 4 e2b": GEMMA | {"vocab_size_per_layer_input": TINY_TOKENS},
    "gpt-oss": {},
    "granite": {},
    "granite 4": {"mamba_expand": 16},
    "mixtral": {},
    "smollm3": {},
    "ministral 3": {},
    "phi-3": {},
    "phi-4": {},
    "glm-4.5": {},
    "glm-4.7-flash": {},
    "lfm2": {"conv_bias": False},
    "lfm2 moe": {"routed_scaling_factor": 1.0},
}
MTP_VECTORS = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
OPTIONS = EngineOptions()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Return a function that gives the folder of a case. A Qwen has an MTP layer."""

    @cache
    def save(case):
        model_type, settings = CHECKPOINTS[case]
        folder = save_tiny(tmp_path_factory.mktemp("model"), model_type, **settings | CASES[case])
        if model_type == "gemma4_unified_text":  # the converter knows only the multimodal class
            edit_json(
                folder / "config.json", architectures=["Gemma4UnifiedForConditionalGeneration"]
            )
        if model_type == "granitemoehybrid":  # as published, before transformers renames them
            edit_json(folder / "config.json", layer_types=["attention"] * 3)
        if case.startswith("qwen"):
            tensors = load_file(folder / "model.safetensors")
            tensors |= {
                "mtp.layers.0" + name.partition("layers." + layer)[2]: -tensor
                for name, tensor in tensors.items()
                for layer in ("0" if ".mlp." in name else "1")
                if f"layers.{layer}." in name
            }
            tensors |= {f"{name}.weight": torch.randn(84) for name in MTP_VECTORS}
            tensors["mtp.fc.weight"] = torch.randn(84, 168)
            tensors = {
                name.replace("language_model.", ""): tensor.bfloat16()
                for name, tensor in tensors.items()
            }
            save_file(tensors, folder / "model.safetensors")
        return folder

    return save


def assert_same_logprobs(path, folder):
    """Rounding differs a little, since a file has its settings and its decay rates in float32."""
    options = PRECISE | {"dtype": "float32", "speculation": False}
    np.testing.assert_allclose(score(path, **options), score(folder, **options), atol=0.002)


def mtp_values(model):
    """Return the values of all the weights of a model's MTP layer."""
    checkpoint = Checkpoint.read(str(model), OPTIONS)
    source = checkpoint.tensor_source(OPTIONS)
    values = []
    for weight in MTPLayer(checkpoint.model, checkpoint.model.mtp_spec).weights:
        if isinstance(weight, Vector):
            values.append(read_vector(source, weight))
        else:
            values += [read_floats(source, part).ravel() for part in weight.parts]
    return np.concatenate(values)


def assert_same_model(path, folder, case):
    assert_same_logprobs(path, folder)
    if case.startswith("qwen"):
        np.testing.assert_array_equal(mtp_values(path), mtp_values(folder))


@pytest.mark.parametrize("case", CASES)
def test_a_file_answers_as_its_checkpoint(checkpoint, tmp_path, case):
    assert_same_model(save_gguf(checkpoint(case), tmp_path / "a.gguf"), checkpoint(case), case)


FUSES_EXPERTS = ("qwen3.5 moe", "qwen3-next")  # the converter does not fuse the others' experts


@pytest.fixture(scope="module")
def converted(checkpoint):
    """Convert every case with llama.cpp's converter: as it is in f32, and fused in bf16."""
    llama_cpp_source()
    commands = []
    for case in CASES:
        folder = checkpoint(case)
        fusing = ["--fuse-qkv"] + ["--fuse-gate-up-exps"] * (case in FUSES_EXPERTS)
        for kind, flags in {"f32": [], "bf16": fusing}.items():
            commands.append(
                [folder, "--outtype", kind, "--outfile", folder / f"{kind}.gguf", *flags]
            )
    run_converter(commands)


@pytest.mark.parametrize("kind", ["f32", "bf16"])
@pytest.mark.parametrize("case", CASES)
def test_llama_cpps_converter_and_back(converted, checkpoint, case, kind):
    assert_same_model(checkpoint(case) / f"{kind}.gguf", checkpoint(case), case)


QKV = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}
DELTA_NET = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


@pytest.mark.parametrize(
    ("case", "merges"), [("qwen3.5", DELTA_NET | QKV), ("gemma 4", QKV), ("gpt-oss", QKV)]
)
def test_merged_projections_are_taken_apart(checkpoint, tmp_path, case, merges):
    tensors = convert_tensors(folder := checkpoint(case))
    for merged, modules in merges.items():
        for first in [name for name in tensors if f".{modules[0]}." in name]:
            parts = [tensors.pop(first.replace(modules[0], module)) for module in modules]
            tensors[first.replace(modules[0], merged)] = np.concatenate(parts)
    assert_same_model(save_gguf(folder, tmp_path / "a.gguf", tensors), folder, case)


def test_older_qwen3_next_files_keep_the_checkpoints_fused_projection(checkpoint, tmp_path):
    tensors = convert_tensors(folder := checkpoint("qwen3-next"))
    source = load_file(folder / "model.safetensors")
    for layer in 0, 2:
        del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
        fused = source[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        tensors[f"blk.{layer}.ssm_in.weight"] = fused.float().numpy()
    assert_same_logprobs(save_gguf(folder, tmp_path / "a.gguf", tensors), folder)


def test_gemma_4_may_hold_keys_for_layers_that_read_anothers_cache(checkpoint, tmp_path):
    tensors = convert_tensors(folder := checkpoint("gemma 4 e2b"))
    for module in "k", "k_norm", "v":
        tensors[f"blk.2.attn_{module}.weight"] = tensors[f"blk.0.attn_{module}.weight"]
    assert_same_logprobs(save_gguf(folder, tmp_path / "a.gguf", tensors), folder)


def test_gemma_4s_expert_scales_apply_once_in_nvfp4(tmp_path):
    folder = save_tiny(tmp_path, "gemma4_text", **GEMMA4_MOE | {"moe_intermediate_size": 64})
    tensors, name = convert_tensors(folder), "blk.0.ffn_down_exps.weight"
    blocks = random_blocks("NVFP4", tensors[name].shape)
    floats = gguf.dequantize(blocks, gguf.GGMLQuantizationType.NVFP4)
    assert_same_logprobs(
        save_gguf(folder, folder / "a.gguf", tensors | {name: (blocks, "NVFP4")}),
        save_gguf(folder, folder / "b.gguf", tensors | {name: floats}),
    )


WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
WIDE_MOE = {"moe_intermediate_size": 256, "num_experts": 3}
WIDE_CASES = {
    "qwen3_5_moe_text": WIDE_MOE
    | {"linear_key_head_dim": 32, "linear_value_head_dim": 128}
    | {"shared_expert_intermediate_size": 256},
    "gemma4_text": GEMMA4_MOE | WIDE_MOE | {"global_head_dim": 128},
    "gpt_oss": {"num_local_experts": 3},
}


@pytest.mark.parametrize("model_type", WIDE_CASES)
def test_two_ranks_split_quantised_weights_in_their_codes(tmp_path, model_type):
    """Every token takes all three experts, so that no near tie between them moves a logprob."""
    folder = save_tiny(tmp_path, model_type, **WIDE | WIDE_CASES[model_type])
    path, twin = save_quantized_and_twin(folder, ["MXFP4", *MIXED_TYPES[:-1]])
    options = EngineOptions(tensor_parallel_size=2)
    checkpoint = Checkpoint.read(str(path), options)
    source = checkpoint.tensor_source(options)
    for weight in checkpoint.model_shard(1, options).weights:
        if isinstance(weight, Matrix) and weight.precision is not Precision.EXACT:
            assert all(map(source.quantized, weight.parts))
    np.testing.assert_array_equal(score(path, dtype="float32"), score(twin, dtype="float32"))
    assert np.median(np.abs(score(path, tensor_parallel_size=2) - score(path))) < 0.03


@pytest.mark.parametrize(
    ("case", "removed", "change", "message"),
    [
        ("phi-4", "rope_factors_short.weight", None, "both of LongRoPE's tensors"),
        ("qwen3.5", "blk.2.ssm_alpha.weight", None, "no tensor blk.2.ssm_alpha.weight"),
        ("gpt-oss", "blk.1.ffn_up_exps.bias", None, "no tensor blk.1.ffn_up_exps.bias"),
        ("gemma 4", None, ("head_count_kv", [2]), "head_count_kv has 1 entries, for 4 layers"),
        ("granite 4", None, ("rope_scaling_finetuned", False), "a Granite without rope"),
    ],
)
def test_a_file_that_does_not_fit_its_family_is_refused(
    checkpoint, tmp_path, case, removed, change, message
):
    tensors = convert_tensors(folder := checkpoint(case))
    tensors.pop(removed, None)

    def extra(writer):
        if change:
            getattr(writer, f"add_{change[0]}")(change[1])

    with pytest.raises(LoadError, match=message):
        LLM(save_gguf(folder, tmp_path / "a.gguf", tensors, extra))


def read_config(folder, model_type, **settings):
    config = TINY | SHAPES[model_type] | settings | {"model_type": model_type}
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint.read(str(folder), EngineOptions(load_format="dummy"))


@pytest.mark.parametrize(
    ("model_type", "settings"), [("gemma3_text", {}), ("gemma4_text", GEMMA4_MOE)]
)
def test_every_gain_of_dummy_weights_is_one(tmp_path, model_type, settings):
    weights = read_config(tmp_path, model_type, **settings).model.weights
    source = DummyTensors("bfloat16", weights=weights)
    gains = [read_vector(source, weight) for weight in weights if isinstance(weight, Vector)]
    assert set(np.concatenate(gains)) == {1}


def test_gpt_oss_is_planned_with_only_its_experts_in_mxfp4(tmp_path):
    checkpoint = read_config(tmp_path, "gpt_oss", quantization_config={"quant_method": "mxfp4"})
    source = checkpoint.planning_source(OPTIONS)
    for weight in checkpoint.model.weights:
        is_routed = isinstance(weight, Matrix) and weight.is_routed
        assert bool(source.quantized(weight.parts[0])) == is_routed
