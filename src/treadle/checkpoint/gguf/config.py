"""Translates a GGUF file's metadata into the config.json that its model came with."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.checkpoint.config import Config
from treadle.checkpoint.gguf.repository import GgufRepository

Settings = dict[str, Any]

# Each key of config.json, with the GGUF key that follows the architecture's name.
REQUIRED_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
}
OPTIONAL_KEYS = {
    "intermediate_size": "feed_forward_length",
    "num_experts_per_tok": "expert_used_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}
YARN_KEYS = {
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
SIGMOID_GATING = 2


class _Metadata(Config):
    """Holds the keys under one prefix of a file's metadata, and looks into its tensors."""

    def __init__(self, repository: GgufRepository, prefix: str) -> None:
        values = repository.header.metadata.items()
        super().__init__(
            {key.removeprefix(prefix): value for key, value in values if key.startswith(prefix)},
            f"{repository.files[0].name}, in {prefix}*",
        )
        self.repository = repository
        self.tensors = repository.header.tensors

    def rename(self, **keys: str) -> Settings:
        """Return the value of each of the keys that is present, under its keyword."""
        return {name: self.get(key, Any) for name, key in keys.items() if self.has(key)}

    def layers_with(self, suffix: str) -> list[int]:
        """Return the indices of the layers that have this tensor, in order."""
        pattern = re.compile(rf"blk\.(\d{{1,4}})\.{re.escape(suffix)}")
        return sorted(int(match[1]) for match in map(pattern.fullmatch, self.tensors) if match)

    def width_of(self, suffix: str) -> int:
        """Return the number of inputs of a tensor, in the first layer that has it, or else 0."""
        layers = self.layers_with(suffix)
        return self.tensors[f"blk.{layers[0]}.{suffix}"].shape[-1] if layers else 0


def model_config(repository: GgufRepository) -> Config:
    """Return the model's config. Raises LoadError if its architecture is not supported."""
    general = Config(repository.header.metadata, repository.files[0].name)
    architecture = general.get("general.architecture", str)
    if architecture not in ARCHITECTURES:
        raise general.error(
            f"the architecture {architecture!r:.100} is not supported. "
            f"From GGUF files, Treadle runs {', '.join(ARCHITECTURES)}"
        )
    if any(key.startswith("prism.hadamard.") for key in general.keys):
        raise general.error("its prism.hadamard keys ask for a transform that Treadle lacks")
    if "token_embd.weight" not in repository.header.tensors:
        raise general.error("it has no token_embd.weight, so it is not a whole model")
    file = _Metadata(repository, f"{architecture}.")
    if not file.get_bool("attention.causal", True) or file.get("pooling_type", int, 0) > 0:
        raise general.error("it is an embedding model, which does not generate text")
    settings = {name: file.get_positive_int(key) for name, key in REQUIRED_KEYS.items()}
    num_heads, num_mtp_layers = (
        settings["num_attention_heads"],
        file.get_non_negative_int("nextn_predict_layers"),
    )
    head_dim = file.get_positive_int(
        "attention.key_length", settings["hidden_size"] // num_heads or 1
    )
    common: Settings = {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": file.get_positive_int("block_count") - num_mtp_layers,
        "num_nextn_predict_layers": num_mtp_layers,
        "num_key_value_heads": file.get_positive_int("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "partial_rotary_factor": file.get_positive_int("rope.dimension_count", head_dim) / head_dim,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": bool(file.layers_with("attn_output.bias")),
        "mlp_bias": bool(file.layers_with("ffn_down.bias")),
        "moe_intermediate_size": file.width_of("ffn_down_exps.weight") or None,
        "rope_scaling": _rope_scaling(file),
    }
    common |= settings | file.rename(**OPTIONAL_KEYS)
    return Config(common | ARCHITECTURES[architecture](file), repository.files[0].name)


def generation_config(repository: GgufRepository) -> Config:
    """Return the file's sampling defaults, as generation_config.json has them."""
    sampling = _Metadata(repository, "general.sampling.").rename(**SAMPLING_KEYS)
    return Config(sampling, repository.files[0].name)


def _rope_scaling(file: _Metadata) -> Settings | None:
    """Return the rope scaling. Llama 3's is a tensor with a divisor for each frequency."""
    factor = file.get("rope.scaling.factor", float, file.get("rope.scale_linear", float, 0))
    rope_type = file.get("rope.scaling.type", str, "linear" if factor else "none")
    if tensor := file.tensors.get("rope_freqs.weight"):
        if tensor.type.name != "F32" or tensor.num_bytes > 1 << 16 or rope_type != "none":
            raise file.error("rope_freqs must be a short F32 vector, with no other rope scaling")
        data = file.repository.files[tensor.file_index].read(tensor.offset, tensor.num_bytes)
        return {"rope_type": "divisors", "divisors": np.frombuffer(data, np.float32).tolist()}
    if rope_type == "none":
        return None
    yarn = file.rename(**{name: f"rope.scaling.{key}" for name, key in YARN_KEYS.items()})
    if log_multiplier := file.get("rope.scaling.yarn_log_multiplier", float, 0):
        yarn |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * log_multiplier, 6))
    return {"rope_type": rope_type, "factor": factor or 1} | yarn


