"""Defines the linear layer."""

from collections.abc import Mapping, Sequence

from treadle.backends.ops import Ops, T
from treadle.backends.weights import Precision, Split
from treadle.layers.scope import Scope


class Linear:
    def __init__(
        self,
        scope: Scope,
        parts: Mapping[str, int],
        inputs: int,
        split: Split,
        *,
        bias: bool = False,
        gated: bool = False,
        precision: Precision = Precision.NORMAL,
        own: Sequence[range] = (),
    ) -> None:
        self.matrix = scope.matrix(parts, inputs, split, gated=gated, precision=precision, own=own)
        if split is Split.ROW:  # the ranks' results are added, so only one adds the bias
            split, own, bias = Split.REPLICATED, (), bias and not scope.shard.rank
        self.bias = scope.vector(parts, "bias", split, own) if bias else None

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.linear(x, self.matrix, self.bias)
