"""Defines Scope, through which layers declare their weights by name in the checkpoint."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from treadle.backends.weights import Matrix, Precision, Split, TensorSlice, Vector, Weight
from treadle.layers.shard import UNSHARDED, ShardSpec

W = TypeVar("W", Matrix, Vector)


@dataclass(frozen=True)
class Scope:
    """Holds a prefix of tensor names, and collects the weights that are declared under it.

    `scope / "mlp"` is a scope with a longer prefix, which adds to the same list of weights.
    """

    prefix: str = ""
    weights: list[Weight] = field(default_factory=list)
    shard: ShardSpec = UNSHARDED

    def __truediv__(self, name: str | int) -> "Scope":
        """Return the scope of the submodule with this name or index."""
        return replace(self, prefix=f"{self.prefix}{name}.")

    def declare(self, weight: W) -> W:
        """Add a weight to those that the backend will load, and return it."""
        self.weights.append(weight)
        return weight

    def declare_matrix(
        self,
        output_sizes: Mapping[str, int],
        input_size: int,
        split: Split,
        *,
        gated: bool = False,
        precision: Precision = Precision.NORMAL,
        shard_ranges: Sequence[range] = (),
    ) -> Matrix:
        """Declare one matrix that fuses the weights of the named modules, and return it.

        `output_sizes` maps each module's name to its number of outputs. `shard_ranges` has this
        rank's range of each module: of its inputs for Split.ROW, and otherwise of its outputs.
        """
        parts = _shard_slices(self.weight_slices(output_sizes, input_size), shard_ranges, split)
        return self.declare(Matrix((parts,), split, gated, precision))

    def weight_slices(
        self, output_sizes: Mapping[str, int], input_size: int
    ) -> tuple[TensorSlice, ...]:
        """Return a slice that covers the whole weight of each named module. It declares nothing."""
        return tuple(
            TensorSlice(f"{self.prefix}{name}.weight", (output_size, input_size), 0, output_size)
            for name, output_size in output_sizes.items()
        )

    def declare_vector(
        self,
        sizes: Mapping[str, int],
        suffix: str,
        split: Split,
        shard_ranges: Sequence[range] = (),
    ) -> Vector:
        """Declare one vector that joins a 1-D tensor from each named module, and return it.

        `suffix` is "weight" or "bias". `shard_ranges` has this rank's range of each tensor.
        """
        parts = (
            TensorSlice(f"{self.prefix}{name}.{suffix}", (size,), 0, 1)
            for name, size in sizes.items()
        )
        return self.declare(Vector(_shard_slices(parts, shard_ranges, split), split))


def _shard_slices(
    parts: Iterable[TensorSlice], shard_ranges: Sequence[range], split: Split
) -> tuple[TensorSlice, ...]:
    """Narrow each slice to its range along `split`. Without ranges, the slices stay whole."""
    if not shard_ranges:
        return tuple(parts)
    return tuple(
        part.shard(local_range, split)
        for part, local_range in zip(parts, shard_ranges, strict=True)
    )
