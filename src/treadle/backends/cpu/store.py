"""Streams weights from a checkpoint into the kernels' layout."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu import _kernels
from treadle.backends.weights import (
    FLOAT8,
    Matrix,
    Precision,
    TensorSlice,
    TensorSource,
    Vector,
    Weight,
    read_floats,
)
from treadle.errors import LoadError

# Small enough to be still in the processor's cache when it is packed.
SLICE_VALUES = 1 << 20
NO_ROWS = np.empty((0, 0), np.float32)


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
        # Scales run along a checkpoint's rows, so transposed FP8 stays exact only as floats.
        if len(dtypes) > 1 or (weight.transposed and FLOAT8.name in dtypes):
            return _kernels.Format.float32
        return _kernels.Format[dtypes.pop()]

    def bytes(self, weight: Weight, source: TensorSource) -> int:
        """At most: how well bfloat16 packs is known only once it has been read."""
        if isinstance(weight, Vector):
            return 4 * sum(part.width for part in weight.parts)
        return self._device.matrix_bytes(self.format(weight, source), *_dimensions(weight))

    def load(self, weight: Weight, source: TensorSource) -> None:
        if isinstance(weight, Vector):
            parts = [read_floats(source, part)[0] for part in weight.parts]
            self._loaded[weight] = np.concatenate(parts)
            return
        format = self.format(weight, source)
        if format is _kernels.Format.bfloat16:
            with suppress(OverflowError):  # its weights are spread too widely, or many are zero
                self._loaded[weight] = self._pack(weight, source, _kernels.Format.packed_bfloat16)
                return
        self._loaded[weight] = self._pack(weight, source, format)

    def _pack(
        self, weight: Matrix, source: TensorSource, format: _kernels.Format
    ) -> _kernels.Matrix:
        packed = self._device.matrix(format, *_dimensions(weight))
        if weight.shard_start is not None:
            packed.start_at(weight.shard_start)
        for expert, stack in enumerate(weight.experts):
            halves = [stack[:1], stack[1:]] if weight.gated else [stack]
            for up, half in enumerate(halves):
                slices = (_transposed if weight.transposed else _slices)(half, source)
                for first, rows, scales in slices:
                    stored = rows.view(np.uint8), _kernels.Format[rows.dtype.name]
                    try:
                        self._device.pack(packed, *stored, expert, first, bool(up), scales)
                    except ValueError as error:
                        names = " or ".join(dict.fromkeys(part.name for part in half))
                        raise LoadError(f"Cannot load {names}: {error}.") from None
        return packed


def _dimensions(matrix: Matrix) -> tuple[int, int, int, bool]:
    return len(matrix.experts), matrix.outputs, matrix.inputs, matrix.gated


# Each slice's first output, its values, and their scales if they are FP8.
Slices = Iterator[tuple[int, NDArray[Any], NDArray[np.float32]]]


def _slices(parts: Sequence[TensorSlice], source: TensorSource) -> Slices:
    """Reads stacked parts in slices that start on a panel, wherever the parts themselves end."""
    step = max(SLICE_VALUES // parts[0].width // _kernels.PACK_ROWS, 4) * _kernels.PACK_ROWS
    dtypes = {source.dtype(part) for part in parts}
    for first in range(0, sum(part.count for part in parts), step):
        pieces, offset = [], first
        for part in parts:
            begin, end = max(offset, 0), min(offset + step, part.count)
            if begin < end:
                pieces.append(part.slice_rows(begin, end - begin))
            offset -= part.count
        if len(dtypes) > 1:
            yield first, _join([read_floats(source, piece) for piece in pieces]), NO_ROWS
        else:
            scales = _join(list(map(source.scales, pieces))) if FLOAT8 in dtypes else NO_ROWS
            yield first, _join(list(map(source.read, pieces))), scales


def _transposed(parts: Sequence[TensorSlice], source: TensorSource) -> Slices:
    yield 0, np.ascontiguousarray(read_floats(source, parts[0]).T), NO_ROWS


def _join(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(arrays) if len(arrays) > 1 else np.ascontiguousarray(arrays[0])
