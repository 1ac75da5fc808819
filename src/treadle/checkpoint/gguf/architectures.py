"""Says, for each of GGUF's architectures, which family runs it and with what settings.

Where the converter writes no key for a setting, it comes from the tensors that the file has.
"""

from collections.abc import Callable
from functools import partial

from treadle.checkpoint.gguf.metadata import Metadata, Settings

SIGMOID_GATING = 2
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA3_27B_LAYERS = 62


def _window(file: Metadata) -> int | None:
    return file.get_non_negative_int("attention.sliding_window") or None


def _window_types(file: Metadata, period: int) -> list[str]:
    """Return each layer's type. Unless the file lists them, one in every `period` is full."""
    key = "attention.sliding_window_pattern"
    if not _window(file):
        return [FULL] * file.num_layers
    if isinstance(file.get(key, int | list[bool | int], period), list):
        return [SLIDING if flag else FULL for flag in file.per_layer(key, bool | int)]
    period = file.get_positive_int(key, period)
    return [SLIDING if (index + 1) % period else FULL for index in range(file.num_layers)]


def _recurrent_types(file: Metadata, tensor: str, kind: str) -> list[str]:
    """Return each layer's type: `kind` if it has this tensor, and otherwise full attention."""
    layers = file.layers_with(tensor)
    return [kind if index in layers else FULL for index in range(file.num_layers)]


def _expert_sizes(file: Metadata) -> Settings:
    """Return the settings of a family whose `intermediate_size` is that of its experts."""
    return {
        "num_local_experts": file.get_positive_int("expert_count"),
        "intermediate_size": file.width_of("ffn_down_exps.weight") or None,
    }


def _llama(file: Metadata) -> Settings:
    window = _window(file)
    if file.get_non_negative_int("expert_count"):
        return {"model_type": "mixtral", "sliding_window": window} | _expert_sizes(file)
    return {"model_type": "mistral" if window else "llama", "sliding_window": window}


def _mistral3(file: Metadata) -> Settings:
    if not (beta := file.get("attention.temperature_scale", float, 0)):
        return _llama(file)
    rope = (file.rope_scaling() or {}) | {"llama_4_scaling_beta": beta}
    return {"model_type": "ministral3", "sliding_window": _window(file), "rope_scaling": rope}


def _smollm3(file: Metadata) -> Settings:
    has_rope = file.get("attention.rope_pattern", list[bool | int], [])
    return {"model_type": "smollm3", "no_rope_layers": list(map(int, has_rope))}


def _granite(file: Metadata, model_type: str) -> Settings:
    if model_type == "granite" and not file.get_bool("rope.scaling.finetuned", True):
        raise file.error("a Granite without rope is not supported")
    # Granite 4's feed_forward_length is that of experts, which a dense model lacks.
    size = file.width_of("ffn_down_exps.weight") or file.width_of("ffn_down.weight")
    return {"model_type": model_type, "intermediate_size": size or None} | file.rename(
        num_local_experts="expert_count",
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )


def _qwen_moe(file: Metadata, model_type: str) -> Settings:
    return {
        "model_type": model_type,
        "num_experts": file.get_positive_int("expert_count"),
        "norm_topk_prob": file.get_bool("expert_weights_norm", model_type != "qwen2_moe"),
        "mlp_only_layers": file.layers_with("ffn_down.weight"),
        "shared_expert_intermediate_size": file.width_of("ffn_down_shexp.weight") or None,
        "qkv_bias": file.has_bias("attn_q", "attn_qkv"),
    }


def _qwen_delta_net(file: Metadata, model_type: str) -> Settings:
    num_value_heads = file.get_positive_int("ssm.time_step_rank")
    experts = {} if model_type == "qwen3_5_text" else _qwen_moe(file, model_type)
    return experts | {
        "model_type": model_type,
        "layer_types": _recurrent_types(file, "ssm_conv1d.weight", "linear_attention"),
        "norm_offset": 0,  # the converter has added it
        "linear_conv_kernel_dim": file.get_positive_int("ssm.conv_kernel"),
        "linear_num_key_heads": file.get_positive_int("ssm.group_count"),
        "linear_key_head_dim": file.get_positive_int("ssm.state_size"),
        "linear_num_value_heads": num_value_heads,
        "linear_value_head_dim": file.get_positive_int("ssm.inner_size") // num_value_heads,
        "linear_tiled_value_heads": model_type != "qwen3_next",
        "linear_fused_qkvz": bool(file.layers_with("ssm_in.weight")),
        "linear_fused_ba": bool(file.layers_with("ssm_ba.weight")),
    }


