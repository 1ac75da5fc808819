import copy
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.backends import collectives
from treadle.backends.base import (
    MAX_LOGITS_ROWS,
    Batch,
    BatchLimits,
    CacheShape,
    KVBlocks,
    Patches,
    ProcessGroupInfo,
    SamplingMetadata,
    TokenLogprobs,
)
from treadle.backends.cpu import machine
from treadle.backends.ops import Ops, Rope
from treadle.backends.torch.attention import KvCache
from treadle.backends.torch.buckets import PAGE, Buckets, ladder, round_up
from treadle.backends.torch.device import Device
from treadle.backends.torch.ops import EncoderOps, Resident, TorchOps, TrunkOps
from treadle.backends.torch.passes import NEVER, Layout
from treadle.backends.torch.programs import Programs
from treadle.backends.torch.sampling import DeviceRows, Sampler
from treadle.backends.torch.store import WeightStore
from treadle.backends.weights import Split, TensorSource, Weight
from treadle.errors import LoadError
from treadle.progress import track

log = logging.getLogger(__name__)

LEAST_PATCHES = 256
WARM_PATCHES = 8192  # larger images are rare, and compile when they come


class TorchBackend:
    """Implements Backend. The keywords are those of EngineOptions."""

    block_size_multiple = PAGE
    batch_invariant = supports_quantization = False

    def __init__(
        self,
        device: Device,
        *,
        dtype: str | None = None,
        graph_mode: str = "auto",
        enforce_eager: bool = False,
        fp8_activations: str = "auto",
        experts: str = "auto",
        gpu_memory_utilization: float = 0.9,
        threads: int | None = None,
    ) -> None:
        self.device, self._utilization = device, gpu_memory_utilization
        self.on_host = device.name == "cpu"
        device.select()
        torch.set_num_threads(threads or machine.default_threads())
        self.dtype, self._why = device.compute_dtype()
        if dtype:
            self.dtype, self._why = getattr(torch, dtype), "--dtype says so"
        # The rest of an accelerator's memory is for the passes' own tensors.
        self.cache_fraction = 0.5 if self.on_host else 0.8

        mode = device.graph_mode if graph_mode == "auto" else graph_mode
        if graph_mode != "auto" and enforce_eager:
            raise LoadError("Give --graph-mode or --enforce-eager, not both.")
        if mode == "compile" and device.graph_mode == "lazy":
            raise LoadError("Lazy mode has no torch.compile. On Gaudi, set PT_HPU_LAZY_MODE=0.")
        if enforce_eager:
            mode = "padded" if device.compiles_every_shape else "eager"
        self._programs = Programs(device, mode)
        self._sampler = Sampler(self._programs)
        self._weights = WeightStore(device, self.dtype, fp8_activations)
        self._resident = Resident(device, self.dtype, self._weights, experts)
        self._warm_ups: list[Callable[[], object]] = []
        self._thread = threading.get_ident()

    def clone_for_draft_model(self) -> "TorchBackend":
        twin = copy.copy(self)
        twin._resident = replace(self._resident)
        return twin

    def describe(self) -> str:
        modes = {
            "eager": "eager",
            "padded": "eager in fixed shapes",
            "compile": f"compiled by {self.device.compiler}",
            "capture": "captured graphs",
            "lazy": "lazy, with graphs",
        }
        return (
            f"{self.device.card()}{self.device.visibility()}, through PyTorch {torch.__version__}; "
            f"{modes[self._programs.mode]}; computing in {_name(self.dtype)}, because {self._why}"
        )

    def arithmetic_id(self) -> str:
        return f"{self.device.card()}, PyTorch {torch.__version__}"

    def free_memory(self) -> int:
        free, total = self.device.memory()
        return max(free - int(total * (1 - self._utilization)), 0)

    def weight_format(self, weight: Weight, source: TensorSource) -> str:
        name = _name(self._weights.dtype(weight, source))
        if activations := self._weights.activations(weight, source):
            name += (
                ", dequantised at each use"
                if activations == "none"
                else f" with {activations} scales"
            )
        return name

    def weight_bytes(self, weight: Weight, source: TensorSource) -> int:
        return self._weights.bytes(weight, source)

    def load(self, weight: Weight, source: TensorSource) -> None:
        self._weights.load(weight, source)

    def kv_bytes_per_token(self, shape: CacheShape) -> int:
        parts = 1 if shape.latent_dim else 2
        return shape.num_layers * shape.num_kv_heads * shape.head_dim * parts * self.dtype.itemsize

    def allocate_cache(self, shape: CacheShape, num_blocks: int, block_size: int) -> None:
        self._block_size, self._slots = block_size, num_blocks * block_size
        self._resident.cache = KvCache(self.device, shape, self._slots, self.dtype)
        self.device.mark_step()

    def cache_format(self) -> str:
        return f"torch 1, {_name(self.dtype)}"

    def read_blocks(self, blocks: Sequence[int]) -> KVBlocks:
        assert self._resident.cache
        read = self._resident.cache.read(self._slots_of(blocks)).numpy()
        return read.reshape(len(read), len(blocks), -1).swapaxes(0, 1)

    def write_blocks(self, blocks: Sequence[int], contents: KVBlocks) -> None:
        assert self._resident.cache
        slots, by_head = self._slots_of(blocks), contents.swapaxes(0, 1).copy()
        self._resident.cache.write(
            slots, torch.from_numpy(by_head).view(len(by_head), len(slots), -1)
        )
        self.device.mark_step()

    def _slots_of(self, blocks: Sequence[int]) -> Tensor:
        self._select()
        slots = np.array(blocks)[:, None] * self._block_size + np.arange(self._block_size)
        return self.device.upload(torch.from_numpy(slots.ravel()))

    def _select(self) -> None:
        if self._thread != threading.get_ident():
            self._thread = threading.get_ident()
            self.device.select()

    def init_process_group(self, team: ProcessGroupInfo) -> Callable[[], None]:
        return collectives.join(team, self.device.collective_library())

    def prepare(self, limits: BatchLimits, ropes: Sequence[Rope]) -> None:
        self._weights.report_unused_flag()
        if kinds := {
            self._resident.experts_for(product.activations)
            for matrix, product in self._weights.matrices.items()
            if matrix.split is Split.EXPERT and not matrix.per_head
        }:
            log.info("Experts are %s", " or ".join(sorted(kinds)))
        self._limits, self._padded = limits, self._programs.mode != "eager"
        self._buckets = Buckets(limits, self._padded)
        self._layout = Layout(self._buckets, self._block_size, self._slots)
        self._layout.image_width = limits.hidden_size * bool(limits.max_patches)
        self._layout.state_width = limits.hidden_size * limits.takes_hidden_states
        self._hidden = self.device.zeros((limits.max_tokens + 1, limits.hidden_size), torch.float32)
        for rope in ropes:
            self._resident.add_rope(rope)
        self.device.mark_step()

    def compile_trunk(self, trunk: Callable[[Ops[Any]], Any]) -> Callable[[Batch], DeviceRows]:
        def forward(rows: Tensor, *context: Tensor) -> None:
            ops: Any = TrunkOps(self._resident, rows, *context)
            self._hidden.index_copy_(0, rows[3], trunk(ops).float())

        program, counts = self._programs.make(forward, recorded=True), self._programs.counts
        shapes = [(own, *shape) for own in (False, True) for shape in self._buckets.shapes(own)]
        # The largest first, so that the others' graphs fit in its working memory.
        for shape in sorted(shapes, key=lambda shape: (shape[0], -shape[1] * shape[2])):
            self._warm_ups.append(partial(lambda own: program(*self._layout.blank(*own)), shape))

        def run(batch: Batch) -> DeviceRows:
            self._select()
            for laid in self._layout.passes(batch):
                program(*laid)
                counts["rows"] += laid.rows.shape[1]
                counts["padding_rows"] += int((laid.rows[2] == self._slots).sum())
                counts["context_pages"] += laid.pages.shape[1]
                counts["padding_context_pages"] += int((laid.pages[1] == NEVER).sum())
            if (
                not batch.logits_indices
            ):  # no token will be read back, and the engine times its steps
                self.device.synchronize()
            return DeviceRows(self._hidden, np.arange(len(batch.logits_indices)))

        return run

    def compile_head(
        self, head: Callable[[Ops[Any], Any], Any], width: int
    ) -> Callable[[DeviceRows], DeviceRows]:
        def forward(indices: Tensor) -> Any:
            ops: Any = TorchOps(self._resident)
            return head(ops, self._hidden.index_select(0, indices)).float()

        program = self._programs.make(forward)
        rungs = ladder(1, min(MAX_LOGITS_ROWS, self._limits.max_tokens)) if self._padded else []

        def run(hidden: DeviceRows) -> DeviceRows:
            indices = np.resize(hidden.indices, round_up(len(hidden), rungs))
            return DeviceRows(program(indices), np.arange(len(hidden)))

        def warm_up(count: int) -> None:
            logits = run(DeviceRows(self._hidden, np.zeros(count, np.int64)))
            self._sampler.warm_up(logits, self._limits.vocab_size)

        self._warm_ups += [partial(warm_up, count) for count in rungs]
        return run

    def compile_encoder(
        self, encoder: Callable[[Ops[Any], Any], Any], width: int
    ) -> Callable[[Patches], NDArray[np.float32]]:
        def forward(pixels: Tensor, places: Tensor) -> Any:
            ops: Any = EncoderOps(self._resident, places)
            return encoder(ops, pixels).float()

        program, unit = self._programs.make(forward), self._limits.patches_per_token
        tokens = ladder(max(LEAST_PATCHES // unit, 1), self._limits.max_patches // unit)
        rungs = [count * unit for count in tokens] if self._padded else []

        def run(patches: Patches) -> NDArray[np.float32]:
            count, sizes = len(patches.pixels), patches.window_sizes
            pixels = np.zeros((round_up(count, rungs), width), np.float32)
            places = np.full((3, len(pixels)), -1)
            pixels[:count], places[0, :count] = patches.pixels, np.arange(len(sizes)).repeat(sizes)
            places[1:, :count] = np.reshape(patches.rope_positions, (count, 2)).T
            return np.asarray(program(pixels, places).cpu().numpy()[: count // unit])

        def warm_up(count: int) -> None:
            run(Patches(np.zeros((count, width), np.float32), [0] * 2 * count, [count]))

        self._warm_ups += [partial(warm_up, count) for count in rungs if count <= WARM_PATCHES]
        return run

    def warm_up(self, skip: bool) -> None:
        if self._padded and not skip:
            for warm_up in track(self._warm_ups, "Warming up"):
                warm_up()
            self.device.synchronize()
            log.info("Warmed up %d shapes", self._programs.counts["compilations"])
        self._programs.warm = True

    def sample(
        self, logits: DeviceRows, draws: Sequence[SamplingMetadata], vocab_size: int
    ) -> list[int]:
        return self._sampler.sample(logits, draws, vocab_size)

    def compute_logprobs(
        self, logits: DeviceRows, tokens: Sequence[int], num_top: int
    ) -> list[TokenLogprobs]:
        return self._sampler.score(logits, tokens, num_top)

    def op_timer(self) -> None:
        return None

    def counters(self) -> dict[str, int]:
        return dict(self._programs.counts)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
