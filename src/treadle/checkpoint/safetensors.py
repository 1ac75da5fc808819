"""Reads runs of rows from safetensors shards, after checking every header against its file."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import ml_dtypes
import msgspec
import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import Rows
from treadle.checkpoint.files import read_json
from treadle.errors import LoadError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}
MAX_HEADER_BYTES = 100_000_000  # the format's own limit

Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


@dataclass(frozen=True)
class _Stored:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


def shard_names(folder: Path) -> list[str]:
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    try:
        shards = msgspec.convert(read_json(folder / INDEX).get("weight_map"), dict[str, str])
    except msgspec.ValidationError:
        raise LoadError(f"{folder / INDEX} has no valid weight_map.") from None
    for name in shards.values():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise LoadError(f"{folder / INDEX} names a shard outside its folder: {name}.")
    return sorted(set(shards.values()))


class Safetensors:
    """Implements TensorSource. It reads instead of mapping, so the files never count as memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, _Stored] = {}
        for name in shard_names(folder):
            if not (folder / name).exists():
                hint = " Treadle reads weights from safetensors files." if name == SINGLE else ""
                raise LoadError(f"{folder / name} is missing.{hint}")
            self._tensors |= _read_header(folder / name)

    def check(self, declared: Collection[Rows]) -> None:
        for rows in declared:
            self.dtype(rows)
        # A layer's tensor that the model ignores means a wrong config, and wrong answers.
        used = {rows.name for rows in declared}
        for name in self._tensors:
            if name.startswith("model.layers.") and name not in used and "rotary_emb" not in name:
                raise LoadError(
                    f"The checkpoint in {self._folder} has {name}, "
                    "which the model that config.json describes would not use."
                )

    def dtype(self, rows: Rows) -> np.dtype[Any]:
        stored = self._tensors.get(rows.name)
        if stored is None:
            raise LoadError(f"The checkpoint in {self._folder} has no tensor {rows.name}.")
        if stored.dtype not in DTYPES:
            raise LoadError(f"{rows.name} is {stored.dtype}; Treadle reads {', '.join(DTYPES)}.")
        if stored.shape != rows.shape:
            raise LoadError(
                f"{rows.name} in {stored.path} has the shape {list(stored.shape)}, "
                f"but config.json implies {list(rows.shape)}."
            )
        return DTYPES[stored.dtype]

    def read(self, rows: Rows) -> NDArray[Any]:
        values = np.empty((rows.count, rows.shape[-1]), self.dtype(rows))
        stored = self._tensors[rows.name]
        try:
            with stored.path.open("rb") as file:
                file.seek(stored.offset + rows.first * rows.shape[-1] * values.itemsize)
                if file.readinto(values.view(np.uint8).data) != values.nbytes:
                    raise LoadError(f"{stored.path} was cut off while it was being read.")
        except OSError as error:
            raise LoadError(f"Cannot read {stored.path}: {error.strerror}.") from None
        return values


def _read_header(path: Path) -> dict[str, _Stored]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            if prefix == b"version ":
                raise LoadError(f"{path} is a Git LFS pointer, not the weights: run git lfs pull.")
            length = int.from_bytes(prefix, "little")
            if 8 + length > size or length > MAX_HEADER_BYTES:
                raise LoadError(f"{path} is cut off, or is not a safetensors file.")
            header = msgspec.json.decode(file.read(length), type=dict[str, Any])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise LoadError(f"{path} has a broken header: {error}.") from None

    start = 8 + length
    needed = start + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if needed > size:
        raise LoadError(f"{path} is cut off: it has {size:,} of {needed:,} bytes.")
    for name, entry in entries.items():
        begin, end = entry.data_offsets
        dtype = DTYPES.get(entry.dtype)
        if dtype is not None and end - begin != math.prod(entry.shape) * dtype.itemsize:
            raise LoadError(f"{path} has a broken header: {name}'s bytes do not fit its shape.")
    return {
        name: _Stored(path, start + entry.data_offsets[0], entry.dtype, entry.shape)
        for name, entry in entries.items()
    }
