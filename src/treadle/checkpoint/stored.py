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

# The dtypes that Treadle reads, by their names in safetensors.
DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F8_E4M3": FLOAT8,
}


@dataclass(frozen=True)
class StoredTensor:
    """Says where in a file one contiguous, row-major tensor is stored."""

    path: Path
    offset: int  # in bytes, from the start of the file
    dtype: str  # as safetensors names it; only those in DTYPES can be read
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """Return the number of values in the tensor."""
        return math.prod(self.shape)

    def read(self, start: int, num_values: int) -> NDArray[Any]:
        """Read `num_values` values of the flattened tensor, from index `start`.

        It copies them instead of mapping the file, so the file never counts as the process's
        memory.
        """
        values = np.empty(num_values, DTYPES[self.dtype])
        with open_binary(self.path) as file:
            file.seek(self.offset + start * values.itemsize)
            if file.readinto(values.view(np.uint8).data) != values.nbytes:
                raise LoadError(f"{self.path} was cut off while it was being read.")
        return values
