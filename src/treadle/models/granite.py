"""Defines Granite, dense or with experts, which is Llama with four multipliers."""

from treadle.backends.ops import Routing
from treadle.backends.weights import TensorSlice
from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.base import FeedForward
from treadle.layers.decoder import Decoder, layer_types
from treadle.layers.mlp import GatedMLP
from treadle.layers.moe import (
    MAX_EXPERTS,
    ExpertSlices,
    MixtureOfExperts,
    declare_expert_slices,
    declare_router,
)
from treadle.layers.scope import Scope

SHARED_MLP_NAMES = {
    "gate_proj": "input_linear",
    "up_proj": "input_linear",
    "down_proj": "output_linear",
}


def build(config: Config) -> Decoder:
    """Build a Granite model, with scaled embeddings, attention, residuals and logits."""
    config = config.with_defaults(max_position_embeddings=2048)
    bias = config.get_bool("attention_bias")
    scale = config.get_positive_float("attention_multiplier", 1)
    family, has_rope = config.get("model_type", str), True
    if family == "granitemoehybrid":
        layer_types(config, ("attention", "full_attention"), lambda _: "mamba")
        if config.get_non_negative_int("num_local_experts", 8):
            raise config.error("Granite 4 is supported only without experts")
        has_rope = config.get("position_embedding_type", str, "") == "rope"

    def build_layer(scope: Scope, index: int) -> tuple[Attention, FeedForward]:
        attention = Attention(
            config, scope, index, qkv_bias=bias, output_bias=bias, has_rope=has_rope, scale=scale
        )
        if family == "granite":
            return attention, GatedMLP(config, scope / "mlp", bias=config.get_bool("mlp_bias"))
        if family == "granitemoe":
            return attention, _build_moe(config, scope / "block_sparse_moe")
        size = config.get_positive_int("shared_intermediate_size", 1024)
        return attention, GatedMLP(config, scope.renamed(SHARED_MLP_NAMES) / "shared_mlp", size)

    return Decoder(
        config,
        build_layer,
        embedding_scale=config.get_positive_float("embedding_multiplier", 1),
        residual_scale=config.get_positive_float("residual_multiplier", 1),
        logit_scale=1 / config.get_positive_float("logits_scaling", 1),
    )


def _build_moe(config: Config, scope: Scope) -> MixtureOfExperts:
    """Build one layer's experts, which the checkpoint stacks in two 3-D tensors."""
    hidden_size = config.get_positive_int("hidden_size")
    intermediate_size = config.get_positive_int("intermediate_size")
    num_experts = config.get_positive_int("num_local_experts", 8, maximum=MAX_EXPERTS)

    def slice_experts(
        module: str, num_parts: int, output_size: int, input_size: int
    ) -> ExpertSlices:
        """Cut a module's [expert, num_parts * output_size, input_size] tensor into its parts."""
        name = f"{scope.prefix}{module}.weight"
        shape = num_experts, num_parts * output_size, input_size
        return [
            tuple(
                TensorSlice(name, shape, (expert * num_parts + part) * output_size, output_size)
                for part in range(num_parts)
            )
            for expert in range(num_experts)
        ]

    gate_up = slice_experts("input_linear", 2, intermediate_size, hidden_size)
    down = slice_experts("output_linear", 1, hidden_size, intermediate_size)
    return MixtureOfExperts(
        declare_router(config, scope, "router.layer", num_experts),
        *declare_expert_slices(scope, gate_up, down),
        Routing(
            config.get_positive_int("num_experts_per_tok", min(2, num_experts), maximum=num_experts)
        ),
    )
