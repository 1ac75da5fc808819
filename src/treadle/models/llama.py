"""Defines Llama, whose layout other models share, such as SmolLM2."""

from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.decoder import Decoder
from treadle.layers.mlp import GatedMLP
from treadle.layers.scope import Scope


def build(config: Config) -> Decoder:
    """Build a Llama model: grouped-query attention and a gated MLP, with optional biases."""
    config = config.with_defaults(max_position_embeddings=2048)
    bias = config.get_bool("attention_bias")

    def build_layer(scope: Scope, index: int) -> tuple[Attention, GatedMLP]:
        attention = Attention(config, scope, index, qkv_bias=bias, output_bias=bias)
        return attention, GatedMLP(config, scope / "mlp", bias=config.get_bool("mlp_bias"))

    return Decoder(config, build_layer)
