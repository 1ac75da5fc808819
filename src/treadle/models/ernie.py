"""ERNIE-4.5, dense and MoE: rope on adjacent pairs, and a bias on the choice of experts."""

from functools import partial

from treadle.backends.ops import Routing
from treadle.backends.weights import Split, TensorSlice, Vector
from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.base import Layer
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


def build(config: Config) -> Decoder:
    sparse = config.get("model_type", str) == "ernie4_5_moe"
    own = {"num_key_value_heads": 4} if sparse else {"num_key_value_heads": 2, "head_dim": 128}
    config = config.with_defaults(**DEFAULTS, **own)
    bias = config.flag("use_bias")

    def layer(scope: Scope, index: int, sparse: bool = sparse) -> tuple[Attention, Layer]:
        attention = Attention(
            config, scope, index, qkv_bias=bias, output_bias=bias, adjacent_rope=True
        )
        if sparse and _has_experts(config, index):
            return attention, _experts(config, scope / "mlp", bias)
        return attention, GatedMLP(config, scope / "mlp", bias=bias)

    names = ("mtp_block.0", "mtp_emb_norm.0", "mtp_hidden_norm.0", "mtp_linear_proj.0", "norm")
    mtp_spec = MTPSpec(partial(layer, sparse=False), *(f"model.{name}" for name in names))
    return Decoder(config, layer, mtp_spec=mtp_spec)


def _has_experts(config: Config, index: int) -> bool:
    first, last = (
        config.count("moe_layer_start_index", 1),
        config.get("moe_layer_end_index", int, -1),
    )
    in_range = first <= index and (last == -1 or index <= last)
    return in_range and (index + 1) % config.size("moe_layer_interval", 1) == 0


def _experts(config: Config, scope: Scope, mlp_bias: bool) -> MixtureOfExperts:
    count = config.size("moe_num_experts", 64, maximum=MAX_EXPERTS)
    top_k, floor = (
        config.size("moe_k", min(6, count), maximum=count),
        config.number("moe_norm_min", 1e-12),
    )
    bias = TensorSlice(f"{scope.prefix}moe_statics.e_score_correction_bias", (1, count), 0, 1)
    width = config.count("moe_num_shared_experts", 2) * config.size("moe_intermediate_size")
    return MixtureOfExperts(
        *declare_experts(config, scope, count),
        Routing(top_k, min_weight_sum=floor),
        scope.declare(Vector((bias,), Split.REPLICATED)),
        GatedMLP(config, scope / "shared_experts", width, bias=mlp_bias) if width else None,
    )
