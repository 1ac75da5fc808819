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
    axes: tuple[int, ...] = ()  # for each frequency, which of a token's positions it turns by


@dataclass(frozen=True)
class Routing:
    """Scores are a softmax of the logits, or their sigmoids. Experts are chosen by score plus bias,
    and weighted by score alone."""

    top_k: int
    sigmoid: bool = False
    renormalize: bool = True  # divides the chosen scores by their sum
    min_weight_sum: float = 1e-20  # a smaller sum counts as this
    scale: float = 1.0
    # Only the top_k_groups are chosen from, ranked by the sum of their group_score_top_k best.
    num_groups: int = 1
    top_k_groups: int = 1
    group_score_top_k: int = 1


class Ops(Protocol[T]):
    """Operations on the current batch. T is an opaque [rows, width] tensor of activations."""

    def embed(self, table: Matrix) -> T:
        """The table's row for each token, or the embedding that the batch gives in its place."""

    def hidden_states(self, width: int) -> T:
        """The hidden state that the batch gives with each token."""

    def linear(self, x: T, matrix: Matrix, bias: Vector | None = None) -> T: ...

    def linear_per_head(self, x: T, matrix: Matrix) -> T:
        """Each of the matrix's experts multiplies one head's columns."""

    def gelu(self, x: T) -> T: ...

    def rms_norm(self, x: T, weight: Vector, epsilon: float) -> T:
        """RMS norm over each run of len(gains) columns: the whole row, or each head."""

    def split(self, x: T, widths: Sequence[int]) -> list[T]: ...

    def concat(self, left: T, right: T, heads: int = 1) -> T:
        """Each head's columns of `left`, followed by its columns of `right`."""

    def merge_rows(self, x: T, count: int) -> T:
        """Lays each run of `count` rows end to end."""

    def rope_cos_sin(self, rope: Rope) -> T:
        """Each token's angles, for `rope`."""

    def rope(self, x: T, cos_sin: T, adjacent: bool = False) -> T:
        """Rotates value i of each head with value i + head_dim / 2, or else 2i with 2i + 1."""

    def attention(
        self, queries: T, keys: T, values: T, layer: int, scale: float, window: int | None
    ) -> T:
        """Caches the keys and values, then attends causally over the last `window` positions."""

    def latent_attention(self, queries: T, latents: T, layer: int, scale: float, rank: int) -> T:
        """Attention with one cached key for all heads, whose first `rank` numbers are its value."""

    def patch_attention(
        self, queries: T, keys: T, values: T, heads: int, scale: float, windowed: bool
    ) -> T:
        """Every row sees all the others, or those in its own window. Nothing is cached."""

    def route(self, logits: T, routing: Routing, bias: Vector | None = None) -> T:
        """Chooses each row's experts, and their weights."""

    def experts(self, x: T, routes: T, gate_up: Matrix, down: Matrix) -> T:
        """The weighted sum of the chosen experts' gated MLPs."""

    def all_reduce(self, x: T) -> T:
        """The sum of every rank's x."""

    def all_gather(self, x: T, widths: Sequence[int]) -> T:
        """Every rank's columns, side by side. Only the first rank's result is of use."""

    def select_rows(self, x: T) -> T:
        """The rows whose logits the batch asks for."""

    def scale(self, x: T, factor: float) -> T: ...

    def add(self, x: T, update: T, factor: float = 1.0) -> T:
        """x + update * factor."""
