"""Defines Qwen2.5-VL, which is Qwen2 with a vision tower and three positions per token."""

from functools import partial

from treadle.checkpoint.config import Config
from treadle.layers.decoder import Decoder
from treadle.layers.mlp import GatedMLP
from treadle.layers.norm import RMSNorm
from treadle.layers.vision import ImageDefaults, TowerSpec, tower_builder
from treadle.models import qwen2

TEXT_DEFAULTS = {
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "max_window_layers": 80,
}
VISION_DEFAULTS = {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
TOWER = TowerSpec(
    RMSNorm,
    partial(GatedMLP, bias=True),
    ImageDefaults(CLIP_MEAN, CLIP_STD, min_tokens=4, max_tokens=1280),
    merger_names={"norm": "ln_q", "linear_fc1": "mlp.0", "linear_fc2": "mlp.2"},
    has_windows=True,
)


def build(config: Config) -> Decoder:
    """Build a Qwen2.5-VL model. Its text settings may be at the top level or in text_config."""
    text_config = config.flattened("text_config").with_defaults(**TEXT_DEFAULTS)
    if not text_config.rope.has("mrope_section"):
        raise config.error("mrope_section is missing from the rope settings")
    vision_config = config.section("vision_config").with_defaults(**VISION_DEFAULTS)
    build_vision = tower_builder(config, vision_config, TOWER, 151_655)
    return qwen2.build(text_config, build_vision)
