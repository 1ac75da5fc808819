"""Defines LFM2, dense or with experts, in which most layers are short gated convolutions."""

from treadle.backends.ops import Routing
from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.base import AttentionLayer, FeedForward
from treadle.layers.decoder import Decoder, layer_types
from treadle.layers.mlp import GatedMLP
from treadle.layers.moe import MAX_EXPERTS, MixtureOfExperts, declare_experts
from treadle.layers.recurrent import ShortConv
from treadle.layers.scope import Scope
from treadle.models.mistral import MIXTRAL_PROJECTIONS

CONV, FULL = "conv", "full_attention"
DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
}
MODULE_NAMES = MIXTRAL_PROJECTIONS | {
    "model.norm": "model.embedding_norm",
    "input_layernorm": "operator_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "o_proj": "out_proj",
}


def build(config: Config) -> Decoder:
    """Build an LFM2 model."""
    is_moe = config.get("model_type", str) == "lfm2_moe"
    is_tied = config.get_bool("tie_embedding", config.get_bool("tie_word_embeddings", True))
    config = config.with_defaults(**DEFAULTS).with_overrides(
        {
            "rms_norm_eps": config.get_positive_float("norm_eps", 1e-5),
            "tie_word_embeddings": is_tied,
        }
    )
    full = config.get("full_attn_idxs", list[int]) if config.has("full_attn_idxs") else None
    types = layer_types(config, (CONV, FULL), lambda i: FULL if full is None or i in full else CONV)

    def build_layer(scope: Scope, index: int) -> tuple[AttentionLayer, FeedForward]:
        attention: AttentionLayer
        if types[index] == CONV:
            attention = ShortConv(config, scope)
        else:
            attention = Attention(config, scope, index, qk_norm=True)
        scope /= "feed_forward"
        if is_moe and index >= config.get_non_negative_int("num_dense_layers", 2):
            return attention, _build_moe(config, scope)
        return attention, GatedMLP(config, scope, 0 if is_moe else _dense_mlp_size(config))

    return Decoder(config, build_layer, module_names=MODULE_NAMES)


def _dense_mlp_size(config: Config) -> int:
    """Return the width of a dense model's MLPs, which by default is about 2/3 of the stated one."""
    size = config.get_positive_int(
        "block_ff_dim" if config.has("block_ff_dim") else "intermediate_size"
    )
    if not config.get_bool("block_auto_adjust_ff_dim", True):
        return size
    size = 2 * size // 3
    config = config.with_defaults(block_ffn_dim_multiplier=1)
    if not config.has("block_ffn_dim_multiplier"):
        return size
    unit = config.get_positive_int("block_multiple_of", 256)
    return -(-int(config.get_positive_float("block_ffn_dim_multiplier") * size) // unit) * unit


def _build_moe(config: Config, scope: Scope) -> MixtureOfExperts:
    num_experts = config.get_positive_int("num_experts", 32, maximum=MAX_EXPERTS)
    routing = Routing(
        config.get_positive_int("num_experts_per_tok", min(4, num_experts), maximum=num_experts),
        sigmoid=True,
        renormalize=config.get_bool("norm_topk_prob", True),
        scale=config.get_positive_float("routed_scaling_factor", 1),
    )
    has_bias = config.get_bool("use_expert_bias", True)
    bias = scope.declare_tensor("expert_bias", num_experts) if has_bias else None
    return MixtureOfExperts(*declare_experts(config, scope, num_experts), routing, bias)
