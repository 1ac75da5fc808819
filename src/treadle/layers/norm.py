"""Defines RMS and layer normalisation."""

from treadle.backends.ops import Ops, T
from treadle.backends.weights import Split
from treadle.checkpoint.config import Config
from treadle.layers.scope import Scope


class RMSNorm:
    """Applies RMS normalisation to each run of `size` columns: a whole row, or each head.

    The config's `norm_offset` is added to the weights. A family that stores them less one sets it.
    """

    def __init__(self, config: Config, scope: Scope, name: str, size: int) -> None:
        offset = config.get("norm_offset", float, 0.0)
        self.weight = scope.declare_vector({name: size}, "weight", Split.REPLICATED, offset=offset)
        self.epsilon = config.get_positive_float("rms_norm_eps", 1e-6)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.rms_norm(x, self.weight, self.epsilon)


class LayerNorm:
    """Applies layer normalisation, with a weight and perhaps a bias, to rows of `size` columns."""

    def __init__(
        self, config: Config, scope: Scope, name: str, size: int, *, bias: bool = True
    ) -> None:
        self.weight = scope.declare_vector({name: size}, "weight", Split.REPLICATED)
        self.bias = scope.declare_vector({name: size}, "bias", Split.REPLICATED) if bias else None
        self.epsilon = config.get_positive_float("layer_norm_eps", 1e-6)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return ops.layer_norm(x, self.weight, self.bias, self.epsilon)
