"""Parses the header of a GGUF file: its metadata, and where each of its tensors is stored."""

import math
import struct
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from treadle.checkpoint.config import MAX_SIZE
from treadle.checkpoint.gguf.blocks import TYPES, BlockType, describe_unknown_type
from treadle.errors import LoadError

MAGIC, VERSIONS = b"GGUF", (2, 3)
# The largest vocabularies take about 16 MiB, in a million items.
MAX_HEADER_BYTES, MAX_ARRAY_ITEMS, MAX_ENTRIES = 1 << 27, 1 << 23, 1 << 16
FIRST_READ_BYTES = 1 << 20
MAX_DIMENSIONS = 4
STRING, ARRAY = 8, 9
# The other types of metadata, by id, as the struct module spells them.
SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class File(NamedTuple):
    """Gives access to a file, on disk or on the hub."""

    name: str  # for messages
    size: int
    read: Callable[[int, int], bytes]  # takes an offset and a number of bytes, and gives them all


class GgufTensor(NamedTuple):
    """Says where in which of a model's files a tensor is stored."""

    name: str
    file_index: int
    offset: int  # in bytes, from the start of the file
    type: BlockType
    shape: tuple[int, ...]  # in PyTorch's order

    @property
    def row_bytes(self) -> int:
        """Return the bytes in one row."""
        return self.shape[-1] // self.type.block_size * self.type.block_bytes

    @property
    def num_bytes(self) -> int:
        """Return the bytes in the whole tensor."""
        return math.prod(self.shape[:-1]) * self.row_bytes


class Header(NamedTuple):
    """Holds a model's metadata and its tensors, by their names in the file."""

    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def read_header(files: list[File]) -> Header:
    """Parse a model's one file, or all the parts of a split one, of which the first has metadata.

    Raises LoadError, with the file's name, if one is cut off, damaged, or has an unknown type.
    """
    headers = [_Parser(file, index).parse() for index, file in enumerate(files)]
    metadata = headers[0].metadata
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    if (count := metadata.get("split.count") or 1) != len(files):
        raise LoadError(
            f"{files[0].name} is one of {count!s:.20} parts, and {len(files)} were found. "
            "Their names must end as in -00001-of-00002.gguf."
        )
    num_tensors = sum(len(header.tensors) for header in headers)
    if not len(tensors) == num_tensors == metadata.get("split.tensors.count", num_tensors):
        raise LoadError(f"The parts of {files[0].name} do not belong together.")
    return Header(metadata, tensors)


class _Parser:
    """Reads a header from the start of a file, in ever larger pieces."""

    def __init__(self, file: File, file_index: int) -> None:
        self._file = file
        self._file_index = file_index
        self._data = b""
        self._position = 0
        self._items_left = MAX_ARRAY_ITEMS

    def parse(self) -> Header:
        """Return the header, after checking that every tensor lies within the file."""
        self._check_format()
        num_tensors, num_keys = self._unpack("QQ")
        if max(num_tensors, num_keys) > MAX_ENTRIES:
            raise self._damaged(f"it lists {num_tensors:,} tensors and {num_keys:,} keys")
        metadata = {self._string(): self._value(*self._unpack("I")) for _ in range(num_keys)}
        listed = [self._tensor() for _ in range(num_tensors)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() > 1:
            raise self._damaged("general.alignment is no power of two")
        start = -(-self._position // alignment) * alignment
        tensors = {item.name: item._replace(offset=start + item.offset) for item in listed}
        if len(tensors) < num_tensors or len(metadata) < num_keys:
            raise self._damaged("it has a name twice")
        ordered = sorted(tensors.values(), key=lambda tensor: tensor.offset)
        for tensor, following in pairwise(ordered):
            if not 0 <= following.offset - tensor.offset - tensor.num_bytes < alignment:
                raise self._damaged(f"{following.name!r:.100} does not follow {tensor.name!r:.100}")
        if ordered and ordered[0].offset != start:
            raise self._damaged(f"{ordered[0].name!r:.100} does not follow the header")
        if ordered and (end := ordered[-1].offset + ordered[-1].num_bytes) > self._file.size:
            raise LoadError(
                f"{self._file.name} is cut off: it has {self._file.size:,} of {end:,} bytes."
            )
        return Header(metadata, tensors)

    def _check_format(self) -> None:
        name = self._file.name
        magic = self._take(len(MAGIC)) if self._file.size >= len(MAGIC) else b""
        if self._data.startswith(b"version "):
            raise LoadError(f"{name} is a Git LFS pointer, not the weights: run git lfs pull.")
        if magic != MAGIC:
            raise LoadError(f"{name} is not a GGUF file.")
        [version] = self._unpack("I")
        if version >> 24 in VERSIONS:
            raise LoadError(f"{name} is big-endian, and Treadle reads little-endian GGUF.")
        if version not in VERSIONS:
            raise LoadError(f"{name} is GGUF version {version}. Treadle reads versions 2 and 3.")

    def _tensor(self) -> GgufTensor:
        name, [num_dimensions] = self._string(), self._unpack("I")
        if not 1 <= num_dimensions <= MAX_DIMENSIONS:
            raise self._damaged(f"{name!r:.100} has {num_dimensions} dimensions")
        *sizes, type_id, offset = self._unpack(f"{num_dimensions}QIQ")  # the innermost comes first
        if type_id not in TYPES:
            raise LoadError(
                f"{name!r:.100} in {self._file.name} has {describe_unknown_type(type_id)}. "
                f"Treadle reads {', '.join(known.name for known in TYPES.values())}."
            )
        if min(sizes) < 1 or max(sizes) > MAX_SIZE or sizes[0] % TYPES[type_id].block_size:
            raise self._damaged(f"{name!r:.100} cannot have the shape {sizes[::-1]}")
        return GgufTensor(name, self._file_index, offset, TYPES[type_id], tuple(sizes[::-1]))

    def _value(self, type_id: int) -> Any:
        if type_id == STRING:
            return self._string()
        if type_id != ARRAY:
            [value] = self._unpack(code := self._scalar_code(type_id))
            return float(str(np.float32(value))) if code == "f" else value  # 1e-5 stays 1e-5
        item_type, count = self._unpack("IQ")
        self._items_left -= count
        if self._items_left < 0:
            raise self._damaged(f"its arrays have over {MAX_ARRAY_ITEMS:,} items")
        if item_type == STRING:
            return [self._string() for _ in range(count)]
        return list(self._unpack(f"{count}{self._scalar_code(item_type)}"))

    def _scalar_code(self, type_id: int) -> str:
        if type_id not in SCALARS:
            raise self._damaged(f"a value has the unknown type {type_id}")
        return SCALARS[type_id]

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self._take(struct.calcsize("<" + layout)))

    def _take(self, num_bytes: int) -> bytes:
        start = self._position
        self._position = end = start + num_bytes
        if end > len(self._data):
            if end > self._file.size:
                raise LoadError(f"{self._file.name} is cut off or damaged, within its header.")
            if end > MAX_HEADER_BYTES:
                raise self._damaged(f"it is over {MAX_HEADER_BYTES >> 20} MiB")
            size = min(max(end, 2 * len(self._data), FIRST_READ_BYTES), self._file.size)
            self._data += self._file.read(len(self._data), size - len(self._data))
        return self._data[start:end]

    def _damaged(self, problem: str) -> LoadError:
        return LoadError(f"{self._file.name} has a damaged header: {problem}.")
