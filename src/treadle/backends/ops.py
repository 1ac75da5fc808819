"""Defines the operations that models are written in, which each backend implements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from treadle.backends.weights import Matrix, Vector

T = TypeVar("T")


@dataclass(frozen=True)
class Rope:
    """Describes a rotary position embedding (RoPE), with any scaling already applied."""

    frequencies: tuple[float, ...]  # radians per position, one for each pair of a head's values
    scale: float = 1.0  # multiplies the cosines and sines
    # For M-RoPE: which of a token's positions each frequency uses. Empty means always the first.
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Routing:
    """Describes how a mixture of experts turns a router's logits into experts and weights.

    Experts are chosen by score plus bias, and weighted by score alone.
    """

    top_k: int  # the number of experts for each token
    sigmoid: bool = False  # scores are the logits' sigmoids, and not their softmax
    renormalize: bool = True  # divides the chosen scores by their sum
    min_weight_sum: float = 1e-20  # a smaller sum counts as this
    scale: float = 1.0  # multiplies the final weights
    # The experts form `num_groups` equal groups, and are chosen from only the best `top_k_groups`.
    # A group is ranked by the sum of its `group_score_top_k` best scores.
    num_groups: int = 1
    top_k_groups: int = 1
    group_score_top_k: int = 1


class Ops(Protocol[T]):
    """Offers a model the operations on the current batch.

    T is an opaque [rows, width] tensor of activations, with a row for each token and with the
    heads side by side in it. A backend may record the calls once and replay them, so a model can
    never look at a tensor's values.
    """

    def embed(self, table: Matrix) -> T:
        """Return the table's row for each token, or the embedding that the batch gives instead.

        A token whose row is on another rank gets zeros.
        """

    def hidden_states(self, width: int) -> T:
        """Return the hidden state that the batch gives with each token, for an MTP layer."""

    def linear(self, x: T, matrix: Matrix, bias: Vector | None = None) -> T:
        """Return x @ matrix.T + bias. For a gated matrix, return silu(gate) * up of that."""

    def linear_per_head(self, x: T, matrix: Matrix) -> T:
        """Multiply each head's columns of x by the matrix's expert of the same index."""

    def gelu(self, x: T) -> T:
        """Apply the exact (erf) GELU to every value."""

    def rms_norm(self, x: T, weight: Vector, epsilon: float) -> T:
        """Apply RMSNorm to each run of as many columns as `weight` has: a row, or each head."""

    def split(self, x: T, widths: Sequence[int]) -> list[T]:
        """Split the columns of x into consecutive tensors of these widths."""

    def concat(self, left: T, right: T, num_heads: int = 1) -> T:
        """Concatenate head by head: each head's columns of `left`, then its columns of `right`."""

    def merge_rows(self, x: T, num_merged: int) -> T:
        """Reshape [rows, width] to [rows / num_merged, num_merged * width]."""

    def rope_cos_sin(self, rope: Rope) -> T:
        """Return the cosines and sines for each token's position, to be passed to `Ops.rope`."""

    def rope(self, x: T, cos_sin: T, adjacent: bool = False) -> T:
        """Apply the rotary embedding to each head of x.

        Value i pairs with value i + head_dim / 2, or, if `adjacent`, value 2i with value 2i + 1.
        """

    def attention(
        self, queries: T, keys: T, values: T, layer: int, scale: float, window: int | None
    ) -> T:
        """Write the keys and values to `layer` of the KV cache, and attend causally over it.

        `scale` multiplies the scores. With a `window`, a token attends to only that many
        positions, its own included. Several query heads may share a KV head.
        """

    def latent_attention(
        self, queries: T, latents: T, layer: int, scale: float, latent_dim: int
    ) -> T:
        """Write the latents to `layer` of the KV cache, and attend causally over it (MLA).

        A token's latent is the key for all heads, and its first `latent_dim` numbers the value.
        """

    def patch_attention(
        self, queries: T, keys: T, values: T, num_heads: int, scale: float, windowed: bool
    ) -> T:
        """Attend from each patch of an image to all patches, or if `windowed` to its window's.

        It is not causal, and nothing is cached.
        """

    def route(self, logits: T, routing: Routing, bias: Vector | None = None) -> T:
        """Choose each row's experts and their weights, to be passed to `Ops.experts`."""

    def experts(self, x: T, routes: T, gate_up: Matrix, down: Matrix) -> T:
        """Return the weighted sum of the gated MLPs of each row's chosen experts.

        An expert that is on another rank adds nothing.
        """

    def all_reduce(self, x: T) -> T:
        """Return the sum of x over all ranks. Every rank must call it."""

    def all_gather(self, x: T, widths: Sequence[int]) -> T:
        """Return every rank's x side by side, where `widths` has the width on each rank.

        Every rank must call it, but only the result on rank 0 may be used.
        """

    def select_rows(self, x: T) -> T:
        """Keep only the rows at the batch's `logits_indices`.

        A backend may put this off until the trunk's end, so only row-wise operations may follow.
        """

    def scale(self, x: T, factor: float) -> T:
        """Return x * factor."""

    def add(self, x: T, update: T, factor: float = 1.0) -> T:
        """Return x + update * factor."""
