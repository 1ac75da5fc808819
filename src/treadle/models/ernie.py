"""Defines ERNIE-4.5, which has rope on adjacent pairs, and a bias on the choice of experts."""

from functools import partial

from treadle.backends.ops import Routing
from treadle.backends.weights import Split, TensorSlice, Vector
from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.base import FeedForward
from treadle.layers.decoder import Decoder, MTPSpec
from treadle.layers.mlp import GatedMLP
from treadle.layers.moe import MAX_EXPERTS, MixtureOfExperts, declare_experts
from treadle.layers.scope import Scope

DEFAULTS = {
    "max_position_embeddings": 131_072,
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
DENSE_DEFAULTS = {"num_key_value_heads": 2, "head_dim": 128}
MOE_DEFAULTS = {"num_key_value_heads": 4}


def build(config: Config) -> Decoder:
    """Build an ERNIE-4.5 model, dense or with experts as its model_type says."""
    is_moe = config.get("model_type", str) == "ernie4_5_moe"
    config = config.with_defaults(**DEFAULTS, **(MOE_DEFAULTS if is_moe else DENSE_DEFAULTS))
    bias = config.get_bool("use_bias")

    def build_layer(
        scope: Scope, index: int, is_moe: bool = is_moe
    ) -> tuple[Attention, FeedForward]:
        attention = Attention(
            config, scope, index, qkv_bias=bias, output_bias=bias, adjacent_rope=True
        )
        if is_moe and _is_moe_layer(config, index):
            return attention, _build_moe(config, scope / "mlp", bias)
        return attention, GatedMLP(config, scope / "mlp", bias=bias)

    mtp_spec = MTPSpec(
        partial(build_layer, is_moe=False),
        decoder_layer="model.mtp_block.0",
        embedding_norm="model.mtp_emb_norm.0",
        hidden_norm="model.mtp_hidden_norm.0",
        projection="model.mtp_linear_proj.0",
        final_norm="model.norm",
    )
    return Decoder(config, build_layer, mtp_spec=mtp_spec)


def _is_moe_layer(config: Config, index: int) -> bool:
    """Return whether the layer at this index has experts instead of a dense MLP."""
    start_index = config.get_non_negative_int("moe_layer_start_index", 1)
    end_index = config.get("moe_layer_end_index", int, -1)
    in_range = start_index <= index and (end_index == -1 or index <= end_index)
    return in_range and (index + 1) % config.get_positive_int("moe_layer_interval", 1) == 0


def _build_moe(config: Config, scope: Scope, mlp_bias: bool) -> MixtureOfExperts:
    """Build one layer's routed and shared experts."""
    num_experts = config.get_positive_int("moe_num_experts", 64, maximum=MAX_EXPERTS)
    top_k = config.get_positive_int("moe_k", min(6, num_experts), maximum=num_experts)
    min_weight_sum = config.get_positive_float("moe_norm_min", 1e-12)
    score_bias = TensorSlice(
        f"{scope.prefix}moe_statics.e_score_correction_bias", (1, num_experts), 0, 1
    )
    num_shared = config.get_non_negative_int("moe_num_shared_experts", 2)
    shared_size = num_shared * config.get_positive_int("moe_intermediate_size")
    return MixtureOfExperts(
        *declare_experts(config, scope, num_experts),
        Routing(top_k, min_weight_sum=min_weight_sum),
        scope.declare(Vector((score_bias,), Split.REPLICATED)),
        GatedMLP(config, scope / "shared_experts", shared_size, bias=mlp_bias)
        if shared_size
        else None,
    )
