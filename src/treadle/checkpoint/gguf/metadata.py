"""Reads the values in a GGUF file's header that describe its model."""

import re
from typing import Any

import numpy as np

from treadle.checkpoint.config import Config
from treadle.checkpoint.gguf.repository import GgufRepository

Settings = dict[str, Any]

MAX_BLOCKS = 9999
YARN_KEYS = {
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
# These tensors hold a divisor for each of rope's frequencies, and so belong to the config.
ROPE_TENSORS = DIVISORS, LONG_FACTORS, SHORT_FACTORS = (
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "rope_factors_short.weight",
)


class Metadata(Config):
    """Holds the keys under one prefix of a file's metadata, and looks into its tensors."""

    def __init__(self, repository: GgufRepository, prefix: str) -> None:
        values = repository.header.metadata.items()
        super().__init__(
            {key.removeprefix(prefix): value for key, value in values if key.startswith(prefix)},
            f"{repository.files[0].name}, in {prefix}*",
        )
        self.repository = repository
        self.tensors = repository.header.tensors

    def rename(self, **keys: str) -> Settings:
        """Return the value of each of the keys that is present, under its keyword."""
        return {name: self.get(key, Any) for name, key in keys.items() if self.has(key)}

    def layers_with(self, suffix: str) -> list[int]:
        """Return the indices of the layers that have this tensor, in order."""
        pattern = re.compile(rf"blk\.(\d{{1,4}})\.{re.escape(suffix)}")
        return sorted(int(match[1]) for match in map(pattern.fullmatch, self.tensors) if match)

    def width_of(self, suffix: str) -> int:
        """Return the number of inputs of a tensor, in the first layer that has it, or else 0."""
        layers = self.layers_with(suffix)
        return self.tensors[f"blk.{layers[0]}.{suffix}"].shape[-1] if layers else 0

    @property
    def num_layers(self) -> int:
        """Return the number of layers, without those for multi-token prediction."""
        num_blocks = self.get_positive_int("block_count", maximum=MAX_BLOCKS)
        return num_blocks - self.get_non_negative_int("nextn_predict_layers")

    def has_bias(self, *modules: str) -> bool:
        """Return whether any layer has a bias in one of these modules."""
        return any(self.layers_with(f"{module}.bias") for module in modules)

    def per_layer(self, key: str, item_type: Any, default: object = None) -> list[Any]:
        """Return a value for each layer, from a key that has an array of them or one for all."""
        values = self.get(key, item_type | list[item_type], default)
        if not isinstance(values, list):
            return [values] * self.num_layers
        if len(values) < self.num_layers:
            raise self.error(f"{key} has {len(values)} entries, for {self.num_layers} layers")
        return values[: self.num_layers]

    def rope_scaling(self) -> Settings | None:
        """Return the rope scaling. That of Llama 3, Gemma 4 and LongRoPE is in tensors."""
        factor = self.get("rope.scaling.factor", float, self.get("rope.scale_linear", float, 0))
        rope_type = self.get("rope.scaling.type", str, "linear" if factor else "none")
        if self.tensors.keys() & ROPE_TENSORS:
            return self._rope_from_tensors(rope_type)
        if rope_type == "none":
            return None
        yarn = self.rename(**{name: f"rope.scaling.{key}" for name, key in YARN_KEYS.items()})
        if log_multiplier := self.get("rope.scaling.yarn_log_multiplier", float, 0):
            yarn |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * log_multiplier, 6))
        return {"rope_type": rope_type, "factor": factor or 1} | yarn

    def _rope_from_tensors(self, rope_type: str) -> Settings:
        names = self.tensors.keys() & ROPE_TENSORS
        if names == {DIVISORS} and rope_type == "none":
            return {"rope_type": "divisors", "divisors": self._read_floats(DIVISORS)}
        if names != {LONG_FACTORS, SHORT_FACTORS} or rope_type not in ("none", "longrope"):
            raise self.error(
                "rope takes rope_freqs or both of LongRoPE's tensors, with no other rope scaling"
            )
        return {
            "rope_type": "longrope",
            "long_factor": self._read_floats(LONG_FACTORS),
            "short_factor": self._read_floats(SHORT_FACTORS),
        } | self.rename(
            original_max_position_embeddings="rope.scaling.original_context_length",
            attention_factor="rope.scaling.attn_factor",
        )

    def _read_floats(self, name: str) -> list[float]:
        tensor = self.tensors[name]
        if tensor.type.name != "F32" or tensor.num_bytes > 1 << 16:
            raise self.error(f"{name} must be a short F32 vector")
        data = self.repository.files[tensor.file_index].read(tensor.offset, tensor.num_bytes)
        return list(np.frombuffer(data, np.float32).tolist())
