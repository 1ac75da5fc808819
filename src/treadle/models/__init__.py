"""Defines the model families, and builds the one that a checkpoint's config names.

A family is one file here, whose `build(config)` assembles a Decoder from `treadle.layers` and says
only how it differs from the others. To add one, write such a file (qwen3.py is a short example) and
list it in FAMILIES below. docs/adding-a-model.md has the steps.
"""

from collections.abc import Callable

from treadle.checkpoint.config import Config
from treadle.layers.decoder import Decoder
from treadle.models import (
    deepseek,
    ernie,
    granitemoe,
    llama,
    mistral,
    qwen2,
    qwen2_5_vl,
    qwen3,
    qwen_moe,
)

# Maps the model_type in config.json to the function that builds the model.
FAMILIES: dict[str, Callable[[Config], Decoder]] = {
    "deepseek_v2": deepseek.build,
    "deepseek_v3": deepseek.build,
    "ernie4_5": ernie.build,
    "ernie4_5_moe": ernie.build,
    "granitemoe": granitemoe.build,
    "llama": llama.build,
    "mistral": mistral.build,
    "qwen2": qwen2.build,
    "qwen2_5_vl": qwen2_5_vl.build,
    "qwen2_moe": qwen_moe.build_qwen2,
    "qwen3": qwen3.build,
    "qwen3_moe": qwen_moe.build_qwen3,
}


def build_model(config: Config) -> Decoder:
    """Build the model that a config describes, without reading any weights.

    Raises LoadError if the config is invalid, or its family is not supported.
    """
    model_type = config.get("model_type", str)
    if model_type not in FAMILIES:
        raise config.error(
            f"the architecture {model_type!r} is not supported. Treadle runs {', '.join(FAMILIES)}"
        )
    for architecture in config.get("architectures", list[str], []):
        if not architecture.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise config.error(f"{architecture} does not generate text")
    return FAMILIES[model_type](config)
