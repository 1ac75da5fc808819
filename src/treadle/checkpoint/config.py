"""Reads a model's config.json, as transformers 4 or 5 writes it, and validates its values."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from treadle.checkpoint.files import read_json
from treadle.errors import LoadError

MAX_SIZE = (1 << 24) - 1  # of any one dimension; the kernels index them with 32 bits


class Config:
    """Holds a JSON config, and returns its values with their types checked.

    An absent or null key takes the default that the caller passes. A bad value, or a missing one
    with no default, raises a LoadError that names the key and `origin`, the file that it is in.
    """

    def __init__(self, values: Mapping[str, Any], origin: str = "config.json") -> None:
        self._values = values
        self.origin = origin

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Config":
        """Read a config from a JSON file. If it is `optional`, a missing file reads as empty."""
        return cls(read_json(path, optional=optional), str(path))

    def with_defaults(self, **defaults: object) -> "Config":
        """Return a copy with absent keys filled in. A null stays null, such as for no window."""
        return Config({**defaults, **self._values}, self.origin)

    def with_overrides(self, values: Mapping[str, Any] | None) -> "Config":
        """Return a copy in which these values replace the config's."""
        return Config({**self._values, **(values or {})}, self.origin)

    def merged(self, other: "Config") -> "Config":
        """Return a copy in which another config's values replace this one's."""
        return Config({**self._values, **other._values}, f"{self.origin} or {other.origin}")

    def section(self, key: str) -> "Config":
        """Return the nested object under `key` as a Config, which is empty if it is absent."""
        return Config(self.get(key, dict[str, Any], {}), f"{self.origin}, in {key}")

    def flattened(self, key: str) -> "Config":
        """Return a copy in which the nested object under `key` overrides the top-level keys."""
        return self.with_overrides(self.get(key, dict[str, Any], {}))

    @property
    def keys(self) -> list[str]:
        """Return the top-level keys, including those whose value is null."""
        return list(self._values)

    def error(self, problem: str) -> LoadError:
        """Return a LoadError, for the caller to raise, that names the file and the problem."""
        return LoadError(f"{self.origin}: {problem}.")

    def has(self, key: str) -> bool:
        """Return whether the key is present and not null."""
        return self._values.get(key) is not None

    def get(self, key: str, value_type: Any, default: object = None) -> Any:
        """Return a key's value as `value_type`. The key is required if `default` is None."""
        if not self.has(key):
            if default is None:
                raise self.error(f"{key} is missing")
            return default
        try:
            return msgspec.convert(self._values[key], value_type)
        except msgspec.ValidationError as error:
            raise self.error(f"{key} is {self._values[key]!r:.200}. {error}") from None

    def get_positive_int(
        self, key: str, default: int | None = None, *, maximum: int = MAX_SIZE
    ) -> int:
        """Return a key's value as an integer from 1 to `maximum`."""
        return int(self.get(key, Annotated[int, msgspec.Meta(gt=0, le=maximum)], default))

    def get_non_negative_int(self, key: str, default: int = 0) -> int:
        """Return a key's value as an integer that may be 0, but not negative."""
        return int(self.get(key, Annotated[int, msgspec.Meta(ge=0, le=MAX_SIZE)], default))

    def get_positive_float(self, key: str, default: float | None = None) -> float:
        """Return a key's value as a positive, finite float."""
        value = float(self.get(key, float, default))
        if not 0 < value < math.inf:
            raise self.error(f"{key} must be a positive number, not {value}")
        return value

    def get_bool(self, key: str, default: bool = False) -> bool:
        """Return a key's value as a boolean."""
        return bool(self.get(key, bool, default))

    def token_ids(self, key: str) -> list[int]:
        """Return a key's token id, or its list of ids, as a list that is empty if it is absent."""
        ids = self.get(key, int | list[int], [])
        return [ids] if isinstance(ids, int) else list(ids)

    @property
    def dtype(self) -> str:
        """Return the checkpoint's dtype if it is "float16" or "float32", and else "bfloat16"."""
        name = self.get("dtype" if self.has("dtype") else "torch_dtype", str, "bfloat16")
        return str(name) if name in ("float16", "float32") else "bfloat16"

    @property
    def rope(self) -> "Config":
        """Return the rope settings in the form of transformers 5, wherever the file keeps them."""
        key = "rope_scaling" if self.has("rope_scaling") else "rope_parameters"
        settings = self.get(key, dict[str, Any], {})
        top_level_keys = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
        inherited = {name: self._values.get(name) for name in top_level_keys}
        return Config({"rope_type": settings.get("type"), **inherited, **settings}, self.origin)