def _gemma(file: Metadata) -> Settings:
    return {
        "layer_types": _window_types(file, 6),
        "sliding_window": _window(file),
        "norm_offset": 0,  # the converter has added Gemma 3's
    } | file.rename(
        rope_local_base_freq="rope.freq_base_swa", final_logit_softcapping="final_logit_softcapping"
    )


def _gemma3(file: Metadata) -> Settings:
    # No key holds this, and only the 27B model has one that is not the size of a head.
    scalar = file.get_positive_int("attention.key_length")
    if file.num_layers == GEMMA3_27B_LAYERS:
        num_heads = file.get_positive_int("attention.head_count")
        scalar = file.get_positive_int("embedding_length") // num_heads
    return _gemma(file) | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _gemma4(file: Metadata) -> Settings:
    settings = _gemma(file)
    head_dims = {
        SLIDING: file.get_positive_int("attention.key_length_swa"),
        FULL: file.get_positive_int("attention.key_length"),
    }
    rope_dim = file.get_positive_int("rope.dimension_count_swa", head_dims[SLIDING])
    kv_heads = file.per_layer("attention.head_count_kv", int)
    mlp_sizes = file.per_layer("feed_forward_length", int) or [None]
    keys, values = file.layers_with("attn_k.weight"), file.layers_with("attn_v.weight")
    return settings | {
        "model_type": "gemma4_text",
        "per_layer_config": {
            str(index): {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads[index]}
            for index, kind in enumerate(settings["layer_types"])
        },
        "rope_parameters": {
            SLIDING: {"partial_rotary_factor": rope_dim / head_dims[SLIDING]},
            FULL: {"rope_theta": file.get_positive_float("rope.freq_base")},
        },
        "attention_k_eq_v": keys != values,
        "num_kv_shared_layers": file.get_non_negative_int("attention.shared_kv_layers"),
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "hidden_size_per_layer_input": file.get_non_negative_int(
            "embedding_length_per_layer_input"
        ),
        "enable_moe_block": bool(file.layers_with("ffn_gate_inp.weight")),
        **file.rename(num_experts="expert_count", top_k_experts="expert_used_count"),
    }


def _gpt_oss(file: Metadata) -> Settings:
    rope = file.rope_scaling()
    return _expert_sizes(file) | {
        "model_type": "gpt_oss",
        "layer_types": _window_types(file, 2),
        "sliding_window": _window(file),
        "rope_scaling": rope and {"truncate": False} | rope,  # older files leave that out
    }


def _lfm2(file: Metadata, model_type: str) -> Settings:
    return {
        "model_type": model_type,
        "layer_types": _recurrent_types(file, "shortconv.conv.weight", "conv"),
        "conv_L_cache": file.get_positive_int("shortconv.l_cache"),
        "conv_bias": file.has_bias("shortconv.conv"),
        "block_auto_adjust_ff_dim": False,  # the converter has adjusted it
        "use_expert_bias": file.has_bias("exp_probs_b"),
    } | file.rename(
        norm_eps="attention.layer_norm_rms_epsilon",
        num_experts="expert_count",
        num_dense_layers="leading_dense_block_count",
        routed_scaling_factor="expert_weights_scale",
        norm_topk_prob="expert_weights_norm",
    )


def _num_shared_experts(file: Metadata) -> int:
    return file.width_of("ffn_down_shexp.weight") // (file.width_of("ffn_down_exps.weight") or 1)


def _ernie(file: Metadata) -> Settings:
    settings: Settings = {"use_bias": file.has_bias("attn_output")}
    if not (moe_layers := file.layers_with("ffn_down_exps.weight")):
        return settings | {"model_type": "ernie4_5"}
    return settings | {
        "model_type": "ernie4_5_moe",
        "moe_num_experts": file.get_positive_int("expert_count"),
        "moe_k": file.get_positive_int("expert_used_count"),
        "moe_num_shared_experts": _num_shared_experts(file),
        "moe_layer_interval": file.get_positive_int("interleave_moe_layer_step", 1),
        "moe_layer_start_index": moe_layers[0],
        "moe_layer_end_index": moe_layers[-1],
    }


