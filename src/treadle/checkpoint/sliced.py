"""Reads just the columns of a tensor that one tensor-parallel rank holds."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.quantized import QuantizedTensor
from treadle.backends.weights import FLOAT8, SCALE_GROUP, TensorSlice, TensorSource, read_floats


class SlicedTensors:
    """A TensorSource that wraps another, and narrows what it reads to `TensorSlice.columns`.

    FP8 columns that start in the middle of a scale's group are returned dequantised, in float32.
    """

    def __init__(self, source: TensorSource) -> None:
        self._source = source

    def dtype(self, rows: TensorSlice) -> np.dtype[Any]:
        dtype = self._source.dtype(rows)
        splits_scale_group = dtype == FLOAT8 and rows.columns and rows.columns.start % SCALE_GROUP
        return np.dtype(np.float32) if splits_scale_group else dtype

    def read(self, rows: TensorSlice) -> NDArray[Any]:
        if not rows.columns:
            return self._source.read(rows)
        full_rows = replace(rows, columns=None)
        if self.dtype(rows) == self._source.dtype(rows):
            values = self._source.read(full_rows)
        else:
            values = read_floats(self._source, full_rows)
        return np.ascontiguousarray(values[:, rows.columns.start : rows.columns.stop])

    def quantized(self, rows: TensorSlice, transposed: bool = False) -> QuantizedTensor | None:
        if not rows.columns:
            return self._source.quantized(rows, transposed)
        tensor = self._source.quantized(replace(rows, columns=None))
        return tensor.slice_inputs(rows.columns) if tensor and not transposed else None

    def scales(self, rows: TensorSlice) -> NDArray[np.float32]:
        scales = self._source.scales(replace(rows, columns=None))
        if not rows.columns:
            return scales
        first_group = rows.columns.start // SCALE_GROUP
        end_group = -(-rows.columns.stop // SCALE_GROUP)
        return np.ascontiguousarray(scales[:, first_group:end_group])

    def input_scale(self, rows: TensorSlice) -> float | None:
        return self._source.input_scale(rows)
