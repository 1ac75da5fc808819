"""Reads a model's generation settings, and those that the options put in their place."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.checkpoint.config import Config
from treadle.engine.options import EngineOptions
from treadle.errors import RequestError
from treadle.sampling_params import INT32_MAX, SamplingParams

log = logging.getLogger(__name__)

OVERRIDE_FLAG = "--override-generation-config"
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# These count only where the operator gives them. As in vLLM, a checkpoint's own are not read.
OPERATOR_SAMPLING_KEYS = ("presence_penalty", "frequency_penalty")
# The settings of transformers that would change the answer, each with the value that does not.
UNSUPPORTED_KEYS: dict[str, object] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "max_length": None,
    "max_time": None,
    "stop_strings": [],
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}


@dataclass(frozen=True)
class GenerationConfig:
    """Holds the generation settings that apply to every request."""

    sampling_defaults: dict[str, Any]  # arguments of SamplingParams
    eos_ids: list[int]
    max_new_tokens: int | None  # no answer is longer, whatever its request asks for

    @classmethod
    def load(cls, published: Config, options: EngineOptions) -> "GenerationConfig":
        """Combine the model's generation_config.json with the options, which may name another."""
        overrides = options.override_generation_config or {}
        for key, value in overrides.items():
            if value not in (None, UNSUPPORTED_KEYS.get(key, value)):
                raise Config(overrides, OVERRIDE_FLAG).error(f"{key} is not supported")
        chosen = Config({}, OVERRIDE_FLAG)  # what the operator has set
        if options.generation_config not in ("auto", "vllm"):
            chosen = Config.read(Path(options.generation_config) / "generation_config.json")
        chosen = chosen.with_overrides(overrides)
        merged = published.with_overrides(overrides)
        source = merged if options.generation_config == "auto" else chosen

        defaults = _values(source, SAMPLING_KEYS) | _values(chosen, OPERATOR_SAMPLING_KEYS)
        if not chosen.get_bool("do_sample", True):
            defaults["temperature"] = 0
        try:
            SamplingParams(**defaults)
        except RequestError as error:
            raise source.error(str(error).rstrip(".")) from None
        if defaults:
            log.info("Sampling defaults from generation_config.json: %s", defaults)
        max_new_tokens = None
        if chosen.has("max_new_tokens"):
            max_new_tokens = chosen.get_positive_int("max_new_tokens", maximum=INT32_MAX)
            log.info("Every answer has at most %d tokens", max_new_tokens)
        eos_ids = published.token_ids("eos_token_id") + chosen.token_ids("eos_token_id")
        return cls(defaults, eos_ids, max_new_tokens)


def _values(config: Config, keys: tuple[str, ...]) -> dict[str, Any]:
    """Return those of these keys that a config sets, with their values."""
    return {key: config.get(key, Any) for key in keys if config.has(key)}
