"""Qwen2 and Qwen2.5: biases on q, k and v, and a window that only some layers may have."""

from collections.abc import Callable

from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.decoder import Decoder
from treadle.layers.mlp import GatedMLP
from treadle.layers.scope import Scope
from treadle.layers.vision import VisionTower

DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096}


def layer_window(config: Config, index: int) -> int | None:
    if not (config.flag("use_sliding_window") and config.has("sliding_window")):
        return None
    if config.has("layer_types"):
        slides = config.get("layer_types", list[str])[index : index + 1] == ["sliding_attention"]
    else:
        slides = index >= config.get("max_window_layers", int, 28)
    return config.size("sliding_window") if slides else None


def build(config: Config, build_vision: Callable[[Scope], VisionTower] | None = None) -> Decoder:
    config = config.with_defaults(**DEFAULTS)

    def layer(scope: Scope, index: int) -> tuple[Attention, GatedMLP]:
        window = layer_window(config, index)
        attention = Attention(config, scope, index, qkv_bias=True, window=window)
        return attention, GatedMLP(config, scope / "mlp")

    return Decoder(config, layer, build_vision=build_vision)
