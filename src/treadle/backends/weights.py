"""Weights as a model declares them: where they are in the checkpoint, not their values."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
SCALE_GROUP = 64  # the columns that one of TensorSource.scales covers


class Split(Enum):
    """How a weight divides among parallel ranks."""

    REPLICATED = auto()
    COLUMN = auto()  # each rank has some outputs of every part
    ROW = auto()  # each rank has some inputs
    EXPERT = auto()


class Precision(Enum):
    """How much a matrix's rounding errors matter."""

    NORMAL = auto()
    HIGH = auto()  # gets more bits than the others in the narrowest format
    EXACT = auto()  # never rounded


@dataclass(frozen=True)
class TensorSlice:
    """A run of rows of a checkpoint tensor, seen as a matrix whose rows are its last `axes`."""

    name: str
    shape: tuple[int, ...]
    first: int
    count: int
    axes: int = 1
    columns: range | None = None  # a rank's own; only a SlicedTensors reads such rows

    @property
    def width(self) -> int:
        return len(self.columns) if self.columns else math.prod(self.shape[-self.axes :])

    def slice_rows(self, first: int, count: int) -> "TensorSlice":
        return replace(self, first=self.first + first, count=count)

    def shard(self, run: range, split: Split) -> "TensorSlice":
        """Some of the inputs for a split by ROW, and otherwise some of the outputs."""
        if split is not Split.ROW and len(self.shape) > 1:
            return self.slice_rows(run.start, len(run))
        return self if len(run) == self.width else replace(self, columns=run)


@dataclass(frozen=True, eq=False)
class Matrix:
    """For each expert (a dense matrix has one), the parts that are stacked into its outputs.

    A gated matrix has two parts, and its product is silu(first) * second. In a transposed one,
    each expert has one part, whose rows are the inputs.
    """

    experts: tuple[tuple[TensorSlice, ...], ...]
    split: Split
    gated: bool = False
    precision: Precision = Precision.NORMAL
    transposed: bool = False
    per_head: bool = False  # its experts are attention heads, and not a mixture
    shard_start: int | None = (
        None  # if set, other ranks hold the other experts, or a table's other rows
    )

    @property
    def parts(self) -> list[TensorSlice]:
        return [part for expert in self.experts for part in expert]

    @property
    def inputs(self) -> int:
        first = self.experts[0][0]
        return first.count if self.transposed else first.width

    @property
    def outputs(self) -> int:
        if self.transposed:
            return self.experts[0][0].width
        return sum(part.count for part in self.experts[0]) // (2 if self.gated else 1)


@dataclass(frozen=True, eq=False)
class Vector:
    """A norm's gains or a bias: one-row parts, end to end."""

    parts: tuple[TensorSlice, ...]
    split: Split


Weight = Matrix | Vector


class TensorSource(Protocol):
    def dtype(self, rows: TensorSlice) -> np.dtype[Any]:
        """Raises LoadError unless the tensor exists, with the declared shape."""

    def read(self, rows: TensorSlice) -> NDArray[Any]:
        """Returns [count, width] values in the tensor's own dtype."""

    def scales(self, rows: TensorSlice) -> NDArray[np.float32]:
        """What FLOAT8 values must be multiplied by: [count, groups of SCALE_GROUP columns]."""

    def input_scale(self, rows: TensorSlice) -> float | None:
        """The static scale of the activations that these FLOAT8 rows multiply, if one is stored."""


def read_floats(source: TensorSource, rows: TensorSlice) -> NDArray[np.float32]:
    values = source.read(rows)
    if values.dtype != FLOAT8:
        return values.astype(np.float32)
    return values.astype(np.float32) * source.scales(rows).repeat(SCALE_GROUP, 1)[:, : rows.width]
