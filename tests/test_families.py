"""Compares every model family with transformers in float32."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import GRANITE, PASSAGE, SMOLLM, answer, edit_json, shared_file
from reference import logprob_gaps
from safetensors.torch import load_file, save_file
from tiny_models import SHAPES, TINY, save_tiny

from treadle import LLM, SamplingParams
from treadle.checkpoint.config import Config
from treadle.models import FAMILIES, build_model

TOKENS = np.random.default_rng(0).integers(0, 301, 300).tolist()
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e3,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
GRANITE_SETTINGS = {
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.1,
    "logits_scaling": 0.6,
}
# Maps a case's name to a model_type, and to the settings in which it differs from the tiny model.
CASES = {
    "llama": ("llama", {}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
    "llama, float16 shards": ("llama", {"dtype": torch.float16, "shard_size": "50KB"}),
    "llama, float32": ("llama", {"dtype": torch.float32}),
    "llama 3 rope": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
    "mistral, window": ("mistral", {"sliding_window": 37}),
    "mistral, no window": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "qwen2": ("qwen2", {"sliding_window": 9}),
    "qwen2, window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "qwen2, yarn": ("qwen2", {"rope_parameters": YARN_ROPE}),
    "qwen3": ("qwen3", {"head_dim": 40}),
    "qwen3, tuned yarn": (
        "qwen3",
        {
            "rope_parameters": YARN_ROPE
            | {"beta_fast": 8.0, "mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False}
        },
    ),
    "granitemoe": ("granitemoe", GRANITE_SETTINGS),
}
R1_ROPE = YARN_ROPE | {"factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}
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

# These bounds are two to three times the worst that any x86 instruction set gives. The gaps come
# from rounding the KV cache, which is finer for most models with experts, though not for DeepSeek.
MAX_GAP = 0.025
MAX_GAP_BY_FAMILY = {
    "deepseek_v2": 0.03,
    "deepseek_v3": 0.03,
    "ernie4_5_moe": 0.002,
    "granitemoe": 0.0001,
    "qwen2_moe": 0.001,
    "qwen3_moe": 0.0015,
}
MAX_GREEDY_MARGIN = 0.006
# At this position, the third and fourth experts of one layer score only 0.00005 apart. Rounding the
# cache to float16 swaps them, which moves that position's logprobs by up to 0.87.
ROUTER_TIE_POSITIONS = {"deepseek r1": 286}


def assert_no_outliers(gaps, model_type):
    """Assert that no logprob is far from transformers', and greedy tokens differ only at ties."""
    assert gaps.max < MAX_GAP_BY_FAMILY.get(model_type, MAX_GAP)
    assert gaps.greedy_margin < MAX_GREEDY_MARGIN


@pytest.mark.parametrize(("model_type", "settings"), CASES.values(), ids=CASES)
def test_random_checkpoints_match_transformers(tmp_path, model_type, settings):
    folder = save_tiny(tmp_path, model_type, **copy.deepcopy(settings))
    assert logprob_gaps(LLM(folder), folder, TOKENS).mean < 0.002
    gaps = logprob_gaps(LLM(folder, arithmetic="float32"), folder, TOKENS)
    assert gaps.mean < 0.002
    assert_no_outliers(gaps, model_type)


@pytest.mark.parametrize("case", LARGE_FAMILIES)
def test_ernie_deepseek_and_qwen_moe_match_transformers(tmp_path, case):
    """The mean's bound is wider here, since rounding can swap two experts that nearly tie."""
    model_type, settings = LARGE_FAMILIES[case]
    folder = save_tiny(tmp_path, model_type, **copy.deepcopy(settings))
    assert logprob_gaps(LLM(folder), folder, TOKENS).mean < 0.01
    llm = LLM(folder, arithmetic="float32")
    gaps = logprob_gaps(llm, folder, TOKENS)
    print(f"{case}: {gaps}")
    assert gaps.mean < 0.01
    if case in ROUTER_TIE_POSITIONS:
        gaps = logprob_gaps(llm, folder, TOKENS[: ROUTER_TIE_POSITIONS[case]])
    assert_no_outliers(gaps, model_type)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "ernie4_5_moe"])
def test_mtp_tensors_in_a_checkpoint_do_not_change_the_answer(tmp_path, model_type):
    folder = save_tiny(tmp_path, model_type)
    expected = answer(folder)
    name = "model.layers.3.enorm" if "deepseek" in model_type else "model.mtp_emb_norm.0"
    tensors = load_file(folder / "model.safetensors") | {f"{name}.weight": torch.ones(84)}
    save_file(tensors, folder / "model.safetensors")
    assert answer(folder) == expected


