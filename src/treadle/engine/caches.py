"""Sizes the memory for sliding windows and recurrent states, and allocates a model's caches."""

from typing import NamedTuple

from treadle.backends.base import Backend, CacheSpec
from treadle.engine.options import EngineOptions
from treadle.layers.decoder import Decoder

SNAPSHOT_SHARE = 0.25  # of that memory, which running sequences leave to snapshots
MAX_SNAPSHOTS_PER_SEQUENCE = 4  # by default, there is no room for more


class CachePlan(NamedTuple):
    """Says how large a model's caches are, and what that allows."""

    num_blocks: int
    max_model_len: int
    max_num_seqs: int
    num_window_blocks: int = 0
    num_states: int = 0


class SnapshotSizes:
    """Works out what windows and states take: the same for each sequence, however long it is."""

    def __init__(self, backend: Backend, model: Decoder, options: EngineOptions) -> None:
        caches, size = model.caches, options.block_size
        max_len = options.max_model_len or model.context_length
        self._max_num_seqs = min(options.max_num_seqs, options.max_num_batched_tokens)
        self._has_states = bool(caches.states)
        self._sequence_blocks = self._step_blocks = block_bytes = 0
        if window := caches.window:
            # A window may start and end inside a block, and a step adds its tokens before any go.
            self._sequence_blocks = -(-min(window.window, max_len) // size) + 2
            self._step_blocks = -(-min(options.max_num_batched_tokens, max_len) // size)
            block_bytes = size * backend.kv_bytes_per_token(window)
        self.sequence_bytes = self._sequence_blocks * block_bytes + backend.state_bytes(
            caches.states
        )
        self._step_bytes = self._step_blocks * block_bytes
        self.min_bytes = self.num_bytes(2)  # one sequence, and the snapshot that it starts from

    def num_bytes(self, num_sequences: int) -> int:
        """Return the memory that holds this many sequences' windows and states, or snapshots."""
        return num_sequences * self.sequence_bytes + self._step_bytes

    def planned_bytes(self, plan: CachePlan) -> int:
        """Return the memory that a plan's windows and states take."""
        return self.num_bytes(
            plan.num_states or (plan.num_window_blocks - self._step_blocks) // self._sequence_blocks
        )

    def default_bytes(self, available: int) -> int:
        """Return the memory to take of what is available, unless the user says how much."""
        most_useful = self.num_bytes((1 + MAX_SNAPSHOTS_PER_SEQUENCE) * self._max_num_seqs)
        return max(min(available, most_useful), self.min_bytes)

    def add_to_plan(self, plan: CachePlan, num_bytes: int) -> CachePlan:
        """Return the plan with as many windows and states as fit in `num_bytes`."""
        if not self.sequence_bytes:
            return plan
        count = (num_bytes - self._step_bytes) // self.sequence_bytes
        return plan._replace(
            max_num_seqs=min(plan.max_num_seqs, int(count * (1 - SNAPSHOT_SHARE))),
            num_window_blocks=count * self._sequence_blocks + self._step_blocks,
            num_states=count if self._has_states else 0,
        )


def allocate_caches(backend: Backend, caches: CacheSpec, plan: CachePlan, block_size: int) -> None:
    """Allocate the KV cache, and any windows and states, at the sizes in the plan."""
    backend.allocate_cache(caches.full, plan.num_blocks, block_size)
    if caches.window:
        backend.allocate_cache(caches.window, plan.num_window_blocks, block_size)
    if caches.states:
        backend.allocate_states(caches.states, plan.num_states)
