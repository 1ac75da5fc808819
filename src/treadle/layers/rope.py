"""Rotary frequencies. Kinds that depend on a sequence's length are refused: a token's logits would
then depend on the tokens after it."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from treadle.backends.ops import Rope
from treadle.checkpoint.config import Config

Floats = NDArray[np.floating]


def build_rope(config: Config, head_dim: int) -> Rope:
    settings = config.rope
    if head_dim % 2 or settings.number("partial_rotary_factor", 1) != 1:
        raise config.error("rope must cover all of a head, and head_dim must be even")
    theta = settings.number("rope_theta", 10_000)
    if theta <= 1:
        raise config.error(f"rope_theta must be above 1, not {theta}")
    frequencies: Floats = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    kept: Floats | float  # the share of each frequency that is not slowed down
    scale, axes = 1.0, _axes(settings, head_dim)
    match kind := settings.get("rope_type", str, "default"):
        case "default" | "mrope":
            return Rope(tuple(frequencies.tolist()), axes=axes)
        case "linear":
            kept = 0.0
        case "llama3":
            turns = _original_length(config) * frequencies / (2 * math.pi)
            low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
            kept = _ramp(turns, low, high)
        case "yarn":
            kept = 1 - _ramp(np.arange(head_dim / 2), *_yarn_range(config, head_dim, theta))
            scale = _yarn_scale(settings)
        case _:
            raise config.error(
                f"rope scaling {kind!r} is not supported. Treadle runs linear, llama3 and yarn"
            )
    frequencies = frequencies * (kept + (1 - kept) / settings.number("factor"))
    return Rope(tuple(frequencies.tolist()), scale, axes)


def context_length(config: Config) -> int:
    length = config.size("max_position_embeddings")
    if config.rope.get("rope_type", str, "default") == "yarn":
        # Qwen's instructions add YaRN to a config and leave max_position_embeddings alone.
        return max(length, int(_original_length(config) * config.rope.number("factor")))
    return length


def _original_length(config: Config) -> int:
    trained = config.size("max_position_embeddings")
    return config.rope.size("original_max_position_embeddings", trained)


def _ramp(values: Floats, low: float, high: float) -> Floats:
    return np.clip((values - low) / (high - low or 0.001), 0, 1)


def _yarn_range(config: Config, head_dim: int, theta: float) -> tuple[float, float]:
    """The pairs that turn beta_fast and beta_slow times within the original context."""
    low, high = (
        head_dim / 2 * math.log(_original_length(config) / (2 * math.pi * turns), theta)
        for turns in (config.rope.number("beta_fast", 32), config.rope.number("beta_slow", 1))
    )
    if config.rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, head_dim - 1)


def yarn_gain(settings: Config, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(settings.number("factor", 1), 1))


def _yarn_scale(settings: Config) -> float:
    gain = partial(yarn_gain, settings)
    own, overall = settings.get("mscale", float, 0), settings.get("mscale_all_dim", float, 0)
    return settings.number(
        "attention_factor", gain(own) / gain(overall) if own and overall else gain(1)
    )


def _axes(settings: Config, head_dim: int) -> tuple[int, ...]:
    """M-RoPE shares the frequencies out among time, row and column."""
    sections = settings.get("mrope_section", tuple[int, int, int], ())
    if sections and (min(sections) < 1 or sum(sections) != head_dim // 2):
        raise settings.error(f"mrope_section must add up to {head_dim // 2}, half of a head")
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))
