"""Defines the interfaces that a decoder expects of its layers.

Building a layer declares its weights, and calling it computes.
"""

from typing import Protocol

from treadle.backends.base import CacheShape
from treadle.backends.ops import Ops, T


class Layer(Protocol):
    def __call__(self, ops: Ops[T], x: T) -> T: ...


class AttentionLayer(Protocol):
    """Its caller applies `output`, perhaps to fewer rows."""

    cache_shape: CacheShape  # of this layer alone
    total_kv_heads: int  # of all the ranks, without the copies
    rope_dim: int

    def __call__(self, ops: Ops[T], x: T, cos_sin: T) -> T: ...

    def output(self, ops: Ops[T], x: T) -> T: ...
