"""Finds the tensors in a pytorch_model.bin, without PyTorch and without running any of its code.

The file is a zip of a pickle and of one uncompressed member for each storage. The pickle may name
only the few things below, and gets inert stand-ins for them.
"""

import math
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from treadle.checkpoint.safetensors import MAX_HEADER_BYTES, Count
from treadle.checkpoint.stored import DTYPES, StoredTensor
from treadle.errors import LoadError

STORAGES = {"BFloat16Storage": "BF16", "HalfStorage": "F16", "FloatStorage": "F32"}


class _View(NamedTuple):
    storage: tuple[str, str]  # its dtype and its member's name
    first: Count
    shape: tuple[Count, ...]
    strides: tuple[Count, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: arguments[:4]
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", storage if storage.endswith("Storage"):
                return STORAGES.get(storage, storage)
        raise pickle.UnpicklingError(f"it asks to run {f'{module}.{name}'!r}, which is refused")

    def persistent_load(self, identity: Any) -> Any:
        return identity[1:3]


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            if members["data.pkl"].file_size > MAX_HEADER_BYTES:
                raise ValueError("its index is too large")
            if "byteorder" in members and archive.open(members["byteorder"]).read(3) == b"big":
                raise ValueError("it is big-endian")
            data = archive.read(members["data.pkl"])
        # The unpickler would allocate its memo up to any index that the file names.
        puts = (index for code, index, _ in pickletools.genops(data) if code.name.endswith("PUT"))
        if any(index and index > len(data) for index in puts):
            raise ValueError("its index is damaged")
        content = _Unpickler(BytesIO(data)).load()
        views = msgspec.convert(content, dict[str, _View])
        return {name: _locate(path, name, view, members) for name, view in views.items()}
    except zipfile.BadZipFile:
        raise LoadError(f"{path} is cut off, or was saved by a PyTorch older than 1.6.") from None
    except Exception as error:  # a damaged pickle can fail in any way
        raise LoadError(f"{path} is not a plain PyTorch checkpoint: {error}.") from None


def _locate(
    path: Path, name: str, view: _View, members: dict[str, zipfile.ZipInfo]
) -> StoredTensor:
    dtype, key = view.storage
    member, item = members[f"data/{key}"], DTYPES[dtype].itemsize if dtype in DTYPES else 0
    for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if item and size > 1 and stride != math.prod(view.shape[axis + 1 :]):
            raise ValueError(f"{name} is not contiguous")
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError("it has been compressed")
    if (view.first + math.prod(view.shape)) * item > member.file_size:
        raise ValueError(f"{name} is larger than its storage")
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)  # the lengths of the member's name and extra field
        start = member.header_offset + 30 + sum(struct.unpack("<2H", file.read(4)))
    return StoredTensor(path, start + view.first * item, dtype, view.shape)
