"""Defines the gated MLP."""

from treadle.backends.ops import Ops, T
from treadle.backends.weights import Split
from treadle.checkpoint.config import Config
from treadle.layers.linear import Linear
from treadle.layers.scope import Scope


class GatedMLP:
    def __init__(self, config: Config, scope: Scope, width: int = 0, *, bias: bool = False) -> None:
        hidden, width = config.size("hidden_size"), width or config.size("intermediate_size")
        parts, own = {"gate_proj": width, "up_proj": width}, [scope.shard.width(width)]
        self.gate_up = Linear(
            scope, parts, hidden, Split.COLUMN, bias=bias, gated=True, own=own * 2
        )
        self.down = Linear(scope, {"down_proj": hidden}, width, Split.ROW, bias=bias, own=own)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return self.down(ops, self.gate_up(ops, x))
