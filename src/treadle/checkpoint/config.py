"""A model's config.json in either dialect, with errors that name the key."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from treadle.checkpoint.files import read_json
from treadle.errors import LoadError

MAX_SIZE = (1 << 24) - 1  # of any one dimension; the kernels index them with 32 bits


class Config:
    """Typed look-up. An absent or null key takes the default, and without one is an error."""

    def __init__(self, values: Mapping[str, Any], origin: str = "config.json") -> None:
        self._values = values
        self._origin = origin

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> "Config":
        return cls(read_json(path, optional=optional), str(path))

    def with_defaults(self, **defaults: object) -> "Config":
        """Fills in absent keys. A null stays null: for a window, that means none."""
        return Config({**defaults, **self._values}, self._origin)

    def overridden(self, values: Mapping[str, Any] | None) -> "Config":
        return Config({**self._values, **(values or {})}, self._origin)

    def section(self, key: str) -> "Config":
        return Config(self.get(key, dict[str, Any], {}), f"{self._origin}, in {key}")

    def flattened(self, key: str) -> "Config":
        """With a section's keys laid over this one's."""
        return self.overridden(self.get(key, dict[str, Any], {}))

    @property
    def keys(self) -> list[str]:
        return list(self._values)

    def error(self, problem: str) -> LoadError:
        return LoadError(f"{self._origin}: {problem}.")

    def has(self, key: str) -> bool:
        return self._values.get(key) is not None

    def get(self, key: str, kind: Any, default: object = None) -> Any:
        if not self.has(key):
            if default is None:
                raise self.error(f"{key} is missing")
            return default
        try:
            return msgspec.convert(self._values[key], kind)
        except msgspec.ValidationError as error:
            raise self.error(f"{key} is {self._values[key]!r}. {error}") from None

    def size(self, key: str, default: int | None = None, *, maximum: int = MAX_SIZE) -> int:
        return int(self.get(key, Annotated[int, msgspec.Meta(gt=0, le=maximum)], default))

    def count(self, key: str, default: int = 0) -> int:
        return int(self.get(key, Annotated[int, msgspec.Meta(ge=0, le=MAX_SIZE)], default))

    def number(self, key: str, default: float | None = None) -> float:
        value = float(self.get(key, float, default))
        if not 0 < value < math.inf:
            raise self.error(f"{key} must be a positive number, not {value}")
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.get(key, bool, default))

    def token_ids(self, key: str) -> list[int]:
        ids = self.get(key, int | list[int], [])
        return [ids] if isinstance(ids, int) else list(ids)

    @property
    def dtype(self) -> str:
        name = self.get("dtype" if self.has("dtype") else "torch_dtype", str, "bfloat16")
        return str(name) if name in ("float16", "float32") else "bfloat16"

    @property
    def rope(self) -> "Config":
        """The rope settings as transformers 5 keeps them, wherever this file has them."""
        key = "rope_scaling" if self.has("rope_scaling") else "rope_parameters"
        settings = self.get(key, dict[str, Any], {})
        outer = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
        inherited = {name: self._values.get(name) for name in outer}
        return Config({"rope_type": settings.get("type"), **inherited, **settings}, self._origin)
