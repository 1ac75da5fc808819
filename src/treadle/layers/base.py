"""Defines the interfaces that a decoder expects of its layers."""

from typing import Protocol

from treadle.backends.base import CacheShape
from treadle.backends.ops import Ops, T


class FeedForward(Protocol):
    """The feed-forward half of a decoder layer: an MLP, or a mixture of experts."""

    def __call__(self, ops: Ops[T], x: T) -> T:
        """Return this rank's term of the layer's output. The caller sums it over the ranks."""


class AttentionLayer(Protocol):
    """The attention half of a decoder layer.

    The output projection is a separate call, so that the caller may apply it to fewer rows.
    """

    cache_shape: CacheShape  # of this layer alone
    total_kv_heads: int  # over all ranks, counting a replicated head once
    rope_dim: int  # how many values of each head rope rotates

    def __call__(self, ops: Ops[T], x: T, cos_sin: T) -> T:
        """Cache the keys and values of `x`, attend, and return the heads' results side by side."""

    def output(self, ops: Ops[T], x: T) -> T:
        """Project the heads' results to the hidden size. The caller sums it over the ranks."""
