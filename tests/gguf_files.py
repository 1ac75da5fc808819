"""Writes GGUF files with the `gguf` package, laid out as llama.cpp's converter lays them out.

Run as a script, it writes them with that converter itself.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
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
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "glm4_moe": "glm4moe",
    "glm4_moe_lite": "deepseek2",
    "gpt_oss": "gpt-oss",
    "granite": "granite",
    "granitemoehybrid": "granite",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
    "ministral3": "mistral3",
    "mixtral": "llama",
    "phi3": "phi3",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
    "smollm3": "smollm3",
}
INTERLEAVED = ("llama", "granite", "granitemoe", "mistral3", "smollm3")
# The converter renames these before it looks them up, and the last four in Qwen's MTP layer.
RENAMES = {
    "e_score_correction_bias": "e_score_correction.bias",
    "dt_bias": "dt_proj.bias",
    "self_attn.sinks": "self_attn.sinks.weight",
    "layer_scalar": "layer_scalar.weight",
    "router.scale": "router.proj.scale",
    "shared_mlp.output_linear": "mlp.down_proj",
    "mtp.fc": "mtp.layers.0.eh_proj",
    "mtp.pre_fc_norm_embedding": "mtp.layers.0.enorm",
    "mtp.pre_fc_norm_hidden": "mtp.layers.0.hnorm",
    "mtp.norm": "mtp.layers.0.shared_head.norm",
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
    "norm_eps": "layer_norm_rms_eps",
    "num_dense_layers": "leading_dense_block_count",
    "conv_L_cache": "shortconv_l_cache",
    "sliding_window": "sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "linear_conv_kernel_dim": "ssm_conv_kernel",
    "linear_key_head_dim": "ssm_state_size",
    "linear_num_key_heads": "ssm_group_count",
    "linear_num_value_heads": "ssm_time_step_rank",
    **dict.fromkeys(("num_experts", "num_local_experts"), "expert_count"),
    **dict.fromkeys(("n_routed_experts", "moe_num_experts"), "expert_count"),
    **dict.fromkeys(("num_experts_per_tok", "moe_k", "top_k_experts"), "expert_used_count"),
}
# Where a block has its float16 scales, if not in its first two bytes.
HALF_OFFSETS = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    **dict.fromkeys(("MXFP4", "NVFP4", "IQ1_M"), ()),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}
MIXED_TYPES = ["Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "Q5_K", "Q4_0", "Q3_K", "Q5_1", "Q2_K", "IQ3_S"]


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


def renamed_tensors(folder, config):
    """Yield a checkpoint's tensors in float32, under the names that the converter looks up."""
    for name, tensor in load_file(folder / "model.safetensors").items():
        for old, new in RENAMES.items():
            name = name.replace(old, new)
        name = name.replace("mtp.layers.0", f"model.layers.{config['num_hidden_layers']}")
        yield name, tensor.float().numpy()


def tile_value_heads(name, values, config):
    """Reorder a DeltaNet tensor's value heads, so that their key heads take turns."""
    num_heads = config["linear_num_value_heads"]
    size = 1 if re.search(r"_[ab]\.|A_log|dt_", name) else config["linear_value_head_dim"]
    order = np.arange(num_heads * size).reshape(config["linear_num_key_heads"], -1, size)
    order = order.swapaxes(0, 1).ravel()
    if "out_proj" in name:
        return values[:, order]
    if "norm" in name:
        return values
    return np.concatenate([values[: -len(order)], values[-len(order) :][order]])


def full_layer(config):
    """Return the settings of Gemma 4's last layer, which has full attention."""
    return config | config["per_layer_config"][str(config["num_hidden_layers"] - 1)]


