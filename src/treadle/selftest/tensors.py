"""Makes repeatable random weights that are large enough for every one of them to matter."""

import zlib
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from treadle.backends.quantized import QuantizedTensor
from treadle.backends.weights import FLOAT8, SCALE_GROUP, TensorSlice
from treadle.checkpoint.dummy import PROJECTION

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
FP8_CODE_STD = 64  # the standard deviation of FP8 codes, which their scales undo


class RandomTensors:
    """A TensorSource whose values are random, but depend only on a tensor's name and shape.

    With `fp8`, projections are in FP8, with scales for blocks of 128 by 128 and input scales.
    """

    def __init__(self, fp8: bool) -> None:
        self._fp8 = fp8

    def dtype(self, rows: TensorSlice) -> np.dtype[Any]:
        if ".lora_" in rows.name:
            return np.dtype(np.float32)
        return FLOAT8 if self._fp8 and PROJECTION.fullmatch(rows.name) else BFLOAT16

    def read(self, rows: TensorSlice) -> NDArray[Any]:
        tensor = _seeded_normal(rows.name, rows.shape).reshape(-1, rows.width)
        values = tensor[rows.first_row : rows.first_row + rows.num_rows]
        if self.dtype(rows) == FLOAT8:
            values = (values * FP8_CODE_STD).clip(-448, 448)
        elif len(rows.shape) == 1:
            mean = 1 if rows.name.endswith((".weight", "scalar")) else 0  # a gain, or else a bias
            values = values / 5 + mean
        else:
            values = values * rows.width**-0.5
        return np.asarray(values, self.dtype(rows))

    def quantized(self, rows: TensorSlice, transposed: bool = False) -> QuantizedTensor | None:
        return None

    def scales(self, rows: TensorSlice) -> NDArray[np.float32]:
        row, column = np.indices((rows.num_rows, -(-rows.width // SCALE_GROUP)))
        blocks = (row + rows.first_row) // 128 + column * SCALE_GROUP // 128
        return np.asarray((0.7 + 0.3 * (blocks % 3)) * rows.width**-0.5 / FP8_CODE_STD, np.float32)

    def input_scale(self, rows: TensorSlice) -> float | None:
        return (24 + zlib.crc32(rows.name.encode()) % 16) / 448


@cache
def _seeded_normal(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
    """Return standard normal values, from a generator that is seeded by the name."""
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
