"""Defines Phi-3 and Phi-4, which are Llama with fused projections and an optional LongRoPE."""

from treadle.checkpoint.config import Config
from treadle.layers.attention import Attention
from treadle.layers.decoder import Decoder
from treadle.layers.mlp import GatedMLP
from treadle.layers.scope import Scope

DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
MODULE_NAMES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj"),
}


def build(config: Config) -> Decoder:
    """Build a Phi-3 model, in which any sliding window applies to every layer."""
    config = config.with_defaults(**DEFAULTS)
    window = config.get_positive_int("sliding_window") if config.has("sliding_window") else None

    def build_layer(scope: Scope, index: int) -> tuple[Attention, GatedMLP]:
        attention = Attention(config, scope, index, partial_rope=True, window=window)
        return attention, GatedMLP(config, scope / "mlp")

    return Decoder(config, build_layer, module_names=MODULE_NAMES)
