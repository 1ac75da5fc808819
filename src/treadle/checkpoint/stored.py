"""Where a tensor's bytes are, whatever kind of file holds them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import FLOAT8
from treadle.checkpoint.files import reading
from treadle.errors import LoadError

# By their names in safetensors.
DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F8_E4M3": FLOAT8,
}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, first: int, count: int) -> NDArray[Any]:
        """Flat. It reads instead of mapping, so the files never count as memory."""
        values = np.empty(count, DTYPES[self.dtype])
        with reading(self.path) as file:
            file.seek(self.offset + first * values.itemsize)
            if file.readinto(values.view(np.uint8).data) != values.nbytes:
                raise LoadError(f"{self.path} was cut off while it was being read.")
        return values
