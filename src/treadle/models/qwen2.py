"""Defines Qwen2 and Qwen2.5, which have biases on q, k and v, and per-layer sliding windows."""

from collections.abc import Callable

from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.decoder import Decoder
from treadle.layers.mlp import GatedMLP
from treadle.layers.scope import Scope
from treadle.layers.vision import VisionTower

DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}


def layer_sliding_window(config: Config, index: int) -> int | None:
    """Return a layer's sliding window in tokens, or None if it has full attention."""
    if not (config.get_bool("use_sliding_window") and config.has("sliding_window")):
        return None
    if config.has("layer_types"):
        layer_types = config.get("layer_types", list[str])
        is_sliding = index < len(layer_types) and layer_types[index] == "sliding_attention"
    else:
        is_sliding = index >= config.get("max_window_layers", int, 28)
    return config.get_positive_int("sliding_window") if is_sliding else None


def build(config: Config, build_vision: Callable[[Scope], VisionTower] | None = None) -> Decoder:
    """Build a Qwen2 model, with a vision tower if `build_vision` is passed."""
    config = config.with_defaults(**DEFAULTS)

    def build_layer(scope: Scope, index: int) -> tuple[Attention, GatedMLP]:
        window = layer_sliding_window(config, index)
        attention = Attention(config, scope, index, qkv_bias=True, window=window)
        return attention, GatedMLP(config, scope / "mlp")

    return Decoder(config, build_layer, build_vision=build_vision)
