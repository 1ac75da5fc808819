"""Every family against transformers in float32."""

import copy

import numpy as np
import pytest
import torch
import transformers
from helpers import GRANITE, PASSAGE, SMOLLM, answer, edit_json, shared_file
from reference import logprob_gaps
from safetensors.torch import load_file, save_file
from tiny_models import save_tiny

from treadle import LLM, SamplingParams
from treadle.checkpoint.config import Config
from treadle.models import build_model

TOKENS = np.random.default_rng(0).integers(0, 301, 300).tolist()
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
GRANITE_SHAPE = {
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 0.6,
}
CASES = {
    "llama": ("llama", {}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
    "llama, float16 shards": ("llama", {"dtype": torch.float16, "shard_size": "50KB"}),
    "llama, float32": ("llama", {"dtype": torch.float32}),
    "llama 3 rope": ("llama", {"rope_parameters": LLAMA3}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "mistral, window": ("mistral", {"sliding_window": 37}),
    "mistral, no window": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "qwen2": ("qwen2", {"sliding_window": 9}),
    "qwen2, window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen2, yarn": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 40}),
    "qwen3, tuned yarn": (
        "qwen3",
        {
            "rope_parameters": YARN
            | {"beta_fast": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False}
        },
    ),
    "granitemoe": ("granitemoe", GRANITE_SHAPE),
}
R1_ROPE = YARN | {"factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}
LARGE_FAMILIES = {
    "ernie": ("ernie4_5", {}),
    "ernie, biases": ("ernie4_5", {"use_bias": True}),
    "ernie moe": ("ernie4_5_moe", {}),
    "ernie moe, sparser": ("ernie4_5_moe", {"moe_layer_interval": 2, "moe_num_shared_experts": 0}),
    "deepseek v2 lite": (
        "deepseek_v2",
        {
            "q_lora_rank": None,
            "rope_parameters": R1_ROPE | {"mscale": 0.707, "mscale_all_dim": 0.707},
        },
    ),
    "deepseek v2": (
        "deepseek_v2",
        {"topk_method": "group_limited_greedy", "routed_scaling_factor": 3.0},
    ),
    "deepseek r1": ("deepseek_v3", {"rope_parameters": R1_ROPE}),
    "deepseek v3, other choices": (
        "deepseek_v3",
        {"norm_topk_prob": False, "rope_interleave": False, "attention_bias": True},
    ),
    "qwen2 moe": (
        "qwen2_moe",
        {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 9},
    ),
    "qwen3 moe": ("qwen3_moe", {"norm_topk_prob": True, "head_dim": 40}),
    "qwen3 moe, sparser": ("qwen3_moe", {"decoder_sparse_step": 2}),
}


@pytest.mark.parametrize(("model_type", "settings"), CASES.values(), ids=CASES)
def test_random_checkpoints(tmp_path, model_type, settings):
    folder = save_tiny(tmp_path, model_type, **copy.deepcopy(settings))
    assert logprob_gaps(LLM(folder), folder, TOKENS).mean < 0.002


@pytest.mark.parametrize(("model_type", "settings"), LARGE_FAMILIES.values(), ids=LARGE_FAMILIES)
def test_the_large_families(tmp_path, model_type, settings):
    """A near tie between two experts can fall the other way once keys are rounded to float16."""
    folder = save_tiny(tmp_path, model_type, **copy.deepcopy(settings))
    gap = logprob_gaps(LLM(folder), folder, TOKENS).mean
    print(f"{model_type}: mean absolute difference {gap:.5f}")
    assert gap < 0.01


@pytest.mark.parametrize("model_type", ["deepseek_v3", "ernie4_5_moe"])
def test_layers_for_drafting_are_passed_over(tmp_path, model_type):
    folder = save_tiny(tmp_path, model_type)
    expected = answer(folder)
    name = "model.layers.3.enorm" if "deepseek" in model_type else "model.mtp_emb_norm.0"
    tensors = load_file(folder / "model.safetensors") | {f"{name}.weight": torch.ones(84)}
    save_file(tensors, folder / "model.safetensors")
    assert answer(folder) == expected


def test_every_instruction_set(tiny, isa):
    assert logprob_gaps(LLM(tiny), tiny, TOKENS).mean < 0.002


@pytest.mark.parametrize(("rope", "key"), [(LLAMA3, "rope_type"), (YARN, "type")])
def test_the_published_config_dialect(tmp_path, rope, key):
    folder = save_tiny(tmp_path, rope_parameters=dict(rope))
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    [new] = LLM(folder).generate(TOKENS, params)
    scaling = dict(rope)
    scaling[key] = scaling.pop("rope_type")
    old = {
        "rope_theta": scaling.pop("rope_theta"),
        "rope_scaling": scaling,
        "torch_dtype": "bfloat16",
    }
    edit_json(folder / "config.json", "rope_parameters", "dtype", "head_dim", **old)
    assert LLM(folder).generate(TOKENS, params)[0].prompt_logprobs == new.prompt_logprobs


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Qwen3-0.6B", 596_049_920),
        ("Mistral-7B-Instruct-v0.3", 7_248_023_552),
        ("ERNIE-4.5-0.3B", 360_748_032),
        ("Qwen3-30B-A3B", 30_532_122_624),
        ("Qwen2.5-VL-7B-Instruct-AWQ", 8_292_166_656),
        ("DeepSeek-R1", 671_026_419_200),
    ],
)
def test_published_configs_declare_all_their_parameters(name, parameters):
    model = build_model(Config.read(shared_file(f"data/configs/{name}.json")))
    parts = [part for weight in model.weights for part in weight.parts]
    assert sum(part.count * part.width for part in parts) == parameters


@pytest.mark.parametrize("model", [SMOLLM, GRANITE])
def test_real_checkpoints(model):
    llm = LLM(model)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PASSAGE}]
    [output] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=40))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert output.prompt_token_ids == prompt
    answer = output.outputs[0]
    assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
    own, likeliest, *_ = logprob_gaps(llm, model, prompt + answer.token_ids)
    print(f"{model}: mean absolute difference {own:.5f}, with the five likeliest {likeliest:.5f}")
    assert own < 0.01
    assert likeliest < 0.01
