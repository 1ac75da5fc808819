"""Streams weights from a checkpoint into the kernels' layout."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu import _kernels
from treadle.backends.weights import Matrix, Precision, Rows, TensorSource, Vector, Weight

# Small enough to be still in the processor's cache when it is packed.
SLICE_VALUES = 1 << 20


class WeightStore:
    def __init__(self, device: _kernels.Device, dtype: str | None) -> None:
        self._device = device
        self._dtype = dtype
        self._loaded: dict[Weight, _kernels.Matrix | NDArray[np.float32]] = {}

    def __getitem__(self, weight: Weight) -> _kernels.Matrix | list[float]:
        loaded = self._loaded[weight]
        return loaded if isinstance(loaded, _kernels.Matrix) else list(loaded.tolist())

    def format(self, weight: Weight, source: TensorSource) -> _kernels.Format:
        dtypes = {source.dtype(part).name for part in weight.parts}
        if isinstance(weight, Vector):
            return _kernels.Format.float32
        if self._dtype == "int4" and weight.precision is Precision.HIGH:
            return _kernels.Format.int6
        if self._dtype and weight.precision is not Precision.EXACT:
            return _kernels.Format[self._dtype]
        return _kernels.Format[dtypes.pop()] if len(dtypes) == 1 else _kernels.Format.float32

    def bytes(self, weight: Weight, source: TensorSource) -> int:
        if isinstance(weight, Vector):
            return 4 * sum(part.shape[-1] for part in weight.parts)
        return self._device.matrix_bytes(self.format(weight, source), *_dimensions(weight))

    def load(self, weight: Weight, source: TensorSource) -> None:
        if isinstance(weight, Vector):
            parts = [source.read(part)[0].astype(np.float32) for part in weight.parts]
            self._loaded[weight] = np.concatenate(parts)
            return
        packed = self._device.matrix(self.format(weight, source), *_dimensions(weight))
        for expert, stack in enumerate(weight.experts):
            halves = [stack[:1], stack[1:]] if weight.gated else [stack]
            for half, half_parts in enumerate(halves):
                for first, rows in _slices(half_parts, source):
                    stored = _kernels.Format[rows.dtype.name]
                    self._device.pack(packed, rows.view(np.uint8), stored, expert, first, half > 0)
        self._loaded[weight] = packed


def _dimensions(matrix: Matrix) -> tuple[int, int, int, bool]:
    return len(matrix.experts), matrix.outputs, matrix.inputs, matrix.gated


def _slices(parts: Sequence[Rows], source: TensorSource) -> Iterator[tuple[int, NDArray[Any]]]:
    """Reads stacked parts in slices that start on a panel, wherever the parts themselves end."""
    step = max(SLICE_VALUES // parts[0].shape[-1] // _kernels.PACK_ROWS, 4) * _kernels.PACK_ROWS
    for first in range(0, sum(part.count for part in parts), step):
        pieces, offset = [], first
        for part in parts:
            begin, end = max(offset, 0), min(offset + step, part.count)
            if begin < end:
                rows = replace(part, first=part.first + begin, count=end - begin)
                pieces.append(source.read(rows))
            offset -= part.count
        if len({piece.dtype for piece in pieces}) > 1:
            pieces = [piece.astype(np.float32) for piece in pieces]
        yield first, np.concatenate(pieces) if len(pieces) > 1 else pieces[0]
