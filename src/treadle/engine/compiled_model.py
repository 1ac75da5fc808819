"""Runs a model's forward pass on a backend."""

from collections.abc import Iterator

from treadle.backends.base import MAX_LOGITS_ROWS, Array, Backend, Batch
from treadle.engine.process_group import ProcessGroup
from treadle.layers.decoder import Decoder
from treadle.layers.lora import LoRAWeights
from treadle.layers.mtp import MTPLayer


class CompiledModel:
    """Holds a model's two compiled programs: the trunk (its layers) and the head (its logits)."""

    def __init__(
        self,
        backend: Backend,
        model: Decoder | MTPLayer,
        process_group: ProcessGroup,
        loras: LoRAWeights | None = None,
    ) -> None:
        self.backend, self.process_group = backend, process_group
        self.last_hidden_states: Array = None  # behind the latest logits, row for row
        self._trunk = backend.compile_trunk(loras.apply_to(model.trunk) if loras else model.trunk)
        self._head = backend.compile_head(model.head, model.hidden_size)

    def compute_hidden_states(self, batch: Batch) -> Array:
        """Run the trunk alone, on this rank only, and return the rows of `logits_indices`."""
        return self._trunk(batch)

    def compute_logits(self, batch: Batch) -> Iterator[Array]:
        """Run the batch on all ranks, and yield its logits in slices of MAX_LOGITS_ROWS rows.

        Each slice is valid until the next. With several ranks, the caller must take them all.
        """
        self.process_group.broadcast_batch(batch)
        self.last_hidden_states = self._trunk(batch)
        for first_row in range(0, len(self.last_hidden_states), MAX_LOGITS_ROWS):
            yield self._head(self.last_hidden_states[first_row : first_row + MAX_LOGITS_ROWS])
