"""Defines gpt-oss, which has attention sinks, short sliding windows, and biases throughout."""

from treadle.backends.ops import Routing
from treadle.backends.weights import Activation, Split
from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.decoder import Decoder, layer_types
from treadle.layers.moe import (
    MAX_EXPERTS,
    MixtureOfExperts,
    declare_expert_biases,
    declare_expert_mlps,
    declare_router,
)
from treadle.layers.scope import Scope

LAYER_TYPES = ("sliding_attention", "full_attention")
ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "rope_parameters": ROPE,
}


def build(config: Config) -> Decoder:
    """Build a gpt-oss model, in which every other layer has a window."""
    config = config.with_defaults(**DEFAULTS)
    for key, value in {"swiglu_limit": 7, "swiglu_alpha": 1.702}.items():
        if config.get(key, float, value) != value:
            raise config.error(f"{key} must be {value}")
    types = layer_types(config, LAYER_TYPES, lambda index: LAYER_TYPES[index % 2])
    bias = config.get_bool("attention_bias", True)

    def build_layer(scope: Scope, index: int) -> tuple[Attention, MixtureOfExperts]:
        is_sliding = types[index] == "sliding_attention"
        attention = Attention(
            config,
            scope,
            index,
            qkv_bias=bias,
            output_bias=bias,
            window=config.get_positive_int("sliding_window") if is_sliding else None,
            frees_window=True,
            has_sinks=True,
        )
        return attention, _build_moe(config, scope / "mlp")

    return Decoder(config, build_layer)


def _build_moe(config: Config, scope: Scope) -> MixtureOfExperts:
    num_experts = config.get_positive_int("num_local_experts", 128, maximum=MAX_EXPERTS)
    experts = [scope / "experts" / expert for expert in range(num_experts)]
    size = config.get_positive_int("intermediate_size")
    gate_up, down = declare_expert_mlps(config, experts, size, Activation.CLAMPED_SWIGLU)
    return MixtureOfExperts(
        declare_router(config, scope, "router", num_experts),
        gate_up,
        down,
        Routing(
            config.get_positive_int("num_experts_per_tok", min(4, num_experts), maximum=num_experts)
        ),
        router_bias=scope.declare_vector({"router": num_experts}, "bias", Split.REPLICATED),
        expert_biases=declare_expert_biases(scope, gate_up, down),
    )
