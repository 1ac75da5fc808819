"""Streams a matrix from a checkpoint into the CPU kernels' packed layout, some rows at a time."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.cpu import _kernels
from treadle.backends.cpu.matrix_plan import PartPlan
from treadle.backends.quantized import ROLES
from treadle.backends.weights import (
    FLOAT8,
    Matrix,
    TensorSlice,
    TensorSource,
    read_finite,
    read_floats,
)
from treadle.errors import LoadError

# One read gives work to many threads: it has 128 panels of 16 rows, if they are 4,096 wide. Each
# thread that is loading a weight holds one or two reads.
MAX_VALUES_PER_READ = 1 << 23
# Unpacking codes takes several passes, which are faster over what fits in the processor's cache.
MAX_CODES_PER_READ = 1 << 21
NO_ROWS = np.empty((0, 0), np.float32)  # tells the kernels that an optional array is absent


def fill_matrix(
    device: _kernels.Device, packed: _kernels.PackedMatrix, plan: PartPlan, source: TensorSource
) -> None:
    """Fill a matrix whose memory is zero. Raises LoadError if a weight is not finite.

    Raises OverflowError if the plan compresses bfloat16, and the weights do not allow that.
    """
    if plan.tensors:
        _fill_with_codes(device, packed, plan)
    else:
        _fill_with_floats(device, packed, plan.matrix, source)


def _fill_with_codes(
    device: _kernels.Device, packed: _kernels.PackedMatrix, plan: PartPlan
) -> None:
    for expert, parts in enumerate(plan.matrix.experts):
        first_output = 0
        for index, part in enumerate(parts):
            tensor, is_up = plan.tensors[index][expert], plan.matrix.gated and index == 1
            step = max(MAX_CODES_PER_READ // tensor.width // 128, 1) * 128
            for first in range(0, tensor.num_rows, step):
                codes, factors = tensor.read(first, min(step, tensor.num_rows - first))
                if not all(np.isfinite(array).all() for array in factors.values()):
                    raise LoadError(f"Cannot load {part.name}: its scales hold NaN or infinity.")
                arrays = [np.ascontiguousarray(factors.get(role, NO_ROWS)) for role in ROLES]
                stored = np.ascontiguousarray(codes), [array.view(np.uint8) for array in arrays]
                device.pack_quantized(packed, *stored, expert, first_output + first, is_up)
            first_output += 0 if plan.matrix.gated else tensor.num_rows


def _fill_with_floats(
    device: _kernels.Device, packed: _kernels.PackedMatrix, matrix: Matrix, source: TensorSource
) -> None:
    read = _read_transposed if matrix.transposed else _read_row_groups
    for expert, parts in enumerate(matrix.experts):
        # A gated matrix is packed as its gate half and then its up half.
        halves = [(False, parts[:1]), (True, parts[1:])] if matrix.gated else [(False, parts)]
        for is_up, half in halves:
            for first_output, rows, scales in read(half, source):
                stored = rows.view(np.uint8), _kernels.Format[rows.dtype.name]
                try:
                    device.pack(packed, *stored, expert, first_output, is_up, scales)
                except ValueError as error:
                    for part in half[:-1]:  # finds which of the fused tensors is at fault
                        read_finite(source, part)
                    raise LoadError(f"Cannot load {half[-1].name}: {error}.") from None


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
