"""Defines the linear layer."""

from collections.abc import Mapping, Sequence

from treadle.backends.ops import Ops, T
from treadle.backends.weights import Activation, Precision, Split, Vector
from treadle.layers.scope import Scope


class Linear:
    """A linear layer that fuses one or more of the checkpoint's modules, with an optional bias.

    `output_sizes` maps each module's name to its number of outputs, before sharding. `gate` and
    `shard_ranges` are as for `Scope.declare_matrix`.
    """

    def __init__(
        self,
        scope: Scope,
        output_sizes: Mapping[str, int],
        input_size: int,
        split: Split,
        *,
        bias: bool = False,
        gate: Activation | None = None,
        precision: Precision = Precision.NORMAL,
        shard_ranges: Sequence[range] = (),
    ) -> None:
        self.matrix = scope.declare_matrix(
            output_sizes,
            input_size,
            split,
            gate=gate,
            precision=precision,
            shard_ranges=shard_ranges,
        )
        self.bias: Vector | None = None
        if bias and split is not Split.ROW:
            self.bias = scope.declare_vector(output_sizes, "bias", split, shard_ranges)
        elif bias and scope.shard.rank == 0:  # the ranks' results are summed, so only one adds it
            self.bias = scope.declare_vector(output_sizes, "bias", Split.REPLICATED)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.linear(x, self.matrix, self.bias)
