"""Translates the names of a checkpoint's tensors into those that a GGUF file has."""

import re
from functools import cache
from typing import NamedTuple

# GGUF's name for each of a checkpoint's modules: first those outside the layers.
MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.embedding_norm": "token_embd_norm",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "lm_head": "output",
}
MLP_MODULES = {
    f"{parent}{module}": f"ffn_{part}{suffix}"
    for part, numbered in {"gate": "w1", "down": "w2", "up": "w3"}.items()
    for module in (f"{part}_proj", numbered)
    for parent, suffix in {
        "": "",
        "experts.": "_exps",
        "shared_expert.": "_shexp",
        "shared_experts.": "_shexp",
    }.items()
} | {
    "gate_up_proj": "ffn_up",
    "gate": "ffn_gate_inp",
    "router": "ffn_gate_inp",
    "router.layer": "ffn_gate_inp",
    "router.proj": "ffn_gate_inp",
    "shared_expert_gate": "ffn_gate_inp_shexp",
    "input_linear": "ffn_gate_up_exps",
    "output_linear": "ffn_down_exps",
}
LAYER_MODULES = MLP_MODULES | {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "self_attn.qkv_proj": "attn_qkv",
    # Qwen's Gated DeltaNet
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    # Gemma
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    # LFM2
    "operator_norm": "attn_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    # Multi-token prediction, in DeepSeek's names and then in Qwen's
    "eh_proj": "nextn.eh_proj",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "shared_head.norm": "nextn.shared_head_norm",
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}
# The module and suffix of each of a layer's tensors that is neither a weight nor a bias.
LAYER_TENSORS = {
    "gate.e_score_correction_bias": ("exp_probs_b", ".bias"),
    "moe_statics.e_score_correction_bias": ("exp_probs_b", ".bias"),
    "expert_bias": ("exp_probs_b", ".bias"),
    "self_attn.sinks": ("attn_sinks", ".weight"),
    "linear_attn.A_log": ("ssm_a", ""),
    "linear_attn.dt_bias": ("ssm_dt", ".bias"),
    "layer_scalar": ("layer_output_scale", ".weight"),
    "router.scale": ("ffn_gate_inp", ".scale"),
    "router.per_expert_scale": ("ffn_down_exps", ".scale"),
}
# These keep post_attention_layernorm under its own name, where the others call it ffn_norm.
POST_NORM_ARCHITECTURES = frozenset(
    {"gemma3", "gemma4", "glm4moe", "gpt-oss", "qwen35", "qwen35moe", "qwen3next"}
)
LAYER_TENSOR = re.compile(
    r"(?:model\.layers\.(\d+)|mtp(?:\.layers\.0)?)\."
    r"(?:(?:mlp|block_sparse_moe|feed_forward)\.)?(?:(experts\.)(\d+)\.)?(.+)"
)


class GgufName(NamedTuple):
    """Holds the parts of a tensor's name in a GGUF file, and which of its experts is meant."""

    prefix: str
    module: str
    suffix: str
    expert: int | None = None

    def __str__(self) -> str:
        return self.of(self.module)

    def of(self, module: str) -> str:
        """Return the name of the same tensor in another module of the layer."""
        return f"{self.prefix}{module}{self.suffix}"


@cache
def translate_name(name: str, architecture: str, num_layers: int) -> GgufName:
    """Return a tensor's name in GGUF, where a multi-token-prediction layer follows the others."""
    if not (match := LAYER_TENSOR.fullmatch(name)):
        module, _, suffix = name.rpartition(".")
        return GgufName("", MODULES.get(module, module), f".{suffix}")
    layer, parent, expert, path = match.groups("")
    prefix = f"blk.{layer or num_layers}."
    if path in LAYER_TENSORS:
        return GgufName(prefix, *LAYER_TENSORS[path])
    module, _, suffix = (parent + path).rpartition(".")
    if module == "post_attention_layernorm" and architecture in POST_NORM_ARCHITECTURES:
        module = "post_attention_norm"
    module = LAYER_MODULES.get(module, module)
    return GgufName(prefix, module, f".{suffix}", int(expert) if expert else None)
