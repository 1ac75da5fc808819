"""Random weights that are large enough for every one of them to matter."""

import zlib
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import FLOAT8, SCALE_GROUP, TensorSlice
from treadle.checkpoint.dummy import PROJECTION

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
CODE_DEVIATION = 64


class RandomTensors:
    """Implements TensorSource. With `fp8`, projections have block scales and input scales."""

    def __init__(self, fp8: bool) -> None:
        self._fp8 = fp8

    def dtype(self, rows: TensorSlice) -> np.dtype[Any]:
        return FLOAT8 if self._fp8 and PROJECTION.fullmatch(rows.name) else BFLOAT16

    def read(self, rows: TensorSlice) -> NDArray[Any]:
        values = _normal(rows.name, rows.shape).reshape(-1, rows.width)[rows.first :][: rows.count]
        if self.dtype(rows) == FLOAT8:
            values = (values * CODE_DEVIATION).clip(-448, 448)
        elif len(rows.shape) == 1:
            values = values / 5 + rows.name.endswith(".weight")
        else:
            values = values * rows.width**-0.5
        return np.asarray(values, self.dtype(rows))

    def scales(self, rows: TensorSlice) -> NDArray[np.float32]:
        row, column = np.indices((rows.count, -(-rows.width // SCALE_GROUP)))
        blocks = (row + rows.first) // 128 + column * SCALE_GROUP // 128
        return np.asarray(
            (0.7 + 0.3 * (blocks % 3)) * rows.width**-0.5 / CODE_DEVIATION, np.float32
        )

    def input_scale(self, rows: TensorSlice) -> float | None:
        return (24 + zlib.crc32(rows.name.encode()) % 16) / 448


@cache
def _normal(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
