"""Random weights, for measuring a model's speed and memory without its checkpoint."""

import zlib
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import Rows

POOL_SIZE = 2_097_143  # a prime, so that rows do not repeat


class DummyTensors:
    """Implements TensorSource, with windows on one pool of normal values."""

    def __init__(self, dtype: str) -> None:
        self._dtype = np.dtype(dtype)

    @cached_property
    def _pool(self) -> NDArray[Any]:
        values = np.random.default_rng(0).standard_normal(POOL_SIZE, np.float32) * 0.02
        return np.tile(values.astype(self._dtype), 2)

    def dtype(self, rows: Rows) -> np.dtype[Any]:
        return self._dtype

    def read(self, rows: Rows) -> NDArray[Any]:
        shape = rows.count, rows.shape[-1]
        if rows.name.endswith("norm.weight"):
            return np.ones(shape, self._dtype)
        start = (zlib.crc32(rows.name.encode()) + rows.first * shape[1]) % POOL_SIZE
        window = self._pool[start : start + min(shape[0] * shape[1], POOL_SIZE)]
        return window.reshape(shape) if window.size < POOL_SIZE else np.resize(window, shape)