def _deepseek_experts(file: Metadata, is_v3: bool) -> Settings:
    num_experts = file.get_non_negative_int("expert_count")
    # Older files leave out the groups of V3 and R1, and of the large V2.
    groups = {(True, 256): (8, 4), (False, 160): (8, 3)}.get((is_v3, num_experts), (1, 1))
    num_groups = file.get_non_negative_int("expert_group_count", groups[0]) or 1
    v2_method = "group_limited_greedy" if num_groups > 1 else "greedy"
    return {
        "first_k_dense_replace": file.get_non_negative_int("leading_dense_block_count"),
        "n_routed_experts": num_experts,
        "n_shared_experts": _num_shared_experts(file),
        "routed_scaling_factor": file.get("expert_weights_scale", float, 0) or 1,
        "norm_topk_prob": file.get_bool("expert_weights_norm"),
        "topk_method": "noaux_tc" if is_v3 else v2_method,
        "n_group": num_groups,
        "topk_group": file.get_non_negative_int("expert_group_used_count", groups[1]) or 1,
    }


def _deepseek(file: Metadata) -> Settings:
    is_sigmoid = file.get("expert_gating_func", int, 0) == SIGMOID_GATING
    is_v3 = is_sigmoid or file.has_bias("exp_probs_b")
    if not is_v3 and file.get_bool("expert_weights_norm"):
        raise file.error("expert_weights_norm is supported only with sigmoid gating")
    if file.has("attention.temperature_scale"):
        raise file.error("attention.temperature_scale is not supported")
    suffix = "_mla" if file.has("attention.key_length_mla") else ""
    rope_dim = file.get_positive_int("rope.dimension_count")
    return _deepseek_experts(file, is_v3) | {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        "partial_rotary_factor": 1,
        "q_lora_rank": file.get_non_negative_int("attention.q_lora_rank"),
        "kv_lora_rank": file.get_positive_int("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": file.get_positive_int(f"attention.key_length{suffix}") - rope_dim,
        "v_head_dim": file.get_positive_int(f"attention.value_length{suffix}"),
    }


def _glm_moe(file: Metadata) -> Settings:
    return _deepseek_experts(file, is_v3=True) | {
        "model_type": "glm4_moe",
        "attention_bias": file.has_bias("attn_q", "attn_qkv"),
        "use_qk_norm": bool(file.layers_with("attn_q_norm.weight")),
    }


# Maps general.architecture to the function that gives its family's own settings.
# For text, M-RoPE's three positions are equal, so a Qwen VL model is its text family.
ARCHITECTURES: dict[str, Callable[[Metadata], Settings]] = {
    "deepseek2": _deepseek,
    "ernie4_5": _ernie,
    "ernie4_5-moe": _ernie,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm4moe": _glm_moe,
    "gpt-oss": _gpt_oss,
    "granite": partial(_granite, model_type="granite"),
    "granitemoe": partial(_granite, model_type="granitemoe"),
    "lfm2": partial(_lfm2, model_type="lfm2"),
    "lfm2moe": partial(_lfm2, model_type="lfm2_moe"),
    "llama": _llama,
    "mistral3": _mistral3,
    "phi3": lambda file: {"model_type": "phi3", "sliding_window": _window(file)},
    "qwen2": lambda _: {"model_type": "qwen2"},
    "qwen2moe": partial(_qwen_moe, model_type="qwen2_moe"),
    "qwen2vl": lambda _: {"model_type": "qwen2"},
    "qwen3": lambda _: {"model_type": "qwen3"},
    "qwen35": partial(_qwen_delta_net, model_type="qwen3_5_text"),
    "qwen35moe": partial(_qwen_delta_net, model_type="qwen3_5_moe_text"),
    "qwen3moe": partial(_qwen_moe, model_type="qwen3_moe"),
    "qwen3next": partial(_qwen_delta_net, model_type="qwen3_next"),
    "qwen3vl": lambda _: {"model_type": "qwen3"},
    "qwen3vlmoe": partial(_qwen_moe, model_type="qwen3_moe"),
    "smollm3": _smollm3,
}
