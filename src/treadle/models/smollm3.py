"""Defines SmolLM3, which is Llama with no rope in every fourth layer."""

from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.decoder import Decoder, layer_types
from treadle.layers.mlp import GatedMLP
from treadle.layers.scope import Scope

SLIDING, FULL = "sliding_attention", "full_attention"
DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def build(config: Config) -> Decoder:
    """Build a SmolLM3 model. Despite its name, `no_rope_layers` has a 1 for a layer with rope."""
    config = config.with_defaults(**DEFAULTS)
    bias, period = (
        config.get_bool("attention_bias"),
        config.get_positive_int("no_rope_layer_interval", 4),
    )
    listed = config.get("no_rope_layers", list[int], [])
    has_window = config.get_bool("use_sliding_window") and config.has("sliding_window")

    def has_rope(index: int) -> bool:
        return bool(listed[index] if index < len(listed) else (index + 1) % period)

    types = layer_types(
        config, (SLIDING, FULL), lambda i: SLIDING if has_window and not has_rope(i) else FULL
    )

    def build_layer(scope: Scope, index: int) -> tuple[Attention, GatedMLP]:
        attention = Attention(
            config,
            scope,
            index,
            qkv_bias=bias,
            output_bias=bias,
            has_rope=has_rope(index),
            window=config.get_positive_int("sliding_window") if types[index] == SLIDING else None,
            frees_window=True,
        )
        return attention, GatedMLP(config, scope / "mlp", bias=config.get_bool("mlp_bias"))

    return Decoder(config, build_layer)
