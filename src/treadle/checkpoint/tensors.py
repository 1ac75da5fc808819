"""A checkpoint's tensors, across its shards."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import FLOAT8, TensorSlice
from treadle.checkpoint import safetensors, torch_zip
from treadle.checkpoint.files import read_json, reading
from treadle.checkpoint.fp8 import SCALE_SUFFIXES, Fp8Config
from treadle.checkpoint.stored import DTYPES, StoredTensor
from treadle.errors import LoadError

SAFETENSORS, PICKLE, INDEX = "model.safetensors", "pytorch_model.bin", ".index.json"
# Buffers that are computed, and FP8's scales.
NOT_WEIGHTS = re.compile(r"rotary_emb|_(scale|scale_inv|zero_point)$")


def shard_names(folder: Path) -> list[str]:
    for single in (SAFETENSORS, PICKLE):
        if (folder / single).exists():
            return [single]
        if (index := folder / (single + INDEX)).exists():
            return _read_index(index)
    return [SAFETENSORS]


def canonical(name: str) -> str:
    """transformers has saved a vision model's two halves under other names than the published."""
    return re.sub(r"^model\.(?=visual\.)|(?<=^model\.)language_model\.", "", name)


class CheckpointTensors:
    """Implements TensorSource."""

    def __init__(self, folder: Path, fp8: Fp8Config | None) -> None:
        self._folder = folder
        self._fp8 = fp8 or Fp8Config(None)
        self.stored: dict[str, StoredTensor] = {}
        for name in shard_names(folder):
            self.stored |= {canonical(key): own for key, own in _read_header(folder / name).items()}

    def check(self, declared: Collection[TensorSlice], spare: tuple[str, ...]) -> None:
        """`spare` holds the prefixes of layers that the model knows it does without."""
        for rows in declared:
            if self.dtype(rows) == FLOAT8:
                self._fp8.tile(rows.name, rows.shape, self._scale(rows.name))
        # A layer's tensor that the model ignores means a wrong config, and wrong answers.
        for name in sorted(self.stored.keys() - {rows.name for rows in declared}):
            in_a_layer = name.startswith(("model.layers.", "visual.blocks."))
            if in_a_layer and not name.startswith(spare) and not NOT_WEIGHTS.search(name):
                raise LoadError(
                    f"The checkpoint in {self._folder} has {name}, "
                    "which the model that config.json describes would not use."
                )

    def dtype(self, rows: TensorSlice) -> np.dtype[Any]:
        stored = self.find(rows.name)
        if stored.shape != rows.shape:
            raise LoadError(
                f"{rows.name} in {stored.path} has the shape {list(stored.shape)}, "
                f"but config.json implies {list(rows.shape)}."
            )
        if DTYPES[stored.dtype] == FLOAT8 and (len(rows.shape) < 2 or rows.axes > 1):
            raise LoadError(f"{rows.name} is FP8, which only a matrix may be.")
        return DTYPES[stored.dtype]

    def read(self, rows: TensorSlice) -> NDArray[Any]:
        flat = self.find(rows.name).read(rows.first * rows.width, rows.count * rows.width)
        return flat.reshape(rows.count, rows.width)

    def scales(self, rows: TensorSlice) -> NDArray[np.float32]:
        return self._fp8.read_scales(rows, self._scale(rows.name))

    def input_scale(self, rows: TensorSlice) -> float | None:
        if (name := rows.name.removesuffix("weight") + "input_scale") not in self.stored:
            return None
        stored = self.find(name)
        scales = stored.read(0, stored.size).astype(np.float32)
        if not (scales.size and np.isfinite(scales).all() and (scales > 0).all()):
            raise LoadError(f"{name} must be positive and finite.")
        stacked = len(rows.shape) > 2 and scales.size == rows.shape[0]  # one for each expert
        return float(scales[rows.first // rows.shape[-2]] if stacked else scales.max())

    def find(self, name: str) -> StoredTensor:
        stored = self.stored.get(name)
        if stored is None:
            raise LoadError(f"The checkpoint in {self._folder} has no tensor {name}.")
        if stored.dtype not in DTYPES:
            raise LoadError(f"{name} is {stored.dtype}; Treadle reads {', '.join(DTYPES)}.")
        return stored

    def _scale(self, name: str) -> StoredTensor:
        for suffix in SCALE_SUFFIXES:
            if name + suffix in self.stored:
                return self.find(name + suffix)
        raise LoadError(f"{name} is FP8, but the checkpoint in {self._folder} has no scale for it.")


def _read_index(path: Path) -> list[str]:
    try:
        shards = msgspec.convert(read_json(path).get("weight_map"), dict[str, str])
    except msgspec.ValidationError:
        raise LoadError(f"{path} has no valid weight_map.") from None
    names = sorted(set(shards.values()))
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise LoadError(f"{path} names a shard outside its folder: {name}.")
    return names


def _read_header(path: Path) -> dict[str, StoredTensor]:
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on too long a name)
        raise LoadError(f"{path} is missing.")
    with reading(path) as file:
        if file.read(8) == b"version ":
            raise LoadError(f"{path} is a Git LFS pointer, not the weights: run git lfs pull.")
    return torch_zip.read_header(path) if path.suffix == ".bin" else safetensors.read_header(path)
