"""A network's two programs, on all the ranks that share it."""

from collections.abc import Iterator

from treadle.backends.base import HEAD_ROWS, Array, Backend, Batch
from treadle.engine.ranks import Ranks
from treadle.models.decoder import Decoder
from treadle.models.predictor import Predictor


class Forward:
    def __init__(self, backend: Backend, network: Decoder | Predictor, ranks: Ranks) -> None:
        self.backend, self.ranks = backend, ranks
        self.states: Array = None  # of the latest batch's selected rows
        self._trunk = backend.compile_trunk(network.trunk)
        self._head = backend.compile_head(network.head, network.hidden_size)

    def hidden_states(self, batch: Batch) -> Array:
        return self._trunk(batch)

    def logits(self, batch: Batch) -> Iterator[Array]:
        """In slices of HEAD_ROWS, each valid until the next. With ranks, all must be taken."""
        self.ranks.announce(batch)
        self.states = self._trunk(batch)
        for first in range(0, len(self.states), HEAD_ROWS):
            yield self._head(self.states[first : first + HEAD_ROWS])
