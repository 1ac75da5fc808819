"""Defines Qwen3, which normalises each query and key head."""

from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.decoder import Decoder
from treadle.layers.mlp import GatedMLP
from treadle.layers.scope import Scope
from treadle.layers.vision import BuildTower
from treadle.models.qwen2 import DEFAULTS, layer_sliding_window


def build(config: Config, build_vision: BuildTower | None = None) -> Decoder:
    """Build a dense Qwen3 model, with Qwen2's defaults and sliding windows."""
    config = config.with_defaults(**DEFAULTS, head_dim=128)
    bias = config.get_bool("attention_bias")

    def build_layer(scope: Scope, index: int) -> tuple[Attention, GatedMLP]:
        window = layer_sliding_window(config, index)
        attention = Attention(
            config, scope, index, qkv_bias=bias, output_bias=bias, qk_norm=True, window=window
        )
        return attention, GatedMLP(config, scope / "mlp")

    return Decoder(config, build_layer, build_vision=build_vision)
