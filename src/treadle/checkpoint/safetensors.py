"""The header of a safetensors file, checked against the file when it is read."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from treadle.checkpoint.files import reading
from treadle.checkpoint.stored import DTYPES, StoredTensor
from treadle.errors import LoadError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


def make_header(tensors: Mapping[str, tuple[str, tuple[int, ...]]]) -> bytes:
    """For tensors of these dtypes and shapes, whose bytes follow it in this order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape) in tensors.items():
        begin, end = end, end + math.prod(shape) * DTYPES[dtype].itemsize
        entries[name] = _Entry(dtype, shape, (begin, end))
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with reading(path) as file:
            size = path.stat().st_size
            length = int.from_bytes(file.read(8), "little")
            if 8 + length > size or length > MAX_HEADER_BYTES:
                raise LoadError(f"{path} is cut off, or is not a safetensors file.")
            header = msgspec.json.decode(file.read(length), type=dict[str, Any])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _Entry])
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
        name: StoredTensor(path, start + entry.data_offsets[0], entry.dtype, entry.shape)
        for name, entry in entries.items()
    }
