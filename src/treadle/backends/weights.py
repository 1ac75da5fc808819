"""Weights as a model declares them: where they are in the checkpoint, not their values."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray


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
class Rows:
    """A run of rows of a checkpoint tensor, seen as [all leading axes, last axis]."""

    name: str
    shape: tuple[int, ...]
    first: int
    count: int


@dataclass(frozen=True, eq=False)
class Matrix:
    """For each expert (a dense matrix has one), the parts that are stacked into its outputs.

    A gated matrix has two parts, and its product is silu(first) * second.
    """

    experts: tuple[tuple[Rows, ...], ...]
    split: Split
    gated: bool = False
    precision: Precision = Precision.NORMAL

    @property
    def parts(self) -> list[Rows]:
        return [part for expert in self.experts for part in expert]

    @property
    def inputs(self) -> int:
        return self.experts[0][0].shape[-1]

    @property
    def outputs(self) -> int:
        return sum(part.count for part in self.experts[0]) // (2 if self.gated else 1)


@dataclass(frozen=True, eq=False)
class Vector:
    """A norm's gains or a bias: one-row parts, end to end."""

    parts: tuple[Rows, ...]
    split: Split


Weight = Matrix | Vector


class TensorSource(Protocol):
    def dtype(self, rows: Rows) -> np.dtype[Any]:
        """Raises LoadError unless the tensor exists, with the declared shape."""

    def read(self, rows: Rows) -> NDArray[Any]:
        """Returns [count, last axis] values in the tensor's own dtype."""
