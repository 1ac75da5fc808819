"""Makes random weights, for measuring a model's speed and memory without its checkpoint."""

import re
import zlib
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import FLOAT8, SCALE_GROUP, TensorSlice

POOL_SIZE = 2_097_143  # a prime, so that rows do not repeat
WEIGHT_STD = 0.02
FLOAT8_STD = 64  # of FP8 values before they are scaled
# Matches the names of the tensors that FP8 checkpoints quantise.
PROJECTION = re.compile(r"model\.layers\..*(_proj|_mqa|_linear)\.weight")


class DummyTensors:
    """A TensorSource of repeatable random weights, all cut from one pool of normal values."""

    def __init__(self, dtype: str, fp8: bool = False) -> None:
        self._dtype = np.dtype(dtype)
        self._is_fp8 = fp8
        self._pool = cache(_make_pool)

    def dtype(self, rows: TensorSlice) -> np.dtype[Any]:
        return FLOAT8 if self._is_fp8 and PROJECTION.fullmatch(rows.name) else self._dtype

    def read(self, rows: TensorSlice) -> NDArray[Any]:
        shape = rows.num_rows, rows.width
        if len(rows.shape) == 1 and rows.name.endswith(".weight"):  # a norm's gains
            return np.ones(shape, self._dtype)
        start = (zlib.crc32(rows.name.encode()) + rows.first_row * rows.width) % POOL_SIZE
        num_values = min(rows.num_rows * rows.width, POOL_SIZE)
        values = self._pool(self.dtype(rows))[start : start + num_values]
        return values.reshape(shape) if values.size < POOL_SIZE else np.resize(values, shape)

    def scales(self, rows: TensorSlice) -> NDArray[np.float32]:
        shape = rows.num_rows, -(-rows.width // SCALE_GROUP)
        return np.full(shape, WEIGHT_STD / FLOAT8_STD, np.float32)

    def input_scale(self, rows: TensorSlice) -> float | None:
        return None


def _make_pool(dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return POOL_SIZE seeded normal values twice over, so that a slice may start anywhere."""
    std = FLOAT8_STD if dtype == FLOAT8 else WEIGHT_STD
    values = np.random.default_rng(0).standard_normal(POOL_SIZE, np.float32) * std
    return np.tile(values.astype(dtype), 2)
