"""Granite MoE: experts stacked in two tensors, and four multipliers."""

from treadle.backends.ops import Routing
from treadle.backends.weights import TensorSlice
from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.decoder import Decoder
from treadle.layers.moe import MAX_EXPERTS, MixtureOfExperts, Stacks, declare_router, declare_stacks
from treadle.layers.scope import Scope


def build(config: Config) -> Decoder:
    config = config.with_defaults(max_position_embeddings=2048)
    bias, scale = config.flag("attention_bias"), config.number("attention_multiplier", 1)

    def layer(scope: Scope, index: int) -> tuple[Attention, MixtureOfExperts]:
        attention = Attention(config, scope, index, qkv_bias=bias, output_bias=bias, scale=scale)
        return attention, _experts(config, scope / "block_sparse_moe")

    return Decoder(
        config,
        layer,
        embedding_scale=config.number("embedding_multiplier", 1),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def _experts(config: Config, scope: Scope) -> MixtureOfExperts:
    hidden, width = config.size("hidden_size"), config.size("intermediate_size")
    count = config.size("num_local_experts", 8, maximum=MAX_EXPERTS)

    def stacked(module: str, parts: int, outputs: int, inputs: int) -> Stacks:
        name, shape = f"{scope.prefix}{module}.weight", (count, parts * outputs, inputs)
        return [
            tuple(
                TensorSlice(name, shape, (expert * parts + i) * outputs, outputs)
                for i in range(parts)
            )
            for expert in range(count)
        ]

    gate_up, down = (
        stacked("input_linear", 2, width, hidden),
        stacked("output_linear", 1, hidden, width),
    )
    return MixtureOfExperts(
        declare_router(config, scope, "router.layer", count),
        *declare_stacks(scope, gate_up, down),
        Routing(config.size("num_experts_per_tok", min(2, count), maximum=count)),
    )
