import copy
import os
import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import (
    Batch,
    BatchLimits,
    CacheShape,
    Chunk,
    Floats,
    KVBlocks,
    OpCost,
    OpTimer,
    Patches,
    ProcessGroupInfo,
    SamplingMetadata,
    TokenLogprobs,
)
from treadle.backends.cpu import _kernels, machine
from treadle.backends.cpu.recorder import Gather, Recorder, Value
from treadle.backends.cpu.store import NO_ROWS, WeightStore
from treadle.backends.ops import Ops, Rope
from treadle.backends.weights import Matrix, TensorSource, Weight
from treadle.errors import LoadError

STREAM_BYTES = 1 << 30  # to measure bandwidth on: more than a processor's caches hold


class CpuBackend:
    """Implements Backend. `dtype`, which may be an integer format, overrides the checkpoint's."""

    block_size_multiple = _kernels.PAGE_SLOTS
    on_host = batch_invariant = supports_quantization = True
    cache_fraction = 0.5  # the machine has other work to do

    def __init__(
        self,
        threads: int | None = None,
        dtype: str | None = None,
        *,
        cache_dtype: str = "auto",
        profile: bool = False,
    ) -> None:
        self.instruction_set = _instruction_set()
        self.threads = threads or machine.default_threads()
        self.placement = machine.place_threads(self.threads)
        self._device = _kernels.Device(self.instruction_set, self.threads, *self.placement)
        self._weights = WeightStore(self._device, dtype)
        self._cache_dtype, self._profile = cache_dtype, profile
        self._cache: _kernels.KvCache | None = None
        self._team: _kernels.Team | Gather | None = None
        self._recorders: list[Recorder] = []
        self._sampling_seconds = 0.0

    def clone_for_draft_model(self) -> "CpuBackend":
        return copy.copy(self)

    def describe(self) -> str:
        cpus, nodes = self.placement
        return (
            f"CPU, {self.instruction_set} kernels, {self.threads} thread{'s' * (self.threads > 1)}"
            + (" pinned to cores" if cpus else "")
            + (f", weights placed on {len(set(nodes))} NUMA nodes" if nodes else "")
        )

    def arithmetic_id(self) -> str:
        return self.instruction_set

    def free_memory(self) -> int:
        return machine.available_memory()

    def weight_format(self, weight: Weight, source: TensorSource) -> str:
        return self._weights.format(weight, source).name

    def weight_bytes(self, weight: Weight, source: TensorSource) -> int:
        return self._weights.bytes(weight, source)

    def load(self, weight: Weight, source: TensorSource) -> None:
        self._weights.load(weight, source)

    def kv_bytes_per_token(self, shape: CacheShape) -> int:
        slot_bytes = _kernels.KvCache.slot_bytes(
            shape.head_dim, shape.latent_dim, self._cells(shape)
        )
        return shape.num_layers * shape.num_kv_heads * slot_bytes

    def allocate_cache(self, shape: CacheShape, num_blocks: int, block_size: int) -> None:
        sizes = shape.num_layers, shape.num_kv_heads, shape.head_dim, shape.latent_dim
        self._cache = _kernels.KvCache(*sizes, self._cells(shape), num_blocks, block_size)
        self._cache_format = f"kernels 1, {self._cells(shape).name}"
        self._block_pages = block_size // self.block_size_multiple

    def cache_format(self) -> str:
        return self._cache_format

    def read_blocks(self, blocks: Sequence[int]) -> KVBlocks:
        memory, slabs, places = self._pages(blocks)
        pages = memory[slabs, :, :, places]  # [blocks, pages, layers, heads, bytes]
        return np.moveaxis(pages, 3, 1).reshape(len(blocks), memory.shape[2], -1)

    def write_blocks(self, blocks: Sequence[int], contents: KVBlocks) -> None:
        memory, slabs, places = self._pages(blocks)
        pages = contents.reshape(*contents.shape[:2], self._block_pages, memory.shape[1], -1)
        memory[slabs, :, :, places] = np.moveaxis(pages, 1, 3)

    def _pages(self, blocks: Sequence[int]) -> tuple[KVBlocks, NDArray[np.intp], NDArray[np.intp]]:
        """The cache as [slabs, layers, heads, pages, bytes], and where the blocks' pages are."""
        assert self._cache
        memory, count = self._cache.view(), self._block_pages
        pages = np.array(blocks)[:, None] * count + np.arange(count)
        return memory, pages // memory.shape[3], pages % memory.shape[3]

    def init_process_group(self, team: ProcessGroupInfo) -> Callable[[], None]:
        if team.shm_fd is not None:
            self._team = _kernels.Team(team.shm_fd, team.rank, team.world_size)
            return self._team.disband
        from treadle.backends import collectives

        self._team = collectives.gather_arrays
        return collectives.join(team, "gloo")

    def prepare(self, limits: BatchLimits, ropes: Sequence[Rope]) -> None:
        """Programs read their row counts as they run, so nothing is padded or warmed up."""

    def warm_up(self, skip: bool) -> None:
        pass

    def counters(self) -> dict[str, int]:
        return {}

    def compile_trunk(self, trunk: Callable[[Ops[Value]], Value]) -> Callable[[Batch], Floats]:
        recorder = self._new_recorder()
        out = trunk(recorder)
        return lambda batch: self._run(recorder, batch, out, self._cache)

    def compile_head(
        self, head: Callable[[Ops[Value], Value], Value], width: int
    ) -> Callable[[Floats], Floats]:
        run = self.compile_encoder(head, width)
        return lambda rows: run(Patches(rows, [], []))

    def compile_encoder(
        self, encoder: Callable[[Ops[Value], Value], Value], width: int
    ) -> Callable[[Patches], Floats]:
        recorder = self._new_recorder()
        given = recorder.new_value(width)
        out = encoder(recorder, given)

        def run(patches: Patches) -> Floats:
            given.tensor.write(patches.pixels)
            windows = [Chunk(0, size, []) for size in patches.window_sizes]
            return self._run(recorder, Batch([], patches.rope_positions, windows, []), out, None)

        return run

    def sample(
        self, logits: Floats, draws: Sequence[SamplingMetadata], vocab_size: int
    ) -> list[int]:
        if any(
            draw.logit_bias or draw.seen_tokens or draw.allowed_mask is not None for draw in draws
        ):
            logits = logits.copy()
            for row, draw in zip(logits, draws, strict=True):
                _adjust(row, draw)
        fields = [(d.temperature, d.top_k, d.top_p, d.min_p, d.uniform) for d in draws]
        start = time.perf_counter()
        tokens = self._device.sample(logits[:, :vocab_size], fields)
        self._sampling_seconds += time.perf_counter() - start
        return tokens

    def compute_logprobs(
        self, logits: Floats, tokens: Sequence[int], num_top: int
    ) -> list[TokenLogprobs]:
        return [TokenLogprobs(*row) for row in self._device.score(logits, tokens, num_top)]

    def op_timer(self) -> OpTimer | None:
        return self if self._profile else None

    def measure_limits(self) -> OpCost:
        """The most of each kind of work that the processor does in a second."""
        return OpCost(1, *self._device.measure_limits(min(STREAM_BYTES, self.free_memory() // 4)))

    def take_costs(self) -> dict[str, OpCost]:
        """By operation, since the last call. There are times only with `profile`."""
        costs = {"sample": OpCost(self._sampling_seconds)}
        self._sampling_seconds = 0
        for recorder in self._recorders:
            for label, cost in zip(recorder.labels, recorder.program.take_costs(), strict=False):
                costs[label] = OpCost(*cost).plus(costs.get(label, OpCost()))
        return costs

    def watch_inputs(self, matrix: Matrix) -> Callable[[], list[float]]:
        """Returns a function that gives each expert's largest input magnitude so far. It covers
        the functions that are compiled after this call."""
        packed = self._weights[matrix]
        assert isinstance(packed, _kernels.Matrix)
        packed.watch_inputs()
        return packed.input_peaks

    def _cells(self, shape: CacheShape) -> _kernels.Cells:
        name = self._cache_dtype
        if name == "auto":
            name = "int16" if shape.high_precision and not shape.latent_dim else "float16"
        if shape.latent_dim and name != "float16":
            raise LoadError(
                f"--kv-cache-dtype {name} does not apply to a model with a latent cache."
            )
        return _kernels.Cells[name]

    @staticmethod
    def _run(
        recorder: Recorder, batch: Batch, out: Value, cache: _kernels.KvCache | None
    ) -> Floats:
        embeddings = np.concatenate(batch.embeddings) if batch.embeddings else NO_ROWS
        rows = (
            batch.tokens,
            batch.rope_positions,
            batch.chunks,
            batch.logits_indices,
            batch.embedding_indices,
        )
        if recorder.given_states:
            recorder.given_states.tensor.write(np.array(batch.hidden_states))
        recorder.program.run(*rows, embeddings, cache)
        return out.tensor.view()

    def _new_recorder(self) -> Recorder:
        self._recorders.append(Recorder(self._device, self._weights, self._profile, self._team))
        return self._recorders[-1]


@np.errstate(all="ignore")  # an extreme penalty may overflow; the kernels take infinities
def _adjust(logits: Floats, draw: SamplingMetadata) -> None:
    if draw.seen_tokens:
        tokens = np.fromiter(draw.seen_tokens, np.intp)
        seen, penalty = logits[tokens], draw.repetition_penalty
        logits[tokens] = np.where(seen > 0, seen / penalty, seen * penalty)
    if draw.logit_bias:
        logits[np.fromiter(draw.logit_bias, np.intp)] += np.fromiter(
            draw.logit_bias.values(), np.float32
        )
    if draw.allowed_mask is not None:
        known = logits[: len(draw.allowed_mask)]
        np.putmask(known, ~draw.allowed_mask[: len(known)], -np.inf)


def _instruction_set() -> str:
    offered = _kernels.instruction_sets()
    rebuild = "with `make -B serve`, or with `pip install .` for every CPU."
    if not offered:
        raise LoadError(f"This build has no kernels that this CPU can run. Rebuild {rebuild}")
    chosen = os.environ.get("TREADLE_ISA") or offered[0]
    if chosen not in offered:
        raise LoadError(
            f"TREADLE_ISA is {chosen!r}, but this CPU runs only {', '.join(offered)} with this "
            f"build. If the CPU supports {chosen!r}, rebuild {rebuild}"
        )
    return chosen
