"""Defines Scope, through which layers declare their weights by name in the checkpoint."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from treadle.backends.weights import (
    Activation,
    Matrix,
    Precision,
    Split,
    TensorSlice,
    Vector,
    Weight,
)
from treadle.layers.caches import CacheRegistry
from treadle.layers.shard import UNSHARDED, ShardSpec

W = TypeVar("W", Matrix, Vector)


@dataclass(frozen=True)
class Scope:
    """Holds a prefix of tensor names, and collects the weights and caches declared under it.

    `scope / "mlp"` is a scope with a longer prefix, which adds to the same weights and caches.
    """

    prefix: str = ""
    weights: list[Weight] = field(default_factory=list)
    shard: ShardSpec = UNSHARDED
    caches: CacheRegistry = field(default_factory=CacheRegistry)
    module_names: Mapping[str, str] = field(default_factory=dict)  # as for `renamed`

    def __truediv__(self, name: str | int) -> "Scope":
        """Return the scope of the submodule with this name or index."""
        return replace(self, prefix=f"{self.prefix}{self.module_names.get(str(name), name)}.")

    def renamed(self, module_names: Mapping[str, str]) -> "Scope":
        """Return a scope in which modules have these names in the checkpoint, by their usual ones.

        Modules that are declared together, and get one name, are its rows one after another.
        """
        return replace(self, module_names={**self.module_names, **module_names})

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
        gate: Activation | None = None,
        precision: Precision = Precision.NORMAL,
        shard_ranges: Sequence[range] = (),
    ) -> Matrix:
        """Declare one matrix that fuses the weights of the named modules, and return it.

        `output_sizes` maps each module's name to its number of outputs. `shard_ranges` has this
        rank's range of each module: of its inputs for Split.ROW, and otherwise of its outputs.
        With a `gate`, there are two modules, and the result is gate(first) * second.
        """
        parts = _shard_slices(self.weight_slices(output_sizes, input_size), shard_ranges, split)
        return self.declare(
            Matrix((parts,), split, bool(gate), precision, activation=gate or Activation.SILU)
        )

    def weight_slices(
        self, output_sizes: Mapping[str, int], input_size: int
    ) -> tuple[TensorSlice, ...]:
        """Return a slice that covers the whole weight of each named module. It declares nothing."""
        return tuple(
            TensorSlice(f"{prefix}weight", (total, input_size), rows.start, len(rows))
            for prefix, total, rows in self._locate(output_sizes)
        )

    def vector_slices(self, sizes: Mapping[str, int], suffix: str) -> tuple[TensorSlice, ...]:
        """Return a slice that covers a 1-D tensor of each named module. It declares nothing."""
        return tuple(
            TensorSlice(f"{prefix}{suffix}", (total,), 0, 1).shard(values, Split.COLUMN)
            for prefix, total, values in self._locate(sizes)
        )

    def _locate(self, sizes: Mapping[str, int]) -> list[tuple[str, int, range]]:
        """Return each module's prefix in the checkpoint, the outputs there, and its own."""
        totals, places = Counter[str](), []
        for name, size in sizes.items():
            prefix = f"{self.prefix}{self.module_names.get(name, name)}."
            places.append((prefix, range(totals[prefix], totals[prefix] + size)))
            totals[prefix] += size
        return [(prefix, totals[prefix], outputs) for prefix, outputs in places]

    def declare_vector(
        self,
        sizes: Mapping[str, int],
        suffix: str,
        split: Split,
        shard_ranges: Sequence[range] = (),
        offset: float = 0.0,
    ) -> Vector:
        """Declare one vector that joins a 1-D tensor from each named module, and return it.

        `suffix` is "weight" or "bias". `shard_ranges` has this rank's range of each tensor.
        """
        parts = _shard_slices(self.vector_slices(sizes, suffix), shard_ranges, split)
        return self.declare(Vector(parts, split, offset))

    def declare_tensor(self, name: str, size: int, local_range: range | None = None) -> Vector:
        """Declare this rank's range of a 1-D tensor that belongs to no submodule, and return it."""
        values = TensorSlice(f"{self.prefix}{name}", (size,), 0, 1)
        if local_range is None:
            return self.declare(Vector((values,), Split.REPLICATED))
        return self.declare(Vector((values.shard(local_range, Split.COLUMN),), Split.COLUMN))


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
