"""Defines Qwen3-VL, which is Qwen3 with a vision tower. Qwen3.5 has the same tower."""

from treadle.checkpoint.config import Config
from treadle.layers.decoder import Decoder
from treadle.layers.norm import LayerNorm
from treadle.layers.rope import with_interleaved_mrope
from treadle.layers.vision import BuildTower, ImageDefaults, TowerSpec, tower_builder
from treadle.layers.vision_parts import VisionMLP
from treadle.models import qwen3, qwen_moe

TEXT_DEFAULTS = {"max_position_embeddings": 128_000, "rope_theta": 5e5}
VISION_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "hidden_act": "gelu_pytorch_tanh",
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}
TOWER = TowerSpec(
    LayerNorm,
    VisionMLP,
    ImageDefaults(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), min_tokens=64, max_tokens=16_384),
    has_patch_bias=True,
    has_position_embedding=True,
    has_deepstack=True,
)


def build(config: Config) -> Decoder:
    """Build a dense Qwen3-VL model."""
    text_config, build_vision = split_config(config)
    return qwen3.build(text_config.with_defaults(**TEXT_DEFAULTS), build_vision)


def build_moe(config: Config) -> Decoder:
    """Build a Qwen3-VL model with experts, whose routers always renormalise."""
    text_config, build_vision = split_config(config)
    text_config = text_config.with_defaults(**TEXT_DEFAULTS, num_key_value_heads=16)
    return qwen_moe.build_qwen3(text_config.with_overrides({"norm_topk_prob": True}), build_vision)


def split_config(
    config: Config,
    tower: TowerSpec = TOWER,
    image_token_id: int = 151_655,
    mrope_section: tuple[int, int, int] = (24, 20, 20),
) -> tuple[Config, BuildTower | None]:
    """Return the language model's config, and a function that builds the tower if there is one.

    The last two arguments are the family's defaults. Without a tower, the rope is a plain one.
    """
    text_config = config.flattened("text_config")
    if config.has(key := "tie_word_embeddings"):  # the head belongs to the whole model
        text_config = text_config.with_overrides({key: config.get_bool(key)})
    if config.get_bool("language_model_only") or not config.has("vision_config"):
        return with_interleaved_mrope(text_config, None), None
    mrope_section = text_config.rope.get("mrope_section", tuple[int, int, int], mrope_section)
    vision_config = config.section("vision_config").with_defaults(**VISION_DEFAULTS)
    build_vision = tower_builder(config, vision_config, tower, image_token_id)
    return with_interleaved_mrope(text_config, mrope_section), build_vision
