"""Computes the frequencies of rotary position embeddings (rope) from a model's config.

Rope types that depend on a sequence's length are refused, since a token's logits would then depend
on the tokens after it.
"""

import math

import numpy as np
from numpy.typing import NDArray

from treadle.backends.ops import Rope
from treadle.checkpoint.config import Config

Floats = NDArray[np.floating]


def build_rope(config: Config, head_dim: int) -> Rope:
    """Return the model's rope, with any linear, llama3 or YaRN scaling applied."""
    settings = config.rope
    if head_dim % 2 or settings.get_positive_float("partial_rotary_factor", 1) != 1:
        raise config.error("rope must cover all of a head, and head_dim must be even")
    theta = settings.get_positive_float("rope_theta", 10_000)
    if theta <= 1:
        raise config.error(f"rope_theta must be above 1, not {theta}")
    frequencies: Floats = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    unscaled: Floats | float  # the share of each frequency that `factor` does not divide
    scale = 1.0
    axes = _mrope_axes(settings, head_dim)
    match rope_type := settings.get("rope_type", str, "default"):
        case "default" | "mrope":
            return Rope(tuple(frequencies.tolist()), axes=axes)
        case "divisors":  # GGUF's form of llama3
            divisors = np.array(settings.get("divisors", list[float]))
            if divisors.shape != frequencies.shape or not (divisors > 0).all():
                raise config.error(f"rope needs {len(frequencies)} positive divisors")
            return Rope(tuple((frequencies / divisors).tolist()), axes=axes)
        case "linear":
            unscaled = 0.0
        case "llama3":
            num_rotations = _original_context_length(config) * frequencies / (2 * math.pi)
            low = settings.get_positive_float("low_freq_factor")
            high = settings.get_positive_float("high_freq_factor")
            unscaled = _linear_ramp(num_rotations, low, high)
        case "yarn":
            unscaled = 1 - _linear_ramp(
                np.arange(head_dim / 2), *_yarn_correction_range(config, head_dim, theta)
            )
            scale = _yarn_attention_factor(settings)
        case _:
            raise config.error(
                f"rope scaling {rope_type!r} is not supported. Treadle runs linear, llama3 and yarn"
            )
    frequencies = frequencies * (unscaled + (1 - unscaled) / settings.get_positive_float("factor"))
    return Rope(tuple(frequencies.tolist()), scale, axes)


def context_length(config: Config) -> int:
    """Return the longest sequence that the model takes, counting what YaRN adds."""
    length = config.get_positive_int("max_position_embeddings")
    if config.rope.get("rope_type", str, "default") == "yarn":
        # Qwen's instructions add YaRN to a config and leave max_position_embeddings alone.
        return max(
            length, int(_original_context_length(config) * config.rope.get_positive_float("factor"))
        )
    return length


def _original_context_length(config: Config) -> int:
    """Return the context length that the model had before rope scaling extended it."""
    max_positions = config.get_positive_int("max_position_embeddings")
    return config.rope.get_positive_int("original_max_position_embeddings", max_positions)


def _linear_ramp(values: Floats, low: float, high: float) -> Floats:
    """Map `low` to 0 and `high` to 1, linearly, and clip the results to that range."""
    return np.clip((values - low) / (high - low or 0.001), 0, 1)


def _yarn_correction_range(config: Config, head_dim: int, theta: float) -> tuple[float, float]:
    """Return the indices of the two frequencies between which YaRN blends in its scaling.

    They are those that rotate beta_fast and beta_slow times within the original context.
    """
    low, high = (
        head_dim
        / 2
        * math.log(_original_context_length(config) / (2 * math.pi * num_rotations), theta)
        for num_rotations in (
            config.rope.get_positive_float("beta_fast", 32),
            config.rope.get_positive_float("beta_slow", 1),
        )
    )
    if config.rope.get_bool("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, head_dim - 1)


def yarn_get_mscale(settings: Config, mscale: float) -> float:
    """Return YaRN's magnitude correction, 1 + 0.1 * mscale * ln(factor), or 1 without scaling."""
    return 1 + 0.1 * mscale * math.log(max(settings.get_positive_float("factor", 1), 1))


def _yarn_attention_factor(settings: Config) -> float:
    """Return the number that YaRN multiplies the cosines and sines by."""
    mscale = settings.get("mscale", float, 0)
    mscale_all_dim = settings.get("mscale_all_dim", float, 0)
    if mscale and mscale_all_dim:
        default = yarn_get_mscale(settings, mscale) / yarn_get_mscale(settings, mscale_all_dim)
    else:
        default = yarn_get_mscale(settings, 1)
    return settings.get_positive_float("attention_factor", default)


def _mrope_axes(settings: Config, head_dim: int) -> tuple[int, ...]:
    """Return each frequency's M-RoPE axis (0 time, 1 row, 2 column), or () for plain rope."""
    sections = settings.get("mrope_section", tuple[int, int, int], ())
    if sections and (min(sections) < 1 or sum(sections) != head_dim // 2):
        raise settings.error(f"mrope_section must add up to {head_dim // 2}, half of a head")
    return tuple(axis for axis, num_pairs in enumerate(sections) for _ in range(num_pairs))
