"""Defines Mistral, which is Llama with an optional sliding window."""

from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.decoder import Decoder
from treadle.layers.mlp import GatedMLP
from treadle.layers.scope import Scope


def build(config: Config) -> Decoder:
    """Build a Mistral model, in which any sliding window applies to every layer."""
    config = config.with_defaults(
        max_position_embeddings=131_072, num_key_value_heads=8, sliding_window=4096
    )
    window = config.get_positive_int("sliding_window") if config.has("sliding_window") else None

    def build_layer(scope: Scope, index: int) -> tuple[Attention, GatedMLP]:
        return Attention(config, scope, index, window=window), GatedMLP(config, scope / "mlp")

    return Decoder(config, build_layer)
