"""Computes the frequencies of rotary position embeddings (rope) from a model's config.

Rope types that depend on a sequence's length are refused, since a token's logits would then depend
on the tokens after it. LongRoPE's factors are therefore chosen once, for all lengths.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.ops import Rope
from treadle.checkpoint.config import Config

Floats = NDArray[np.floating]


def build_rope(config: Config, head_dim: int, *, allows_partial: bool = False) -> Rope:
    """Return a layer's rope, with any scaling applied. Equal ropes are one object.

    If it `allows_partial`, the config may have it rotate only the start of a head.
    """
    settings = config.rope
    share = settings.get_positive_float("partial_rotary_factor", 1)
    if (rope_type := settings.get("rope_type", str, "default")) == "proportional":
        share = 1  # it pairs values across the whole head, and leaves the slow pairs still
    if head_dim % 2:
        raise config.error("head_dim must be even, for rope")
    if share != 1 and not allows_partial:
        problem = f"partial_rotary_factor is {share} and rope_type is {rope_type!r}"
        raise config.error(f"rope must cover all of a head, but {problem}")
    if (rope_dim := int(head_dim * share)) % 2 or not 0 < rope_dim <= head_dim:
        raise config.error("partial_rotary_factor must cover an even number of a head's values")
    return _interned(_compute_rope(config, rope_dim))


@cache
def _interned(rope: Rope) -> Rope:
    return rope


def with_longrope_factors(config: Config, max_model_len: int | None) -> Config:
    """Return a config that says whether LongRoPE takes its short factors, if it has LongRoPE.

    As in vLLM, it does if no sequence may be longer than the model's original context.
    """
    if not (max_model_len and config.rope.has("short_factor")):
        return config
    is_short = max_model_len <= _original_context_length(config)
    return config.with_overrides({"use_short_factor": True}) if is_short else config


def with_interleaved_mrope(config: Config, sections: tuple[int, int, int] | None) -> Config:
    """Return a config whose M-RoPE axes take turns, with this many frequencies each.

    Without `sections` its rope is a plain one, which is the same for text.
    """
    key = "rope_scaling" if config.has("rope_scaling") else "rope_parameters"
    mrope = {"mrope_section": sections, "mrope_interleaved": True}
    return config.with_overrides({key: config.get(key, dict[str, Any], {}) | mrope})


def _compute_rope(config: Config, head_dim: int) -> Rope:
    """Return the rope for the `head_dim` values of a head that are rotated."""
    settings = config.rope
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
            return Rope(_divided(frequencies, settings, "divisors"), axes=axes)
        case "longrope" | "su":
            original = _original_context_length(config)
            max_positions = config.get_positive_int("max_position_embeddings")
            is_short = config.get_bool("use_short_factor") or max_positions <= original
            factor = max(settings.get_positive_float("factor", max_positions / original), 1)
            scale = math.sqrt(1 + math.log(factor, max(original, 2)))
            return Rope(
                _divided(frequencies, settings, "short_factor" if is_short else "long_factor"),
                settings.get_positive_float("attention_factor", scale),
            )
        case "proportional":
            share = settings.get_positive_float("partial_rotary_factor", 1)
            frequencies[int(share * head_dim // 2) :] = 0
            return Rope(tuple((frequencies / settings.get_positive_float("factor", 1)).tolist()))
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
                f"rope scaling {rope_type!r} is not supported. "
                "Treadle runs linear, llama3, longrope, proportional and yarn"
            )
    frequencies = frequencies * (unscaled + (1 - unscaled) / settings.get_positive_float("factor"))
    return Rope(tuple(frequencies.tolist()), scale, axes)


def _divided(frequencies: Floats, settings: Config, key: str) -> tuple[float, ...]:
    """Divide each frequency by its entry in the list under `key`."""
    divisors = np.array(settings.get(key, list[float]))
    if divisors.shape != frequencies.shape or not (divisors > 0).all():
        raise settings.error(f"rope needs {len(frequencies)} positive {key}")
    return tuple((frequencies / divisors).tolist())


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
        raise settings.error(f"mrope_section must add up to {head_dim // 2}, half of rope's width")
    if sections and settings.get_bool("mrope_interleaved"):
        return tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in range(head_dim // 2))
    return tuple(axis for axis, num_pairs in enumerate(sections) for _ in range(num_pairs))
