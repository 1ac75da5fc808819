"""Declares weights by their names in the checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from treadle.backends.weights import Matrix, Precision, Rows, Split, Vector, Weight

W = TypeVar("W", Matrix, Vector)


@dataclass(frozen=True)
class Scope:
    """A prefix of tensor names. `scope / "mlp"` goes deeper, and all share one list of weights."""

    prefix: str = ""
    weights: list[Weight] = field(default_factory=list)

    def __truediv__(self, name: str | int) -> "Scope":
        return Scope(f"{self.prefix}{name}.", self.weights)

    def declare(self, weight: W) -> W:
        self.weights.append(weight)
        return weight

    def matrix(
        self,
        parts: Mapping[str, int],
        inputs: int,
        split: Split,
        *,
        gated: bool = False,
        precision: Precision = Precision.NORMAL,
    ) -> Matrix:
        """Fuses the named modules, each with its number of outputs."""
        return self.declare(Matrix((self.stack(parts, inputs),), split, gated, precision))

    def stack(self, parts: Mapping[str, int], inputs: int) -> tuple[Rows, ...]:
        return tuple(
            Rows(f"{self.prefix}{name}.weight", (outputs, inputs), 0, outputs)
            for name, outputs in parts.items()
        )

    def vector(self, parts: Mapping[str, int], kind: str, split: Split) -> Vector:
        rows = (Rows(f"{self.prefix}{name}.{kind}", (size,), 0, 1) for name, size in parts.items())
        return self.declare(Vector(tuple(rows), split))
