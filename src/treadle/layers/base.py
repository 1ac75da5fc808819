"""Defines the interfaces that a decoder expects of its layers."""

from typing import Protocol

from treadle.backends.ops import Ops, Rope, T


class FeedForward(Protocol):
    """The feed-forward half of a decoder layer: an MLP, or a mixture of experts."""

    def __call__(self, ops: Ops[T], x: T) -> T:
        """Return this rank's term of the layer's output. The caller sums it over the ranks."""


class AttentionLayer(Protocol):
    """The half of a decoder layer that looks at earlier tokens: attention, or a recurrence.

    The output projection is a separate call, so that the caller may apply it to fewer rows.
    """

    @property
    def rope(self) -> Rope | None:
        """Return the rope whose cosines and sines it must be given, if it has one."""

    @property
    def writes_cache(self) -> bool:
        """Return whether later tokens need what it computes for this one."""

    def __call__(self, ops: Ops[T], x: T, cos_sin: T | None) -> T:
        """Add `x` to its cache, attend, and return the heads' results side by side."""

    def output(self, ops: Ops[T], x: T) -> T:
        """Project the heads' results to the hidden size. The caller sums it over the ranks."""
