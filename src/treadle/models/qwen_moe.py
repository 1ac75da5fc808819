"""Qwen2-MoE and Qwen3-MoE: their dense families' attention, with experts."""

from treadle.backends.ops import Routing
from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.base import Layer
from treadle.layers.decoder import Decoder
from treadle.layers.mlp import GatedMLP
from treadle.layers.moe import (
    MAX_EXPERTS,
    MixtureOfExperts,
    declare_experts,
    declare_mlps,
    declare_router,
)
from treadle.layers.scope import Scope
from treadle.models.qwen2 import layer_window

DEFAULTS = {"max_position_embeddings": 32_768, "sliding_window": 4096}


def build_qwen2(config: Config) -> Decoder:
    layers, windowed = config.size("num_hidden_layers"), config.count("max_window_layers", 28)
    kinds = [
        "full_attention" if i % 2 else "sliding_attention" for i in range(min(layers, windowed))
    ]
    config = config.with_defaults(**DEFAULTS, num_key_value_heads=16, layer_types=kinds)
    bias = config.flag("qkv_bias", True)

    def layer(scope: Scope, index: int) -> tuple[Attention, Layer]:
        attention = Attention(
            config, scope, index, qkv_bias=bias, window=layer_window(config, index)
        )
        return attention, _mlp(config, scope / "mlp", index, shared=True)

    return Decoder(config, layer)


def build_qwen3(config: Config) -> Decoder:
    config = config.with_defaults(**DEFAULTS, num_key_value_heads=4)
    bias, slides = config.flag("attention_bias"), config.flag("use_sliding_window")
    window = config.size("sliding_window") if slides and config.has("sliding_window") else None

    def layer(scope: Scope, index: int) -> tuple[Attention, Layer]:
        attention = Attention(
            config, scope, index, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window
        )
        return attention, _mlp(config, scope / "mlp", index, shared=False)

    return Decoder(config, layer)


def _mlp(config: Config, scope: Scope, index: int, *, shared: bool) -> Layer:
    dense = config.get("mlp_only_layers", list[int], [])
    if index in dense or (index + 1) % config.size("decoder_sparse_step", 1):
        return GatedMLP(config, scope)
    key = "num_local_experts" if config.has("num_local_experts") else "num_experts"
    count = config.size(key, maximum=MAX_EXPERTS)
    top_k = config.size("num_experts_per_tok", maximum=count)
    return MixtureOfExperts(
        *declare_experts(config, scope, count),
        Routing(top_k, renormalize=config.flag("norm_topk_prob")),
        shared=_shared_expert(config, scope) if shared else None,
    )


def _shared_expert(config: Config, scope: Scope) -> MixtureOfExperts:
    """An MLP times a sigmoid gate is a mixture of one expert."""
    width = config.size("shared_expert_intermediate_size")
    return MixtureOfExperts(
        declare_router(config, scope, "shared_expert_gate", 1),
        *declare_mlps(config, [scope / "shared_expert"], width),
        Routing(1, sigmoid=True, renormalize=False),
    )
