"""Finds the tensors in a pytorch_model.bin, without PyTorch and without running any of its code.

The file is a zip of a pickle and of one uncompressed member for each storage. The pickle may name
only the few classes and functions that _RestrictedUnpickler lists, and gets inert stand-ins.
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

from treadle.checkpoint.safetensors import MAX_HEADER_BYTES, NonNegativeInt
from treadle.checkpoint.stored import DTYPES, StoredTensor
from treadle.errors import LoadError

# Maps PyTorch's storage classes to the names of their dtypes in safetensors.
STORAGE_DTYPES = {"BFloat16Storage": "BF16", "HalfStorage": "F16", "FloatStorage": "F32"}


class _TensorView(NamedTuple):
    """Describes a tensor as a view of a storage, as the pickle does."""

    storage: tuple[str, str]  # its dtype and its member's name
    storage_offset: NonNegativeInt  # in values
    shape: tuple[NonNegativeInt, ...]
    strides: tuple[NonNegativeInt, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    """Unpickles a state dict into plain tuples, and refuses a pickle that names anything else."""

    def find_class(self, module: str, name: str) -> Any:
        """Return an inert stand-in for a class or function that the pickle names, or refuse it."""
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: arguments[:4]
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", storage if storage.endswith("Storage"):
                return STORAGE_DTYPES.get(storage, storage)
        raise pickle.UnpicklingError(f"it asks to run {f'{module}.{name}'!r}, which is refused")

    def persistent_load(self, persistent_id: Any) -> Any:
        """Return the dtype and the zip member's name of a storage, without reading it."""
        return persistent_id[1:3]  # of ("storage", dtype, member name, device, size)


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Return where each tensor of a PyTorch file is stored, by name.

    Raises LoadError if the file is damaged, or holds anything but a dict of contiguous tensors.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            if members["data.pkl"].file_size > MAX_HEADER_BYTES:
                raise ValueError("its index is too large")
            if "byteorder" in members and archive.open(members["byteorder"]).read(3) == b"big":
                raise ValueError("it is big-endian")
            data = archive.read(members["data.pkl"])
        # The unpickler would allocate its memo up to any index that the file names.
        memo_indices = (
            index for opcode, index, _ in pickletools.genops(data) if opcode.name.endswith("PUT")
        )
        if any(index and index > len(data) for index in memo_indices):
            raise ValueError("its index is damaged")
        state_dict = _RestrictedUnpickler(BytesIO(data)).load()
        views = msgspec.convert(state_dict, dict[str, _TensorView])
        return {name: _locate_tensor(path, name, view, members) for name, view in views.items()}
    except zipfile.BadZipFile:
        raise LoadError(f"{path} is cut off, or was saved by a PyTorch older than 1.6.") from None
    except Exception as error:  # a damaged pickle can fail in any way
        raise LoadError(f"{path} is not a plain PyTorch checkpoint: {error}.") from None


def _locate_tensor(
    path: Path, name: str, view: _TensorView, members: dict[str, zipfile.ZipInfo]
) -> StoredTensor:
    """Find a tensor's bytes in the zip. Raises ValueError if they cannot be read in place."""
    dtype, key = view.storage
    member = members[f"data/{key}"]
    itemsize = DTYPES[dtype].itemsize if dtype in DTYPES else 0
    for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if itemsize and size > 1 and stride != math.prod(view.shape[axis + 1 :]):
            raise ValueError(f"{name} is not contiguous")
    if member.compress_type != zipfile.ZIP_STORED:
        raise ValueError("it has been compressed")
    if (view.storage_offset + math.prod(view.shape)) * itemsize > member.file_size:
        raise ValueError(f"{name} is larger than its storage")
    with path.open("rb") as file:
        # A member's 30-byte header ends with the lengths of its name and extra field, which follow.
        file.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<2H", file.read(4)))
    return StoredTensor(path, start + view.storage_offset * itemsize, dtype, view.shape)
