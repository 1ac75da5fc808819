"""Reads and writes the header of a safetensors file."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from treadle.checkpoint.files import open_binary
from treadle.checkpoint.stored import ALL_DTYPES, DTYPES, StoredTensor
from treadle.errors import LoadError

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

NonNegativeInt = Annotated[int, msgspec.Meta(ge=0)]


class _HeaderEntry(msgspec.Struct):
    """Describes one tensor in the header. Its offsets count from the end of the header."""

    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


def make_header(tensors: Mapping[str, tuple[str, tuple[int, ...]]]) -> bytes:
    """Encode a header for tensors of these dtypes and shapes, whose bytes follow it in order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, (dtype, shape) in tensors.items():
        begin = end
        end = begin + math.prod(shape) * DTYPES[dtype].itemsize
        entries[name] = _HeaderEntry(dtype, shape, (begin, end))
    text = msgspec.json.encode(entries)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Return where each tensor of a safetensors file is stored, by name.

    Raises LoadError if the header is broken, or describes more bytes than the file has.
    """
    try:
        with open_binary(path) as file:
            file_bytes = path.stat().st_size
            header_bytes = int.from_bytes(file.read(8), "little")
            if 8 + header_bytes > file_bytes or header_bytes > MAX_HEADER_BYTES:
                raise LoadError(f"{path} is cut off, or is not a safetensors file.")
            header = msgspec.json.decode(file.read(header_bytes), type=dict[str, Any])
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _HeaderEntry])
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise LoadError(f"{path} has a broken header: {error}.") from None

    data_start = 8 + header_bytes
    data_bytes = max((entry.data_offsets[1] for entry in entries.values()), default=0)
    expected_bytes = data_start + data_bytes
    if expected_bytes > file_bytes:
        raise LoadError(f"{path} is cut off: it has {file_bytes:,} of {expected_bytes:,} bytes.")
    for name, entry in entries.items():
        begin, end = entry.data_offsets
        dtype = ALL_DTYPES.get(entry.dtype)
        if dtype is not None and end - begin != math.prod(entry.shape) * dtype.itemsize:
            raise LoadError(f"{path} has a broken header: {name}'s bytes do not fit its shape.")
    return {
        name: StoredTensor(path, data_start + entry.data_offsets[0], entry.dtype, entry.shape)
        for name, entry in entries.items()
    }
