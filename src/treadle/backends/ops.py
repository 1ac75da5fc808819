"""The operations that models are written in. Each backend implements them for its hardware."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from treadle.backends.weights import Matrix, Vector

T = TypeVar("T")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, one for each pair of a head's values
    scale: float = 1.0  # of the cosines and sines


class Ops(Protocol[T]):
    """Operations on the current batch. T is an opaque [rows, width] tensor of activations."""

    def embed(self, table: Matrix) -> T:
        """The table's row for each token."""

    def linear(self, x: T, matrix: Matrix, bias: Vector | None = None) -> T: ...

    def norm(self, x: T, gains: Vector, epsilon: float) -> T:
        """RMS norm over each run of len(gains) columns: the whole row, or each head."""

    def split(self, x: T, widths: Sequence[int]) -> list[T]: ...

    def rotation(self, rope: Rope) -> T:
        """Each token's angles, for `rope`."""

    def rope(self, x: T, rotation: T) -> T:
        """Rotates value i of each head with value i + head_dim / 2."""

    def attention(
        self, queries: T, keys: T, values: T, layer: int, scale: float, window: int | None
    ) -> T:
        """Caches the keys and values, then attends causally over the last `window` positions."""

    def route(self, logits: T, top_k: int) -> T:
        """Chooses each row's best experts, weighted by a softmax over the chosen logits."""

    def experts(self, x: T, routes: T, gate_up: Matrix, down: Matrix) -> T:
        """The weighted sum of the chosen experts' gated MLPs."""

    def select(self, x: T) -> T:
        """The rows whose logits the batch asks for."""

    def scale(self, x: T, factor: float) -> T: ...

    def add(self, x: T, update: T, factor: float = 1.0) -> T:
        """x + update * factor."""
