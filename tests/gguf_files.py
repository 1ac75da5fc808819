"""Writes GGUF files with the `gguf` package, laid out as llama.cpp's converter lays them out."""

import json
import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "granitemoe": "granitemoe",
    "ernie4_5": "ernie4_5",
    "ernie4_5_moe": "ernie4_5-moe",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
}
# The writer's method for each key of config.json that is copied as it is.
COPIED_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "head_dim": "key_length",
    "rms_norm_eps": "layer_norm_rms_eps",
    "attention_multiplier": "attention_scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "first_k_dense_replace": "leading_dense_block_count",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_rope_head_dim": "rope_dimension_count",
    "v_head_dim": "value_length_mla",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    **dict.fromkeys(("num_experts", "num_local_experts"), "expert_count"),
    **dict.fromkeys(("n_routed_experts", "moe_num_experts"), "expert_count"),
    **dict.fromkeys(("num_experts_per_tok", "moe_k"), "expert_used_count"),
}
# Where a block has its float16 scales, if not in its first two bytes.
HALF_OFFSETS = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    **dict.fromkeys(("MXFP4", "NVFP4", "IQ1_M"), ()),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}


def random_blocks(type_name, shape, seed=0):
    """Return the bytes of random weights of a type, whose rows have a norm of about 1."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[Type[type_name]]
    random = np.random.default_rng(seed)
    blocks = random.integers(256, size=(np.prod(shape) // block_size, block_bytes), dtype=np.uint8)
    if type_name == "MXFP4":
        blocks[:, 0] = random.integers(119, 123, len(blocks))
    elif type_name == "NVFP4":
        blocks[:, :4] %= 24
    elif type_name == "IQ1_M":
        blocks[:, -1] &= 0x1F  # the top of its scale's exponent
    offsets = HALF_OFFSETS.get(type_name, (0,))
    halves = random.uniform(0.5, 1, (len(offsets), len(blocks), 1))
    halves *= random.choice([-1, 1], halves.shape)
    for _ in range(2):  # the first round finds how large the weights come out
        for offset, values in zip(offsets, halves, strict=True):
            blocks[:, offset : offset + 2] = values.astype(np.float16).view(np.uint8)
        halves /= gguf.dequantize(blocks, Type[type_name]).std() * shape[-1] ** 0.5
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(path, architecture, tensors, describe=lambda writer: None, **settings):
    """Write tensors, each a float32 array or a pair of bytes and a type's name."""
    writer = gguf.GGUFWriter(path, architecture, **settings)
    describe(writer)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=Type[tensor[1]])
        else:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert_tensors(folder):
    """Return a checkpoint's tensors in float32, under GGUF's names and in its orders."""
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES[config["model_type"]]
    # The package has no names for a dense layer among Qwen3-MoE's.
    [member] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    dense_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    names = gguf.get_tensor_name_map(member, config["num_hidden_layers"])
    tensors, experts = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        values = tensor.float().numpy()
        name = name.replace("e_score_correction_bias", "e_score_correction.bias")
        layer = f"blk.{name.split('.')[2]}" if name.startswith("model.layers") else None
        if architecture in ("llama", "granitemoe") and re.search(r"[qk]_proj", name):
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            values = (
                values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
            )
        if match := re.search(r"experts\.(\d+)\.(\w+)_proj", name):
            experts.setdefault(f"{layer}.ffn_{match[2]}_exps.weight", {})[int(match[1])] = values
        elif "input_linear" in name:
            for part, half in zip(("gate", "up"), np.split(values, 2, 1), strict=True):
                tensors[f"{layer}.ffn_{part}_exps.weight"] = half
        elif "kv_b_proj" in name:
            heads = values.reshape(config["num_attention_heads"], -1, values.shape[1])
            keys, values = np.split(heads, [config["qk_nope_head_dim"]], 1)
            tensors[f"{layer}.attn_k_b.weight"] = keys.swapaxes(1, 2)
            tensors[f"{layer}.attn_v_b.weight"] = values
        elif "e_score" in name:
            tensors[f"{layer}.exp_probs_b.bias"] = values.reshape(-1)
        else:
            suffixes = ".weight", ".bias"
            tensors[names.get_name(name, suffixes) or dense_names.get_name(name, suffixes)] = values
    for name, stack in experts.items():
        tensors[name] = np.stack([stack[index] for index in sorted(stack)])
    return dict(sorted(tensors.items()))


def save_gguf(folder, path, tensors=None, extra=lambda writer: None, **settings):
    """Write the checkpoint in a folder as a GGUF file, perhaps with other tensors."""
    config = json.loads((folder / "config.json").read_text())

    def describe(writer):
        for key, method in COPIED_KEYS.items():
            if config.get(key) is not None:
                getattr(writer, f"add_{method}")(config[key])
        rope = config["rope_parameters"]
        writer.add_rope_freq_base(rope["rope_theta"])
        if rope["rope_type"] == "yarn":
            writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
            writer.add_rope_scaling_factor(rope["factor"])
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
            if "mscale_all_dim" in rope:
                writer.add_rope_scaling_yarn_log_mul(0.1 * rope["mscale_all_dim"])
        if "kv_lora_rank" in config:
            writer.add_key_length_mla(config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
        describe_tokenizer(writer, folder, config["vocab_size"], "gpt-2")
        extra(writer)

    architecture = ARCHITECTURES[config["model_type"]]
    return write_gguf(path, architecture, tensors or convert_tensors(folder), describe, **settings)


def describe_tokenizer(writer, folder, size, pre_tokenizer):
    """Add a byte-level tokenizer.json, with its special tokens and template, to a writer."""
    spec = json.loads((folder / "tokenizer.json").read_text())
    tokens = [(f"[PAD{id}]", gguf.TokenType.UNUSED) for id in range(size)]
    for piece, id in spec["model"]["vocab"].items():
        tokens[id] = piece, gguf.TokenType.NORMAL
    for added in spec["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([piece for piece, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
