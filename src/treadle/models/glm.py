"""Defines GLM-4.5 and later, which have DeepSeek-V3's experts and either kind of attention."""

from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.decoder import Decoder
from treadle.layers.scope import Scope
from treadle.models import deepseek

DEFAULTS = {"rms_norm_eps": 1e-5, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
MOE_DEFAULTS = {
    "max_position_embeddings": 131_072,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "routed_scaling_factor": 1.0,
}
LITE_DEFAULTS = {
    "max_position_embeddings": 202_752,
    "routed_scaling_factor": 1.8,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
}


def build(config: Config) -> Decoder:
    """Build a glm4_moe model, which has grouped-query attention with rope on half of each head."""
    config = config.with_defaults(**DEFAULTS, **MOE_DEFAULTS)
    bias, qk_norm = config.get_bool("attention_bias"), config.get_bool("use_qk_norm")

    def build_attention(config: Config, scope: Scope, index: int) -> Attention:
        return Attention(config, scope, index, qkv_bias=bias, qk_norm=qk_norm, partial_rope=True)

    return deepseek.build(config, build_attention)


def build_lite(config: Config) -> Decoder:
    """Build a glm4_moe_lite model, such as GLM-4.7-Flash, which has latent attention."""
    if kinds := config.get("mlp_layer_types", list[str], []):
        if kinds != sorted(kinds):
            raise config.error("mlp_layer_types must have its dense layers first")
        config = config.with_overrides({"first_k_dense_replace": kinds.count("dense")})
    return deepseek.build(config.with_defaults(**DEFAULTS, **LITE_DEFAULTS))
