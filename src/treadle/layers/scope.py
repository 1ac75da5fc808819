"""Declares weights by their names in the checkpoint."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from treadle.backends.weights import Matrix, Precision, Split, TensorSlice, Vector, Weight
from treadle.layers.shard import UNSHARDED, ShardSpec

W = TypeVar("W", Matrix, Vector)


@dataclass(frozen=True)
class Scope:
    """A prefix of tensor names. `scope / "mlp"` goes deeper, and all share one list of weights."""

    prefix: str = ""
    weights: list[Weight] = field(default_factory=list)
    shard: ShardSpec = UNSHARDED

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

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
        own: Sequence[range] = (),
    ) -> Matrix:
        """Fuses the named modules, each with its number of outputs. `own` has this rank's run of
        each, along the split."""
        stack = _owned(self.stack(parts, inputs), own, split)
        return self.declare(Matrix((stack,), split, gated, precision))

    def stack(self, parts: Mapping[str, int], inputs: int) -> tuple[TensorSlice, ...]:
        return tuple(
            TensorSlice(f"{self.prefix}{name}.weight", (outputs, inputs), 0, outputs)
            for name, outputs in parts.items()
        )

    def vector(
        self, parts: Mapping[str, int], kind: str, split: Split, own: Sequence[range] = ()
    ) -> Vector:
        rows = (
            TensorSlice(f"{self.prefix}{name}.{kind}", (size,), 0, 1)
            for name, size in parts.items()
        )
        return self.declare(Vector(_owned(rows, own, split), split))


def _owned(
    parts: Iterable[TensorSlice], own: Sequence[range], split: Split
) -> tuple[TensorSlice, ...]:
    if not own:
        return tuple(parts)
    return tuple(part.shard(run, split) for part, run in zip(parts, own, strict=True))
