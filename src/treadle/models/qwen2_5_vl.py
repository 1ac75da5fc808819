"""Defines Qwen2.5-VL, which is Qwen2 with a vision tower and three positions per token."""

from treadle.checkpoint.config import Config
from treadle.layers.decoder import Decoder
from treadle.layers.scope import Scope
from treadle.layers.vision import VisionTower
from treadle.models import qwen2

TEXT_DEFAULTS = {
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "max_window_layers": 80,
}
VISION_DEFAULTS = {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}


def build(config: Config) -> Decoder:
    """Build a Qwen2.5-VL model. Its text settings may be at the top level or in text_config."""
    text_config = config.flattened("text_config").with_defaults(**TEXT_DEFAULTS)
    if not text_config.rope.has("mrope_section"):
        raise config.error("mrope_section is missing from the rope settings")
    vision_config = config.section("vision_config").with_defaults(**VISION_DEFAULTS)
    image_token_id = config.get_positive_int(
        "image_token_id", 151_655, maximum=text_config.get_positive_int("vocab_size") - 1
    )

    def build_vision(root: Scope) -> VisionTower:
        return VisionTower(
            vision_config,
            root / "visual",
            text_config.get_positive_int("hidden_size"),
            image_token_id,
        )

    return qwen2.build(text_config, build_vision)
