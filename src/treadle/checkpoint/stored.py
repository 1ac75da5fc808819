"""Locates and reads a tensor's bytes, whatever kind of file holds them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import FLOAT8
from treadle.checkpoint.files import open_binary
from treadle.errors import LoadError

# The dtypes of weights that stand alone, by their names in safetensors.
DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F8_E4M3": FLOAT8,
}
# With these, they are all that Treadle reads. Packed weights are made of them.
ALL_DTYPES = DTYPES | {
    name: np.dtype(code)
    for name, code in {"U8": "u1", "F8_E8M0": "u1", "I8": "i1", "I32": "i4", "I64": "i8"}.items()
}


@dataclass(frozen=True)
class StoredTensor:
    """Says where in a file one tensor is stored."""

    path: Path
    offset: int  # in bytes, from the start of the file
    dtype: str  # as safetensors names it; only those in ALL_DTYPES can be read
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in values, unless it is contiguous and row-major

    @property
    def size(self) -> int:
        """Return the number of values in the tensor."""
        return math.prod(self.shape)

    def read(self, start: int, num_values: int) -> NDArray[Any]:
        """Read `num_values` values of the flattened tensor, from index `start`.

        It copies them instead of mapping the file, so the file never counts as the process's
        memory.
        """
        if self.strides:
            width = self.size // self.shape[0]
            rows = self.map()[start // width : -(-(start + num_values) // width)]
            return rows.flatten()[start % width :][:num_values]
        values = np.empty(num_values, ALL_DTYPES[self.dtype])
        with open_binary(self.path) as file:
            file.seek(self.offset + start * values.itemsize)
            if file.readinto(values.view(np.uint8).data) != values.nbytes:
                raise LoadError(f"{self.path} was cut off while it was being read.")
        return values

    def map(self) -> NDArray[Any]:
        """Return the whole tensor, mapped while the result lives, to read a few columns of."""
        dtype = ALL_DTYPES[self.dtype]
        with open_binary(self.path) as file:
            if not self.strides:
                return np.asarray(np.memmap(file, dtype, "r", self.offset, self.shape))
            last = sum(
                (size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)
            )
            values = np.memmap(file, dtype, "r", self.offset, last + 1)
        strides = [step * dtype.itemsize for step in self.strides]
        return np.ndarray(self.shape, dtype, values.view(np.uint8), strides=strides)
