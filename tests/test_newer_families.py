"""Compares the families that have windows, states or other new layers with transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers import PADDED, PASSAGE, TORCH, answer, edit_json
from reference import logprob_gaps
from safetensors.torch import load_file, save_file
from tiny_models import (
    GEMMA4_E2B,
    GEMMA4_MOE,
    SHAPES,
    TINY,
    randomise_weights,
    save_tiny,
    save_tokenizer,
)
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from treadle import LLM, LoadError, RequestError, SamplingParams

TOKENS = np.random.default_rng(0).integers(0, 301, 300).tolist()
MULTIPLIERS = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 0.6,
}
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 32.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.5, 1.6, 2.0],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 9.0],
}
PHI4 = {"hidden_size": 96, "rope_parameters": LONGROPE, "original_max_position_embeddings": 128}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
}
# Maps a case's name to a model_type, and to the settings in which it differs from the tiny model.
CASES = {
    "qwen3.5": ("qwen3_5_text", {}),
    "qwen3.5 moe": ("qwen3_5_moe_text", {}),
    "qwen3-next": ("qwen3_next", {"mlp_only_layers": [1]}),
    "gemma 3": ("gemma3_text", {"rope_parameters": GEMMA3_ROPE}),
    "gemma 3, only windows": ("gemma3_text", {"layer_types": ["sliding_attention"] * 4}),
    "gemma 4": ("gemma4_unified_text", {}),
    "gemma 4 moe": ("gemma4_text", GEMMA4_MOE),
    "gemma 4 e2b": ("gemma4_text", GEMMA4_E2B),
    "gpt-oss": ("gpt_oss", {}),
    "granite": ("granite", MULTIPLIERS),
    "granite 4": ("granitemoehybrid", MULTIPLIERS),
    "granite 4, no rope": ("granitemoehybrid", MULTIPLIERS | {"position_embedding_type": "nope"}),
    "mixtral": ("mixtral", {}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "smollm3, windows": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 37},
    ),
    "ministral 3": ("ministral3", {"rope_parameters": MINISTRAL_ROPE}),
    "phi-3": ("phi3", {"sliding_window": 37}),
    "phi-4": ("phi3", PHI4),
    "glm-4.5": ("glm4_moe", {"attention_bias": True, "use_qk_norm": True}),
    "glm-4.7-flash": ("glm4_moe_lite", {}),
    "lfm2": ("lfm2", {"conv_bias": True}),
    "lfm2 moe": ("lfm2_moe", {"routed_scaling_factor": 1.5}),
}


# The gaps come from rounding the KV cache, which is least in int16 under float32 arithmetic.
PRECISE = {"arithmetic": "float32", "kv_cache_dtype": "int16"}


def assert_matches_transformers(llm, folder, tokens=TOKENS):
    gaps = logprob_gaps(llm, folder, tokens)
    assert gaps.mean < 0.001
    assert gaps.max < 0.01
    assert gaps.greedy_margin < 0.006


@pytest.mark.parametrize(("model_type", "settings"), CASES.values(), ids=CASES)
def test_random_checkpoints_match_transformers(tmp_path, model_type, settings):
    """By default rounding is coarser, and can swap two experts that nearly tie."""
    folder = save_tiny(tmp_path, model_type, **settings)
    assert_matches_transformers(LLM(folder, max_num_batched_tokens=50, **PRECISE), folder)
    assert_matches_transformers(LLM(folder, max_num_batched_tokens=150, **TORCH), folder)
    llm = LLM(folder)
    has_experts = any("experts" in name for name in load_file(folder / "model.safetensors"))
    assert logprob_gaps(llm, folder, TOKENS).mean < (0.03 if has_experts else 0.005)


@pytest.mark.parametrize("case", ["qwen3.5", "gemma 4 e2b", "gpt-oss", "lfm2"])
@pytest.mark.parametrize("options", [PRECISE, PADDED], ids=["cpu", "padded"])
def test_decoding_matches_transformers(tmp_path, request, case, options):
    if options is PADDED:
        request.getfixturevalue("nan_padding")
    folder = save_tiny(tmp_path, CASES[case][0], **CASES[case][1])
    prompts = [TOKENS[:30], TOKENS[100:170], TOKENS[:1]]
    params = SamplingParams(max_tokens=20, logprobs=0, ignore_eos=True, seed=0)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    for prompt, output in zip(
        prompts, LLM(folder, **options).generate(prompts, params), strict=True
    ):
        tokens = output.outputs[0].token_ids
        logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].detach()
        actual = [
            entries[token].logprob
            for entries, token in zip(output.outputs[0].logprobs, tokens, strict=True)
        ]
        np.testing.assert_allclose(actual, logits.log_softmax(-1)[range(20), tokens], atol=0.01)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("qwen3.5 moe", {}),
        ("qwen3-next", TORCH),
        ("gemma 4 moe", {}),
        ("gemma 4 e2b", {}),
        ("gpt-oss", {}),
        ("gpt-oss", {"enable_expert_parallel": True}),
        ("lfm2", {}),
        ("phi-4", {}),
    ],
)
def test_two_ranks_match_transformers(tmp_path, case, options):
    folder = save_tiny(tmp_path, CASES[case][0], **CASES[case][1])
    options = options if options is TORCH else options | PRECISE
    assert_matches_transformers(LLM(folder, tensor_parallel_size=2, **options), folder)


def test_longrope_takes_its_short_factors_if_the_context_is_short(tmp_path):
    folder = save_tiny(tmp_path, "phi3", **PHI4)
    assert_matches_transformers(LLM(folder, max_model_len=128, **PRECISE), folder, TOKENS[:120])
    assert logprob_gaps(LLM(folder, max_model_len=129), folder, TOKENS[:120]).mean > 0.05


def test_gpt_oss_runs_from_mxfp4_as_published(tmp_path):
    floats = save_tiny(tmp_path / "floats", "gpt_oss", hidden_size=96, intermediate_size=64)
    packed = shutil.copytree(floats, tmp_path / "packed")
    tensors, blocks = load_file(floats / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        num_experts, num_inputs, num_outputs = tensors[name].shape
        shape = num_experts, num_outputs, num_inputs // 32
        blocks[f"{name}_blocks"] = codes = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        blocks[f"{name}_scales"] = scales = torch.randint(122, 126, shape, dtype=torch.uint8)
        tensors[name] = convert_moe_packed_tensors(codes, scales, dtype=torch.bfloat16)
    save_file(tensors, floats / "model.safetensors")
    others = {name: tensor for name, tensor in tensors.items() if f"{name}_blocks" not in blocks}
    save_file(others | blocks, packed / "model.safetensors")
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_matches_transformers(LLM(packed, dtype="float32", **PRECISE), floats)
    for options in {}, {"tensor_parallel_size": 2}:  # these keep the codes, and round activations
        assert logprob_gaps(LLM(packed, **options), floats, TOKENS).mean < 0.08


@pytest.mark.parametrize("is_transposed", [False, True])
def test_stacked_experts_give_the_same_answer_as_single_ones(tmp_path, is_transposed):
    folder = save_tiny(tmp_path, "qwen3_5_moe_text")
    expected, tensors = answer(folder), load_file(folder / "model.safetensors")
    for layer in range(3):
        [prefix] = {
            name.split("experts.")[0] + "experts"
            for name in tensors
            if f"layers.{layer}.mlp.experts." in name
        }
        gate, up, down = (
            torch.stack(
                [tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in range(7)]
            )
            for part in ("gate", "up", "down")
        )
        for name, stack in ("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down):
            tensors[f"{prefix}.{name}"] = stack.mT.contiguous() if is_transposed else stack
    save_file(tensors, folder / "model.safetensors")
    assert answer(folder) == expected


TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "head_dim": 8,
}


@pytest.mark.parametrize(
    ("model_type", "text_type"),
    [("gemma3", "gemma3_text"), ("gemma4", "gemma4_text"), ("mistral3", "ministral3")],
)
def test_a_multimodal_checkpoint_runs_without_its_towers(tmp_path, model_type, text_type):
    text = TINY | SHAPES[text_type] | {"model_type": text_type, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(TOWER)
    )
    model = randomise_weights(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(tmp_path)
    llm = LLM(save_tokenizer(tmp_path), **PRECISE)
    tokens = [token for token in TOKENS if token != 10]  # Mistral's image token
    assert logprob_gaps(llm, tmp_path, tokens, transformers.AutoModelForImageTextToText).max < 0.01
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(RequestError, match="is an image, and this model reads only text"):
        llm.chat([{"role": "user", "content": [image]}])


@pytest.mark.parametrize(
    ("model_type", "changes", "problem"),
    [
        (
            "granitemoehybrid",
            {"layer_types": ["mamba", "attention", "mamba"]},
            "layer_types has 'mamba'",
        ),
        ("granitemoehybrid", {"num_local_experts": 4}, "only without experts"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}, "at least one attention layer"),
        ("qwen3_5_text", {"layer_types": ["full_attention"]}, "1 entries, for 3 layers"),
        ("qwen3_5_text", {"linear_num_value_heads": 5}, "a multiple of linear_num_key_heads"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type must be silu"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "no cache to read"),
        ("gemma4_text", {"rope_parameters": {"rope_theta": 1e5}}, "may have only the keys"),
        (
            "gemma4_text",
            {"rope_scaling": {"rope_type": "Proportional"}},
            "rope_type is 'Proportional'",
        ),
        ("gemma3_text", {"use_bidirectional_attention": True}, "does not generate text"),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit must be 7"),
        (
            "nemotron_h",
            {},
            "'nemotron_h' is not supported. Treadle runs .*gemma4.*gpt_oss.*qwen3_5",
        ),
    ],
)
def test_what_cannot_run_is_refused_from_its_config(tmp_path, model_type, changes, problem):
    config = TINY | SHAPES.get(model_type, {}) | changes | {"model_type": model_type}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(LoadError, match=problem):
        LLM(tmp_path, load_format="dummy")


def test_granite_4_matches_transformers_on_its_real_weights():
    model, messages = "ibm-granite/granite-4.0-350m", [{"role": "user", "content": PASSAGE}]
    llm = LLM(model, **PRECISE)
    [output] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=20))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert output.prompt_token_ids == prompt
    assert_matches_transformers(llm, model, prompt + output.outputs[0].token_ids)
