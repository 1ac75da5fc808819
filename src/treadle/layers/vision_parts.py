"""Defines the small layers that vision towers are made of."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from treadle.backends.ops import Ops, T
from treadle.backends.weights import Activation, Matrix, Precision, Split
from treadle.checkpoint.config import Config
from treadle.layers.linear import Linear
from treadle.layers.scope import Scope

ACTIVATIONS = {
    "gelu": Activation.GELU,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "silu": Activation.SILU,
}


class RowLayer(Protocol):
    """Computes each row of its output from the same row of its input, as a norm or an MLP does."""

    def __call__(self, ops: Ops[T], x: T) -> T:
        """Return the output for the rows of x."""


# Takes the tower's config, a scope, the module's name and the width of a row.
BuildNorm = Callable[[Config, Scope, str, int], RowLayer]


def biased_linear(scope: Scope, name: str, output_size: int, input_size: int) -> Linear:
    """Build an unsharded, high-precision linear layer with a bias."""
    sizes = {name: output_size}
    return Linear(scope, sizes, input_size, Split.REPLICATED, bias=True, precision=Precision.HIGH)


class VisionMLP:
    """Computes linear_fc2(activation(linear_fc1(x))), with no gate."""

    def __init__(self, config: Config, scope: Scope) -> None:
        hidden_size = config.get_positive_int("hidden_size")
        intermediate_size = config.get_positive_int("intermediate_size")
        if (name := config.get("hidden_act", str)) not in ACTIVATIONS:
            raise config.error(
                f"hidden_act {name!r:.100} is not supported. Treadle runs {', '.join(ACTIVATIONS)}"
            )
        self.activation = ACTIVATIONS[name]
        self.fc1 = biased_linear(scope, "linear_fc1", intermediate_size, hidden_size)
        self.fc2 = biased_linear(scope, "linear_fc2", hidden_size, intermediate_size)

    def __call__(self, ops: Ops[T], x: T) -> T:
        return self.fc2(ops, ops.activate(self.fc1(ops, x), self.activation))


class PatchMerger:
    """Joins the hidden states of each token's patches, and projects them to `output_size`.

    It normalises each patch, or if `normalises_tokens` their joined row.
    """

    def __init__(
        self,
        config: Config,
        scope: Scope,
        build_norm: BuildNorm,
        output_size: int,
        *,
        normalises_tokens: bool = False,
    ) -> None:
        hidden_size = config.get_positive_int("hidden_size")
        self._num_merged = config.get_positive_int("spatial_merge_size", 2) ** 2
        self._normalises_tokens = normalises_tokens
        size = hidden_size * self._num_merged
        self.norm = build_norm(config, scope, "norm", size if normalises_tokens else hidden_size)
        self.fc1 = biased_linear(scope, "linear_fc1", size, size)
        self.fc2 = biased_linear(scope, "linear_fc2", output_size, size)

    def __call__(self, ops: Ops[T], x: T) -> T:
        if self._normalises_tokens:
            merged = self.norm(ops, ops.merge_rows(x, self._num_merged))
        else:
            merged = ops.merge_rows(self.norm(ops, x), self._num_merged)
        return self.fc2(ops, ops.activate(self.fc1(ops, merged), Activation.GELU))


class PositionEmbedding:
    """Holds a square grid of learned embeddings, which is stretched over each image's patches.

    The host computes the weights of that interpolation, so a backend only multiplies by them.
    """

    def __init__(self, config: Config, scope: Scope) -> None:
        self.size = config.get_positive_int("num_position_embeddings")
        self._side = math.isqrt(self.size)
        if self._side**2 != self.size:
            raise config.error(f"num_position_embeddings must be a square, not {self.size}")
        rows = scope.weight_slices({"pos_embed": self.size}, config.get_positive_int("hidden_size"))
        self.table = scope.declare(
            Matrix((rows,), Split.REPLICATED, precision=Precision.EXACT, transposed=True)
        )

    def __call__(self, ops: Ops[T], weights: T) -> T:
        """Return each patch's embedding, from its row of `bilinear_weights`."""
        return ops.linear(weights, self.table)

    def bilinear_weights(self, positions: NDArray[np.integer]) -> NDArray[np.float32]:
        """Return [patch, embedding] weights, from the [patch, 2] rows and columns of an image.

        The corners of the image fall on those of the grid.
        """
        on_grid = positions * (self._side - 1) / np.maximum(positions.max(0), 1)
        distances = np.abs(on_grid[:, :, None] - np.arange(self._side))
        by_axis = np.maximum(1 - distances, 0).astype(np.float32)
        weights: NDArray[np.float32] = by_axis[:, 0, :, None] * by_axis[:, 1, None, :]
        return weights.reshape(len(positions), self.size)