def _llama(file: _Metadata) -> Settings:
    if file.get_non_negative_int("expert_count"):
        raise file.error("a Llama with experts, such as Mixtral, is not supported")
    window = file.get_non_negative_int("attention.sliding_window")
    return (
        {"model_type": "mistral", "sliding_window": window} if window else {"model_type": "llama"}
    )


def _granite_moe(file: _Metadata) -> Settings:
    return {"model_type": "granitemoe"} | file.rename(
        num_local_experts="expert_count",
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )


def _qwen_moe(file: _Metadata, model_type: str) -> Settings:
    return {
        "model_type": model_type,
        "num_experts": file.get_positive_int("expert_count"),
        "norm_topk_prob": file.get_bool("expert_weights_norm", model_type == "qwen3_moe"),
        "mlp_only_layers": file.layers_with("ffn_down.weight"),
        "shared_expert_intermediate_size": file.width_of("ffn_down_shexp.weight") or None,
        "qkv_bias": bool(file.layers_with("attn_q.bias") or file.layers_with("attn_qkv.bias")),
    }


def _num_shared_experts(file: _Metadata) -> int:
    return file.width_of("ffn_down_shexp.weight") // (file.width_of("ffn_down_exps.weight") or 1)


def _ernie(file: _Metadata) -> Settings:
    settings: Settings = {"use_bias": bool(file.layers_with("attn_output.bias"))}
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


def _deepseek(file: _Metadata) -> Settings:
    is_v3 = file.get("expert_gating_func", int, 0) == SIGMOID_GATING or bool(
        file.layers_with("exp_probs_b.bias")
    )
    if not is_v3 and file.get_bool("expert_weights_norm"):
        raise file.error("expert_weights_norm is supported only with sigmoid gating")
    if file.has("attention.temperature_scale"):
        raise file.error("attention.temperature_scale is not supported")
    num_experts = file.get_non_negative_int("expert_count")
    # Older files leave out the groups of V3 and R1, and of the large V2.
    groups = {(True, 256): (8, 4), (False, 160): (8, 3)}.get((is_v3, num_experts), (1, 1))
    num_groups = file.get_non_negative_int("expert_group_count", groups[0]) or 1
    v2_method = "group_limited_greedy" if num_groups > 1 else "greedy"
    suffix = "_mla" if file.has("attention.key_length_mla") else ""
    rope_dim = file.get_positive_int("rope.dimension_count")
    return {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        "partial_rotary_factor": 1,
        "q_lora_rank": file.get_non_negative_int("attention.q_lora_rank"),
        "kv_lora_rank": file.get_positive_int("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": file.get_positive_int(f"attention.key_length{suffix}") - rope_dim,
        "v_head_dim": file.get_positive_int(f"attention.value_length{suffix}"),
        "first_k_dense_replace": file.get_non_negative_int("leading_dense_block_count"),
        "n_routed_experts": num_experts,
        "n_shared_experts": _num_shared_experts(file),
        "routed_scaling_factor": file.get("expert_weights_scale", float, 0) or 1,
        "norm_topk_prob": file.get_bool("expert_weights_norm"),
        "topk_method": "noaux_tc" if is_v3 else v2_method,
        "n_group": num_groups,
        "topk_group": file.get_non_negative_int("expert_group_used_count", groups[1]) or 1,
    }


# Maps general.architecture to the function that gives its family's own settings.
ARCHITECTURES: dict[str, Callable[[_Metadata], Settings]] = {
    "deepseek2": _deepseek,
    "ernie4_5": _ernie,
    "ernie4_5-moe": _ernie,
    "granitemoe": _granite_moe,
    "llama": _llama,
    "qwen2": lambda _: {"model_type": "qwen2"},
    "qwen2moe": lambda file: _qwen_moe(file, "qwen2_moe"),
    "qwen2vl": lambda _: {"model_type": "qwen2"},  # for text, its three positions are equal
    "qwen3": lambda _: {"model_type": "qwen3"},
    "qwen3moe": lambda file: _qwen_moe(file, "qwen3_moe"),
}