def test_every_instruction_set_matches_transformers(tiny, isa):
    gaps = logprob_gaps(LLM(tiny), tiny, TOKENS)
    assert gaps.mean < 0.002
    assert_no_outliers(gaps, "llama")


def test_the_example_family_in_the_docs_runs_a_qwen3_checkpoint(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs" / "adding-a-model.md").read_text()
    [source] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    example = {}
    exec(source, example)
    folder = save_tiny(tmp_path, "qwen3", head_dim=40)
    expected = answer(folder)
    edit_json(folder / "config.json", model_type="example")
    monkeypatch.setitem(FAMILIES, "example", example["build"])
    assert answer(folder) == expected


@pytest.mark.parametrize(("rope", "key"), [(LLAMA3_ROPE, "rope_type"), (YARN_ROPE, "type")])
def test_a_transformers_4_config_gives_the_same_logprobs(tmp_path, rope, key):
    folder = save_tiny(tmp_path, rope_parameters=dict(rope))
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    [expected] = LLM(folder).generate(TOKENS, params)
    scaling = dict(rope)
    scaling[key] = scaling.pop("rope_type")
    old_keys = {
        "rope_theta": scaling.pop("rope_theta"),
        "rope_scaling": scaling,
        "torch_dtype": "bfloat16",
    }
    edit_json(folder / "config.json", "rope_parameters", "dtype", "head_dim", **old_keys)
    [actual] = LLM(folder).generate(TOKENS, params)
    assert actual.prompt_logprobs == expected.prompt_logprobs


def count_declared_parameters(config):
    """Return the number of values in all the weights that a config's model declares."""
    parts = [part for weight in build_model(config).weights for part in weight.parts]
    return sum(part.num_rows * part.width for part in parts)


# The other names of these families are those of the checkpoints that have towers too.
WITH_TOWERS = {"gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe"}


@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - WITH_TOWERS))
def test_a_minimal_config_declares_as_many_parameters_as_transformers(model_type):
    settings = TINY | SHAPES.get(model_type, {})
    auto_model = transformers.AutoModelForCausalLM
    if "_vl" in model_type:
        rope = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 2]}}
        tower = {"depth": 2, "hidden_size": 40, "num_heads": 2, "intermediate_size": 57}
        if model_type == "qwen2_5_vl":
            settings |= rope
        elif model_type == "qwen3_vl":
            settings = {"text_config": settings}
        else:
            rope["rope_scaling"]["type"] = "default"
            settings = {"text_config": settings | SHAPES["qwen3_moe"] | rope}
        tower |= {"out_hidden_size": TINY["hidden_size"], "deepstack_visual_indexes": [1]}
        settings |= {"vision_config": tower, "image_token_id": 259}
        auto_model = transformers.AutoModelForImageTextToText
    reference = auto_model.from_config(
        transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    )
    # Tied weights have one address, and so count once.
    sizes = {tensor.data_ptr(): tensor.numel() for tensor in reference.state_dict().values()}
    config = Config(settings | {"model_type": model_type})
    assert count_declared_parameters(config) == sum(sizes.values())


@pytest.mark.parametrize(
    ("name", "num_parameters"),
    [
        ("Qwen3-0.6B", 596_049_920),
        ("Mistral-7B-Instruct-v0.3", 7_248_023_552),
        ("ERNIE-4.5-0.3B", 360_748_032),
        ("Qwen3-30B-A3B", 30_532_122_624),
        ("Qwen2.5-VL-7B-Instruct-AWQ", 8_292_166_656),
        ("gpt-oss-20b", 20_914_757_184),
        ("granite-4.0-350m", 352_379_904),
        ("DeepSeek-R1", 671_026_419_200),
    ],
)
def test_published_configs_declare_all_their_parameters(name, num_parameters):
    config = Config.read(shared_file(f"data/configs/{name}.json"))
    assert count_declared_parameters(config) == num_parameters


@pytest.mark.parametrize(("model", "max_gap"), [(SMOLLM, 0.04), (GRANITE, 0.015)])
def test_real_checkpoints_match_transformers(model, max_gap):
    llm = LLM(model, arithmetic="float32")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PASSAGE}]
    [output] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=40))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert output.prompt_token_ids == prompt
    completion = output.outputs[0]
    assert completion.text == tokenizer.decode(completion.token_ids, skip_special_tokens=True)
    gaps = logprob_gaps(llm, model, prompt + completion.token_ids)
    print(f"{model}: {gaps}")
    assert gaps.text_mean < 0.01
    assert gaps.mean < 0.01
    assert gaps.max < max_gap
    assert gaps.greedy_margin < MAX_GREEDY_MARGIN
