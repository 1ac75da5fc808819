"""Makes random weights, for measuring a model's speed and memory without its checkpoint."""

import re
import zlib
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.quantized import QuantizedRows, QuantizedTensor, QuantScheme
from treadle.backends.weights import FLOAT8, SCALE_GROUP, TensorSlice, Vector, Weight
from treadle.checkpoint.quantization import MXFP4_EXPERTS

POOL_SIZE = 2_097_143  # a prime, so that rows do not repeat
WEIGHT_STD = 0.02
FLOAT8_STD = 64  # of FP8 values before they are scaled
# Matches the names of the tensors that checkpoints quantise.
PROJECTION = re.compile(r"model\.layers\..*(_proj(_qkvz?|_z)?|_mqa|_linear|\.w[123])\.weight")
EXPERT_PROJECTION = re.compile(r"model\.layers\..*\.experts\..*\.weight")
# A vector with one of these endings holds gains: of a norm, or of Gemma 4's layers and routers.
GAIN_SUFFIXES = (".weight", ".layer_scalar", ".router.scale", ".router.per_expert_scale")


class DummyTensors:
    """A TensorSource of repeatable random weights, all cut from one pool of normal values.

    Projections are quantised in `scheme`, if there is one, or else in FP8 if `fp8`. Gains are 1,
    once any offset that their vector among `weights` declares has been added.
    """

    def __init__(
        self,
        dtype: str,
        fp8: bool = False,
        scheme: QuantScheme | None = None,
        weights: Iterable[Weight] = (),
    ) -> None:
        self._dtype = np.dtype(dtype)
        self._is_fp8 = fp8 and not scheme
        self._scheme = scheme
        self._quantized_names = EXPERT_PROJECTION if scheme is MXFP4_EXPERTS else PROJECTION
        self._offsets = {
            part.name: weight.offset
            for weight in weights
            if isinstance(weight, Vector)
            for part in weight.parts
        }
        self._pool = cache(_make_pool)

    def dtype(self, rows: TensorSlice) -> np.dtype[Any]:
        return FLOAT8 if self._is_fp8 and PROJECTION.fullmatch(rows.name) else self._dtype

    def read(self, rows: TensorSlice) -> NDArray[Any]:
        shape = rows.num_rows, rows.width
        if len(rows.shape) == 1 and rows.name.endswith(GAIN_SUFFIXES):
            return np.full(shape, 1 - self._offsets.get(rows.name, 0), self._dtype)
        return self._cut(self.dtype(rows), rows)

    def quantized(self, rows: TensorSlice, transposed: bool = False) -> QuantizedTensor | None:
        scheme = self._scheme
        if not scheme or transposed or not self._quantized_names.fullmatch(rows.name):
            return None

        def read(first_row: int, num_rows: int) -> QuantizedRows:
            codes = self._cut(np.dtype(np.uint8), rows.slice_rows(first_row, num_rows))
            scale = WEIGHT_STD * 3.5 / 2**scheme.bits  # of uniform codes
            factors = {
                role: np.full(
                    (num_rows, -(-rows.width // span)), scale if role == "scale" else 1, dtype
                )
                for role, (dtype, span) in scheme.factors.items()
            }
            return QuantizedRows(codes >> 8 - scheme.bits, factors)

        return QuantizedTensor(scheme, rows.num_rows, rows.width, read)

    def scales(self, rows: TensorSlice) -> NDArray[np.float32]:
        shape = rows.num_rows, -(-rows.width // SCALE_GROUP)
        return np.full(shape, WEIGHT_STD / FLOAT8_STD, np.float32)

    def input_scale(self, rows: TensorSlice) -> float | None:
        return None

    def _cut(self, dtype: np.dtype[Any], rows: TensorSlice) -> NDArray[Any]:
        """Return the values of the pool that stand for these rows."""
        shape = rows.num_rows, rows.width
        start = (zlib.crc32(rows.name.encode()) + rows.first_row * rows.width) % POOL_SIZE
        values = self._pool(dtype)[start : start + min(rows.num_rows * rows.width, POOL_SIZE)]
        return values.reshape(shape) if values.size < POOL_SIZE else np.resize(values, shape)


def _make_pool(dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return POOL_SIZE seeded values twice over, so that a slice may start anywhere."""
    if dtype == np.uint8:
        return np.tile(np.random.default_rng(0).integers(256, size=POOL_SIZE, dtype=np.uint8), 2)
    std = FLOAT8_STD if dtype == FLOAT8 else WEIGHT_STD
    values = np.random.default_rng(0).standard_normal(POOL_SIZE, np.float32) * std
    return np.tile(values.astype(dtype), 2)