def rope_tensors(config):
    """Return the tensors in which a file keeps LongRoPE's factors, or Gemma 4's rope."""
    rope = config["rope_parameters"]
    if "long_factor" in rope:
        return {
            f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"])
            for kind in ("long", "short")
        }
    if "per_layer_config" not in config:
        return {}
    num_pairs = full_layer(config)["head_dim"] // 2
    return {"rope_freqs.weight": np.float32([1, 1e30, 1e30, 1e30]).repeat(num_pairs // 4)}


def convert_tensors(folder):
    """Return a checkpoint's tensors in float32, under GGUF's names and in its orders."""
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES[config["model_type"]]
    # The package has no names for a dense layer among Qwen3-MoE's.
    [member] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    num_layers = config["num_hidden_layers"]
    dense_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, num_layers)
    names = gguf.get_tensor_name_map(member, num_layers + 1)
    tensors, experts = rope_tensors(config), {}
    for name, values in renamed_tensors(folder, config):
        layer = f"blk.{name.split('.')[2]}" if name.startswith("model.layers") else None
        if architecture in INTERLEAVED and re.search(r"[qk]_proj", name):
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            values = (
                values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
            )
        has_offset = architecture == "gemma3" or "linear_num_key_heads" in config
        if has_offset and name.endswith("norm.weight") and "linear_attn" not in name:
            values = values + 1
        if architecture.startswith("qwen35") and "linear_attn" in name:
            values = tile_value_heads(name, values, config)
        if re.search(r"conv(1d)?\.weight", name):
            values = values.squeeze(1)
        if match := re.search(r"experts\.(\d+)\.(\w+?)(_proj)?\.", name):
            part = {"w1": "gate", "w2": "down", "w3": "up"}.get(match[2], match[2])
            experts.setdefault(f"{layer}.ffn_{part}_exps.weight", {})[int(match[1])] = values
        elif match := re.search(r"experts\.(gate_up|down)_proj(_bias)?$", name):
            suffix, parts = "bias" if match[2] else "weight", match[1].split("_")
            if architecture != "gpt-oss":
                tensors[f"{layer}.ffn_{match[1]}_exps.weight"] = values
                continue
            for index, part in enumerate(parts):
                columns = values[..., index :: len(parts)]
                tensors[f"{layer}.ffn_{part}_exps.{suffix}"] = columns.swapaxes(1, -1)
        elif "input_linear" in name:
            suffix = "" if "shared_mlp" in name else "_exps"
            for part, half in zip(("gate", "up"), np.split(values, 2, -2), strict=True):
                tensors[f"{layer}.ffn_{part}{suffix}.weight"] = half
        elif "in_proj_qkvz" in name:
            groups = values.reshape(config["linear_num_key_heads"], -1, values.shape[1])
            size = config["linear_key_head_dim"]
            parts = np.split(groups, [size, 2 * size, groups.shape[1] // 2 + size], 1)
            *qkv, z = (part.reshape(-1, values.shape[1]) for part in parts)
            tensors[f"{layer}.attn_qkv.weight"] = np.concatenate(qkv)
            tensors[f"{layer}.attn_gate.weight"] = z
        elif match := re.search(r"\.(eh_proj|[eh]norm|shared_head\.norm)\.", name):
            tensors[f"{layer}.nextn.{match[1].replace('.', '_')}.weight"] = values
        elif "A_log" in name:
            tensors[f"{layer}.ssm_a"] = -np.exp(values)
        elif "per_expert_scale" in name:
            tensors[f"{layer}.ffn_down_exps.scale"] = values
        elif "kv_b_proj" in name:
            heads = values.reshape(config["num_attention_heads"], -1, values.shape[1])
            keys, values = np.split(heads, [config["qk_nope_head_dim"]], 1)
            tensors[f"{layer}.attn_k_b.weight"] = keys.swapaxes(1, 2)
            tensors[f"{layer}.attn_v_b.weight"] = values
        elif "e_score" in name or "expert_bias" in name:
            tensors[f"{layer}.exp_probs_b.bias"] = values.reshape(-1)
        else:
            suffixes = ".weight", ".bias", ".scale"
            tensors[names.get_name(name, suffixes) or dense_names.get_name(name, suffixes)] = values
    for name, stack in experts.items():
        tensors[name] = np.stack([stack[index] for index in sorted(stack)])
    return dict(sorted(tensors.items()))


def save_gguf(folder, path, tensors=None, extra=lambda writer: None, **settings):
    """Write the checkpoint in a folder as a GGUF file, perhaps with other tensors."""
    config = json.loads((folder / "config.json").read_text())

    tensors = tensors or convert_tensors(folder)

    def describe(writer):
        for key, method in COPIED_KEYS.items():
            if config.get(key) is not None:
                getattr(writer, f"add_{method}")(config[key])
        describe_rope(writer, config)
        describe_layers(writer, config, tensors)
        if "kv_lora_rank" in config:
            writer.add_key_length_mla(config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
        describe_tokenizer(writer, folder, config["vocab_size"], "gpt-2")
        extra(writer)

    architecture = ARCHITECTURES[config["model_type"]]
    return write_gguf(path, architecture, tensors, describe, **settings)


def describe_rope(writer, config):
    rope = config["rope_parameters"]
    if "sliding_attention" in rope:
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    elif share := rope.get("partial_rotary_factor"):
        head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        writer.add_rope_dimension_count(int(share * head_dim))
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("yarn", "linear"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if "original_max_position_embeddings" in rope:
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if "llama_4_scaling_beta" in rope:
        writer.add_attn_temperature_scale(rope["llama_4_scaling_beta"])
        writer.add_rope_scaling_yarn_log_mul(rope["mscale_all_dim"])
    elif "mscale_all_dim" in rope:
        writer.add_rope_scaling_yarn_log_mul(0.1 * rope["mscale_all_dim"])


def describe_layers(writer, config, tensors):
    """Add the keys that say how layers differ from each other."""
    num_layers, kinds = config["num_hidden_layers"], config.get("layer_types")
    if f"blk.{num_layers}.nextn.enorm.weight" in tensors:
        writer.add_block_count(num_layers + 1)
        writer.add_nextn_predict_layers(1)
    if "no_rope_layers" in config:
        writer.add_array(
            "smollm3.attention.rope_pattern", list(map(bool, config["no_rope_layers"]))
        )
    if "linear_num_key_heads" in config:
        writer.add_ssm_inner_size(
            config["linear_num_value_heads"] * config["linear_value_head_dim"]
        )
    if "conv_L_cache" in config:
        writer.add_head_count_kv(
            [config["num_key_value_heads"] * (kind != "conv") for kind in kinds]
        )
        writer.add_feed_forward_length(tensors["blk.0.ffn_down.weight"].shape[1])
    if "per_layer_config" in config:
        layers = [full_layer(config) if kind == "full_attention" else config for kind in kinds]
        writer.add_sliding_window_pattern([kind != "full_attention" for kind in kinds])
        writer.add_head_count_kv([layer["num_key_value_heads"] for layer in layers])
        writer.add_key_length(layers[-1]["head_dim"])
        writer.add_key_length_swa(config["head_dim"])
        if config["use_double_wide_mlp"]:
            writer.add_feed_forward_length(
                [tensors[f"blk.{index}.ffn_down.weight"].shape[1] for index in range(num_layers)]
            )


def save_quantized_and_twin(folder, type_names=MIXED_TYPES):
    """Return a file whose matrices take turns at these types, and its twin in float32."""
    quantized, floats = convert_tensors(folder), convert_tensors(folder)
    names = [
        name
        for name, array in floats.items()
        if array.ndim > 1 and not re.search("_inp|conv1d|bias", name)
    ]
    for index, name in enumerate(names):
        shape = floats[name].shape
        kind = "Q5_0" if shape[-1] % 256 else type_names[index % len(type_names)]
        quantized[name] = random_blocks(kind, shape, index), kind
        floats[name] = gguf.dequantize(quantized[name][0], Type[kind])
    path = save_gguf(folder, folder / "mixed.gguf", quantized)
    return path, save_gguf(folder, folder / "twin.gguf", floats)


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


def llama_cpp_source():
    """Return the checkout of llama.cpp that LLAMA_CPP_SOURCE names, or skip the test."""
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("a further check that needs LLAMA_CPP_SOURCE, a checkout of llama.cpp")
    return Path(source)


def run_converter(commands):
    """Run llama.cpp's converter on each list of arguments, in one process with its own `gguf`."""
    source = llama_cpp_source()
    paths = os.pathsep.join(map(str, [source / "gguf-py", source]))
    result = subprocess.run(
        [sys.executable, __file__, json.dumps(commands, default=str)],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]


if __name__ == "__main__":
    import convert_hf_to_gguf
    from conversion.base import TextModel

    def prepare_metadata(model, vocab_only, prepare=TextModel.prepare_metadata):
        """Write the tiny models' tokenizer, which the converter does not know, in its place."""
        model.set_vocab = lambda: describe_tokenizer(
            model.gguf_writer, model.dir_model, model.hparams["vocab_size"], "gpt-2"
        )
        prepare(model, vocab_only)

    TextModel.prepare_metadata = prepare_metadata
    for arguments in json.loads(sys.argv[1]):
        sys.argv[1:] = arguments
        convert_hf_to_gguf.main()
