import os
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Batch, CacheShape, Draw, Score
from treadle.backends.cpu import _kernels, machine
from treadle.backends.cpu.recorder import Recorder, Value
from treadle.backends.cpu.store import WeightStore
from treadle.backends.ops import Ops
from treadle.backends.weights import TensorSource, Weight
from treadle.errors import LoadError

Floats = NDArray[np.float32]


class CpuBackend:
    """Implements Backend. `dtype` overrides the format in which the checkpoint has its matrices."""

    block_multiple = _kernels.PAGE_SLOTS

    def __init__(self, threads: int | None = None, dtype: str | None = None) -> None:
        self.instruction_set = _instruction_set()
        self.threads = threads or machine.default_threads()
        self._device = _kernels.Device(self.instruction_set, self.threads)
        self._weights = WeightStore(self._device, dtype)
        self._cache: _kernels.KvCache | None = None

    def describe(self) -> str:
        return f"CPU, {self.instruction_set} kernels, {self.threads} threads"

    def free_memory(self) -> int:
        return machine.available_memory()

    def weight_format(self, weight: Weight, source: TensorSource) -> str:
        return self._weights.format(weight, source).name

    def weight_bytes(self, weight: Weight, source: TensorSource) -> int:
        return self._weights.bytes(weight, source)

    def load(self, weight: Weight, source: TensorSource) -> None:
        self._weights.load(weight, source)

    def token_bytes(self, shape: CacheShape) -> int:
        return shape.layers * shape.heads * _kernels.KvCache.slot_bytes(shape.head_dim)

    def allocate_cache(self, shape: CacheShape, num_blocks: int, block_size: int) -> None:
        self._cache = _kernels.KvCache(
            shape.layers, shape.heads, shape.head_dim, num_blocks, block_size
        )

    def compile_trunk(self, trunk: Callable[[Ops[Value]], Value]) -> Callable[[Batch], Floats]:
        recorder = Recorder(self._device, self._weights)
        program, out = recorder.program, trunk(recorder).tensor

        def run(batch: Batch) -> Floats:
            program.run(
                batch.tokens, batch.rope_positions, batch.chunks, batch.selected, self._cache
            )
            return out.view()

        return run

    def compile_head(
        self, head: Callable[[Ops[Value], Value], Value], width: int
    ) -> Callable[[Floats], Floats]:
        recorder = Recorder(self._device, self._weights)
        hidden = recorder.new_value(width)
        program, out = recorder.program, head(recorder, hidden).tensor

        def run(rows: Floats) -> Floats:
            hidden.tensor.write(rows)
            program.run([], [], [], [], None)
            return out.view()

        return run

    def sample(self, logits: Floats, draws: Sequence[Draw], vocab_size: int) -> list[int]:
        if any(draw.bias or draw.repeated for draw in draws):
            logits = logits.copy()
            for row, draw in zip(logits, draws, strict=True):
                _adjust(row, draw)
        fields = [(d.temperature, d.top_k, d.top_p, d.min_p, d.uniform) for d in draws]
        return self._device.sample(logits[:, :vocab_size], fields)

    def score(self, logits: Floats, tokens: Sequence[int], num_best: int) -> list[Score]:
        return [Score(*row) for row in self._device.score(logits, tokens, num_best)]


@np.errstate(all="ignore")  # an extreme penalty may overflow; the kernels take infinities
def _adjust(logits: Floats, draw: Draw) -> None:
    if draw.repeated:
        tokens = np.fromiter(draw.repeated, np.intp)
        seen, penalty = logits[tokens], draw.repetition_penalty
        logits[tokens] = np.where(seen > 0, seen / penalty, seen * penalty)
    if draw.bias:
        logits[np.fromiter(draw.bias, np.intp)] += np.fromiter(draw.bias.values(), np.float32)


def _instruction_set() -> str:
    offered = _kernels.instruction_sets()
    chosen = os.environ.get("TREADLE_ISA") or offered[0]
    if chosen not in offered:
        raise LoadError(f"TREADLE_ISA is {chosen!r}, but this CPU runs only {', '.join(offered)}.")
    return chosen
