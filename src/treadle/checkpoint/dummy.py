"""Random weights, for measuring a model's speed and memory without its checkpoint."""

import re
import zlib
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import FLOAT8, SCALE_GROUP, TensorSlice

POOL_SIZE = 2_097_143  # a prime, so that rows do not repeat
DEVIATION, FLOAT8_DEVIATION = 0.02, 64
PROJECTION = re.compile(r"model\.layers\..*(_proj|_mqa|_linear)\.weight")


class DummyTensors:
    """Implements TensorSource, with windows on one pool of normal values."""

    def __init__(self, dtype: str, fp8: bool = False) -> None:
        self._dtype, self._fp8 = np.dtype(dtype), fp8
        self._pool = cache(_make_pool)

    def dtype(self, rows: TensorSlice) -> np.dtype[Any]:
        return FLOAT8 if self._fp8 and PROJECTION.fullmatch(rows.name) else self._dtype

    def read(self, rows: TensorSlice) -> NDArray[Any]:
        shape = rows.count, rows.width
        if len(rows.shape) == 1 and rows.name.endswith(".weight"):  # a norm's gains
            return np.ones(shape, self._dtype)
        start = (zlib.crc32(rows.name.encode()) + rows.first * shape[1]) % POOL_SIZE
        window = self._pool(self.dtype(rows))[start : start + min(shape[0] * shape[1], POOL_SIZE)]
        return window.reshape(shape) if window.size < POOL_SIZE else np.resize(window, shape)

    def scales(self, rows: TensorSlice) -> NDArray[np.float32]:
        shape = rows.count, -(-rows.width // SCALE_GROUP)
        return np.full(shape, DEVIATION / FLOAT8_DEVIATION, np.float32)

    def input_scale(self, rows: TensorSlice) -> float | None:
        return None


def _make_pool(dtype: np.dtype[Any]) -> NDArray[Any]:
    deviation = FLOAT8_DEVIATION if dtype == FLOAT8 else DEVIATION
    values = np.random.default_rng(0).standard_normal(POOL_SIZE, np.float32) * deviation
    return np.tile(values.astype(dtype), 2)
