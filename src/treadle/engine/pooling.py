"""Runs an encoder on packed inputs, and pools each one's hidden states into a vector or a score."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from treadle.backends.base import Backend, Floats, Patches
from treadle.errors import TreadleError
from treadle.layers.encoder import NUM_INPUTS, Encoder, RowFunction

# Each takes one input's [tokens, width] hidden states.
POOLING_FUNCTIONS: dict[str, Callable[[Floats], Floats]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(0),
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows: np.average(rows, 0, np.arange(1, len(rows) + 1)),
    "lasttoken": lambda rows: rows[-1],
}


class EncoderInput(NamedTuple):
    """Holds one text, or one pair, which has been checked against the model."""

    tokens: list[int]
    token_types: list[int]


class PoolingRunner:
    """Holds an encoder's two programs: its layers, and the `head` that follows the pooling."""

    def __init__(
        self,
        backend: Backend,
        model: Encoder,
        modes: Sequence[str],
        head: RowFunction,
        max_batch_tokens: int,
    ) -> None:
        self._padding_id, self._max_batch_tokens = model.padding_id, max_batch_tokens
        self._functions = [POOLING_FUNCTIONS[mode] for mode in modes]
        self._encode = backend.compile_encoder(model, NUM_INPUTS)
        self._head = backend.compile_encoder(head, len(modes) * model.hidden_size)

    def run(self, inputs: Iterable[EncoderInput]) -> Iterator[Floats]:
        """Yield each input's result. An input is never cut, so a long one is a batch by itself."""
        batch, num_tokens = list[EncoderInput](), 0
        for item in inputs:
            if batch and num_tokens + len(item.tokens) > self._max_batch_tokens:
                yield from self.run_batch(batch)
                batch, num_tokens = [], 0
            batch.append(item)
            num_tokens += len(item.tokens)
        if batch:
            yield from self.run_batch(batch)

    def run_batch(self, batch: Sequence[EncoderInput]) -> Floats:
        """Run inputs end to end in one pass, with no padding, and return a row for each."""
        lengths = [len(item.tokens) for item in batch]
        columns = [(item.tokens, self._positions(item.tokens), item.token_types) for item in batch]
        rows = np.ascontiguousarray(np.hstack(columns).T)
        hidden = self._encode(_as_patches(rows, rows[:, 1], lengths))
        pooled = [
            np.concatenate([function(states) for function in self._functions])
            for states in np.split(hidden, np.cumsum(lengths[:-1], dtype=int))
        ]
        results = self._head(_as_patches(np.array(pooled), [0] * len(batch), [len(batch)]))
        if not np.isfinite(results).all():
            raise TreadleError("The model's result holds NaN or infinity.")
        return np.array(results)

    def _positions(self, tokens: list[int]) -> list[int]:
        if self._padding_id is None:
            return list(range(len(tokens)))
        counts = np.not_equal(tokens, self._padding_id)
        return list(counts.cumsum() * counts + self._padding_id)


def _as_patches(
    rows: np.ndarray, positions: Sequence[int] | np.ndarray, sizes: list[int]
) -> Patches:
    """Return rows as a backend's encoders take them. Each input is one window of attention."""
    return Patches(rows.astype(np.float32), np.repeat(positions, 2).tolist(), sizes)
