"""The model families. Each file says only how its family differs from the shared layers."""

from collections.abc import Callable

from treadle.checkpoint.config import Config
from treadle.models import granitemoe, llama, mistral, qwen2, qwen3
from treadle.models.decoder import Decoder

FAMILIES: dict[str, Callable[[Config], Decoder]] = {
    "granitemoe": granitemoe.build,
    "llama": llama.build,
    "mistral": mistral.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
}


def build_model(config: Config) -> Decoder:
    model_type = config.get("model_type", str)
    if model_type not in FAMILIES:
        raise config.error(
            f"the architecture {model_type!r} is not supported. Treadle runs {', '.join(FAMILIES)}"
        )
    for architecture in config.get("architectures", list[str], []):
        if not architecture.endswith("ForCausalLM"):
            raise config.error(f"{architecture} does not generate text")
    if config.has("quantization_config"):
        raise config.error("quantised checkpoints are not supported. Use the unquantised one")
    return FAMILIES[model_type](config)
