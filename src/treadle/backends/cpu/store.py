"""Streams weights from a checkpoint into the CPU kernels' packed layout."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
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
    read_finite,
    read_floats,
)
from treadle.errors import LoadError

# One read gives work to many threads: it has 128 panels of 16 rows, if they are 4,096 wide. Each
# thread that is loading a weight holds one or two reads.
MAX_VALUES_PER_READ = 1 << 23
NO_ROWS = np.empty((0, 0), np.float32)  # tells the kernels that an optional array is absent
HIGH_PRECISION_FORMATS = {"int8": _kernels.Format.precise_int8, "int4": _kernels.Format.int6}


class WeightStore:
    """Loads weights for the CPU kernels, and holds them by their declarations.

    `matrix_format` names the format for matrices, such as "int8". None keeps the checkpoint's.
    Floats are multiplied in `arithmetic`, but if `keeps_float32`, float32 weights stay in float32.
    Several threads may load different weights at once. They take turns at the kernels' threads.
    """

    def __init__(
        self,
        device: _kernels.Device,
        matrix_format: str | None,
        arithmetic: _kernels.Arithmetic,
        keeps_float32: bool,
    ) -> None:
        self._device = device
        self._arithmetic = arithmetic
        self._keeps_float32 = keeps_float32
        self._matrix_format = matrix_format
        self._loaded: dict[Weight, _kernels.PackedMatrix | NDArray[np.float32]] = {}

    def __getitem__(self, weight: Weight) -> _kernels.PackedMatrix | list[float]:
        """Return a loaded weight as the kernels take it: a packed matrix, or a list of floats."""
        loaded = self._loaded[weight]
        return loaded if isinstance(loaded, _kernels.PackedMatrix) else list(loaded.tolist())

    def choose_format(self, weight: Weight, source: TensorSource) -> _kernels.Format:
        """Choose a weight's format from `matrix_format`, its precision and its stored dtype."""
        dtypes = {source.dtype(part).name for part in weight.parts}
        if isinstance(weight, Vector):
            return _kernels.Format.float32
        if self._matrix_format in HIGH_PRECISION_FORMATS and weight.precision is Precision.HIGH:
            return HIGH_PRECISION_FORMATS[self._matrix_format]
        if self._matrix_format and weight.precision is not Precision.EXACT:
            return _kernels.Format[self._matrix_format]
        # Scales run along a checkpoint's rows, so transposed FP8 stays exact only as floats.
        if len(dtypes) > 1 or (weight.transposed and FLOAT8.name in dtypes):
            return _kernels.Format.float32
        return _kernels.Format[dtypes.pop()]

    def _choose_arithmetic(self, matrix: Matrix, format: _kernels.Format) -> _kernels.Arithmetic:
        """Choose how to multiply a matrix, if its format leaves a choice."""
        is_kept = format is _kernels.Format.float32 and self._keeps_float32
        if is_kept or matrix.precision is Precision.EXACT:
            return _kernels.Arithmetic.float32
        return self._arithmetic

    def num_bytes(self, weight: Weight, source: TensorSource) -> int:
        """Return an upper bound on the bytes that a weight will take.

        How well bfloat16 compresses for float32 arithmetic is known only once it has been read.
        """
        if isinstance(weight, Vector):
            return 4 * sum(part.width for part in weight.parts)
        format = self.choose_format(weight, source)
        arithmetic = self._choose_arithmetic(weight, format)
        return self._device.matrix_bytes(format, *_dimensions(weight), arithmetic)

    def load(self, weight: Weight, source: TensorSource) -> None:
        """Read a weight and keep it. For float32 arithmetic, it tries to compress bfloat16."""
        if isinstance(weight, Vector):
            parts = [read_finite(source, part)[0] for part in weight.parts]
            self._loaded[weight] = np.concatenate(parts)
            return
        format = self.choose_format(weight, source)
        is_float32 = self._choose_arithmetic(weight, format) is _kernels.Arithmetic.float32
        if format is _kernels.Format.bfloat16 and is_float32:
            with suppress(OverflowError):  # its weights are spread too widely, or many are zero
                self._loaded[weight] = self._pack(weight, source, _kernels.Format.packed_bfloat16)
                return
        self._loaded[weight] = self._pack(weight, source, format)

    def _pack(
        self, weight: Matrix, source: TensorSource, format: _kernels.Format
    ) -> _kernels.PackedMatrix:
        """Allocate a matrix in `format`, and fill it from the source, a group of rows at a time."""
        read = _read_transposed if weight.transposed else _read_row_groups
        packed = self._device.allocate_matrix(
            format, *_dimensions(weight), self._choose_arithmetic(weight, format)
        )
        if weight.shard_start is not None:
            packed.set_shard_offset(weight.shard_start)
        for expert, parts in enumerate(weight.experts):
            # A gated matrix is packed as its gate half and then its up half.
            halves = [(False, parts[:1]), (True, parts[1:])] if weight.gated else [(False, parts)]
            for is_up, half in halves:
                for first_output, rows, scales in read(half, source):
                    stored = rows.view(np.uint8), _kernels.Format[rows.dtype.name]
                    try:
                        self._device.pack(packed, *stored, expert, first_output, is_up, scales)
                    except ValueError as error:
                        for part in half[:-1]:  # finds which of the fused tensors is at fault
                            read_finite(source, part)
                        raise LoadError(f"Cannot load {half[-1].name}: {error}.") from None
        return packed


