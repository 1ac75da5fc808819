"""Defines Qwen2-MoE and Qwen3-MoE, which add experts to their dense families' attention."""

from treadle.backends.ops import Ops, Routing, T
from treadle.backends.weights import Activation
from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.base import FeedForward
from treadle.layers.decoder import Decoder
from treadle.layers.mlp import GatedMLP
from treadle.layers.moe import (
    MAX_EXPERTS,
    MixtureOfExperts,
    declare_experts,
    declare_router,
)
from treadle.layers.scope import Scope
from treadle.layers.vision import BuildTower
from treadle.models.qwen2 import layer_sliding_window

DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096}


def build_qwen2(config: Config) -> Decoder:
    """Build a Qwen2-MoE model, in which each mixture of experts also has a shared expert."""
    num_layers = config.get_positive_int("num_hidden_layers")
    max_window_layers = config.get_non_negative_int("max_window_layers", 28)
    layer_types = [
        "full_attention" if index % 2 else "sliding_attention"
        for index in range(min(num_layers, max_window_layers))
    ]
    config = config.with_defaults(**DEFAULTS, num_key_value_heads=16, layer_types=layer_types)
    bias = config.get_bool("qkv_bias", True)

    def build_layer(scope: Scope, index: int) -> tuple[Attention, FeedForward]:
        window = layer_sliding_window(config, index)
        attention = Attention(config, scope, index, qkv_bias=bias, window=window)
        return attention, build_mlp(config, scope / "mlp", index, has_shared_expert=True)

    return Decoder(config, build_layer)


def build_qwen3(config: Config, build_vision: BuildTower | None = None) -> Decoder:
    """Build a Qwen3-MoE model, which normalises query and key heads and has no shared expert."""
    config = config.with_defaults(**DEFAULTS, num_key_value_heads=4)
    bias = config.get_bool("attention_bias")
    is_sliding = config.get_bool("use_sliding_window") and config.has("sliding_window")
    window = config.get_positive_int("sliding_window") if is_sliding else None

    def build_layer(scope: Scope, index: int) -> tuple[Attention, FeedForward]:
        attention = Attention(
            config, scope, index, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window
        )
        return attention, build_mlp(config, scope / "mlp", index, has_shared_expert=False)

    return Decoder(config, build_layer, build_vision=build_vision)


def build_mlp(config: Config, scope: Scope, index: int, *, has_shared_expert: bool) -> FeedForward:
    """Build a layer's mixture of experts, or a gated MLP if the config makes that layer dense."""
    dense_layers = config.get("mlp_only_layers", list[int], [])
    if index in dense_layers or (index + 1) % config.get_positive_int("decoder_sparse_step", 1):
        return GatedMLP(config, scope)
    key = "num_local_experts" if config.has("num_local_experts") else "num_experts"
    num_experts = config.get_positive_int(key, maximum=MAX_EXPERTS)
    top_k = config.get_positive_int("num_experts_per_tok", maximum=num_experts)
    return MixtureOfExperts(
        *declare_experts(config, scope, num_experts),
        Routing(top_k, renormalize=config.get_bool("norm_topk_prob")),
        shared_experts=SharedExpert(config, scope) if has_shared_expert else None,
    )


class SharedExpert:
    """Computes an MLP that every token takes, times a sigmoid gate."""

    def __init__(self, config: Config, scope: Scope) -> None:
        self.gate = declare_router(config, scope, "shared_expert_gate", 1)
        intermediate_size = config.get_positive_int("shared_expert_intermediate_size")
        self.mlp = GatedMLP(config, scope / "shared_expert", intermediate_size)

    def __call__(self, ops: Ops[T], x: T) -> T:
        gates = ops.activate(ops.linear(x, self.gate), Activation.SIGMOID)
        return ops.multiply(self.mlp(ops, x), gates)
