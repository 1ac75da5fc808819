"""Reads the columns that one rank holds."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import FLOAT8, SCALE_GROUP, TensorSlice, TensorSource, read_floats


class SlicedTensors:
    """Implements TensorSource. FP8 that is cut within a group of scales comes as exact floats."""

    def __init__(self, source: TensorSource) -> None:
        self._source = source

    def dtype(self, rows: TensorSlice) -> np.dtype[Any]:
        dtype = self._source.dtype(rows)
        torn = dtype == FLOAT8 and rows.columns and rows.columns.start % SCALE_GROUP
        return np.dtype(np.float32) if torn else dtype

    def read(self, rows: TensorSlice) -> NDArray[Any]:
        if not rows.columns:
            return self._source.read(rows)
        whole, kept = replace(rows, columns=None), self.dtype(rows) == self._source.dtype(rows)
        values = self._source.read(whole) if kept else read_floats(self._source, whole)
        return np.ascontiguousarray(values[:, rows.columns.start : rows.columns.stop])

    def scales(self, rows: TensorSlice) -> NDArray[np.float32]:
        scales = self._source.scales(replace(rows, columns=None))
        if not rows.columns:
            return scales
        first, end = rows.columns.start // SCALE_GROUP, -(-rows.columns.stop // SCALE_GROUP)
        return np.ascontiguousarray(scales[:, first:end])

    def input_scale(self, rows: TensorSlice) -> float | None:
        return self._source.input_scale(rows)