def _dimensions(matrix: Matrix) -> tuple[int, int, int, bool]:
    """Return a matrix's shape as the kernels take it: experts, outputs, inputs and gatedness."""
    return len(matrix.experts), matrix.out_features, matrix.in_features, matrix.gated


# For each group of rows: the index of its first output, its values, and their scales if FP8.
RowGroups = Iterator[tuple[int, NDArray[Any], NDArray[np.float32]]]


def _read_row_groups(parts: Sequence[TensorSlice], source: TensorSource) -> RowGroups:
    """Read stacked parts in groups of rows. Parts of different dtypes are all read as float32."""
    dtypes = {source.dtype(part) for part in parts}
    for first_output, group_size in _plan_row_groups(parts):
        pieces = []
        offset = first_output  # the group's first row, counted from the start of the current part
        for part in parts:
            begin, end = max(offset, 0), min(offset + group_size, part.num_rows)
            if begin < end:
                pieces.append(part.slice_rows(begin, end - begin))
            offset -= part.num_rows
        if len(dtypes) > 1:
            yield (
                first_output,
                _concatenate([read_floats(source, piece) for piece in pieces]),
                NO_ROWS,
            )
        else:
            scales = _concatenate(list(map(source.scales, pieces))) if FLOAT8 in dtypes else NO_ROWS
            yield first_output, _concatenate(list(map(source.read, pieces))), scales


def _plan_row_groups(parts: Sequence[TensorSlice]) -> Iterator[tuple[int, int]]:
    """Yield each group's first row, a multiple of the kernels' panel height, and its row count.

    A group spans two parts, which costs a copy, only if they meet in the middle of a panel.
    """
    alignment = _kernels.PACK_ROW_ALIGNMENT
    max_rows = max(MAX_VALUES_PER_READ // parts[0].width // alignment, 1) * alignment
    *starts, num_rows = accumulate((part.num_rows for part in parts), initial=0)
    for start, end in pairwise([*(row for row in starts if row % alignment == 0), num_rows]):
        for first_row in range(start, end, max_rows):
            yield first_row, min(max_rows, end - first_row)


def _read_transposed(parts: Sequence[TensorSlice], source: TensorSource) -> RowGroups:
    """Read a part that is stored as [inputs, outputs], as one group of float32 rows."""
    yield 0, np.ascontiguousarray(read_floats(source, parts[0]).T), NO_ROWS


def _concatenate(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    """Return the arrays' rows as one contiguous array, without a copy if none is needed."""
    return np.concatenate(arrays) if len(arrays) > 1 else np.ascontiguousarray(arrays[0])
