"""Defines the gated MLP."""

from treadle.backends.ops import Ops, T
from treadle.backends.weights import Activation, Split
from treadle.checkpoint.config import Config
from treadle.layers.linear import Linear
from treadle.layers.scope import Scope


class GatedMLP:
    """Computes down_proj(activation(gate_proj(x)) * up_proj(x)).

    `intermediate_size` defaults to the config's, and is divided among the ranks.
    """

    def __init__(
        self,
        config: Config,
        scope: Scope,
        intermediate_size: int = 0,
        *,
        bias: bool = False,
        activation: Activation = Activation.SILU,
    ) -> None:
        hidden_size = config.get_positive_int("hidden_size")
        intermediate_size = intermediate_size or config.get_positive_int("intermediate_size")
        local_range = scope.shard.partition_aligned(intermediate_size)
        self.gate_up_proj = Linear(
            scope,
            {"gate_proj": intermediate_size, "up_proj": intermediate_size},
            hidden_size,
            Split.COLUMN,
            bias=bias,
            gate=activation,
            shard_ranges=[local_range, local_range],
        )
        self.down_proj = Linear(
            scope,
            {"down_proj": hidden_size},
            intermediate_size,
            Split.ROW,
            bias=bias,
            shard_ranges=[local_range],
        )

    def __call__(self, ops: Ops[T], x: T) -> T:
        return self.down_proj(ops, self.gate_up_proj(ops, x))
