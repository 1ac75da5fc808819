"""Qwen2.5-VL: Qwen2 with three positions for each token, and a vision tower."""

from treadle.checkpoint.config import Config
from treadle.layers.decoder import Decoder
from treadle.layers.scope import Scope
from treadle.layers.vision import VisionTower
from treadle.models import qwen2

TEXT = {"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}
VISION = {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}


def build(config: Config) -> Decoder:
    text = config.flattened("text_config").with_defaults(**TEXT)
    if not text.rope.has("mrope_section"):
        raise config.error("mrope_section is missing from the rope settings")
    vision = config.section("vision_config").with_defaults(**VISION)
    image_token = config.size("image_token_id", 151_655, maximum=text.size("vocab_size") - 1)

    def tower(root: Scope) -> VisionTower:
        return VisionTower(vision, root / "visual", text.size("hidden_size"), image_token)

    return qwen2.build(text, tower)
