"""Builds an engine: checks that the model fits, streams its weights in, and sizes the KV cache."""

import logging
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from treadle.backends.base import Backend, Limits
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.weights import SCALE_GROUP, Matrix, TensorSource
from treadle.checkpoint.config import Config
from treadle.checkpoint.dummy import DummyTensors
from treadle.checkpoint.fp8 import Fp8
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.sliced import SlicedTensors
from treadle.checkpoint.tensors import Tensors
from treadle.engine.backends import choose_backend
from treadle.engine.engine import Engine
from treadle.engine.options import DTYPES, EngineOptions
from treadle.engine.pacer import Pacer
from treadle.engine.profiler import Profiler
from treadle.engine.ranks import Ranks
from treadle.engine.runner import Runner
from treadle.engine.scheduler import Scheduler
from treadle.errors import LoadError
from treadle.models import build_model
from treadle.models.decoder import Decoder
from treadle.models.share import Share
from treadle.progress import track

log = logging.getLogger(__name__)

WORKING_MEMORY = 256 << 20  # activations, logits and requests


class Checkpoint(NamedTuple):
    """A model whose small files have been read."""

    repository: Repository
    config: Config
    model: Decoder  # whole

    @classmethod
    def read(cls, name: str, options: EngineOptions) -> "Checkpoint":
        repository = Repository(name, options.revision, options.download_dir)
        config = Config.read(repository.folder / "config.json").overridden(options.hf_overrides)
        return cls(repository, config, build_model(config))

    def part(self, rank: int, options: EngineOptions) -> Decoder:
        if options.tensor_parallel_size == 1:
            return self.model
        grouped = options.quantization or Fp8.from_config(self.config)
        share = Share(rank, options.tensor_parallel_size, options.enable_expert_parallel)
        return self.model.divided(share=replace(share, unit=SCALE_GROUP) if grouped else share)

    def dummy(self, options: EngineOptions) -> TensorSource:
        is_fp8 = Fp8.from_config(self.config) is not None
        return SlicedTensors(DummyTensors(DTYPES[options.dtype] or self.config.dtype, is_fp8))

    def source(self, options: EngineOptions) -> TensorSource:
        if options.load_format == "dummy":
            return self.dummy(options)
        return SlicedTensors(open_tensors(*self))


def load_engine(
    checkpoint: Checkpoint, options: EngineOptions, vocab_size: int, ranks: Ranks
) -> tuple[Engine, int]:
    """Returns the engine and the longest sequence that it takes."""
    model, seat = checkpoint.part(ranks.rank, options), ranks.seat
    if seat and not options.threads:
        options = replace(options, threads=seat.threads)
    backend = choose_backend(options, seat.card if seat else 0)
    log.info("Device: %s", backend.describe())

    free = seat.memory if seat and backend.on_host else backend.free_memory()
    if options.load_format != "dummy" and not checkpoint.repository.has_weights:
        plan_cache(backend, model, checkpoint.dummy(options), options, free)  # before the download
    source = checkpoint.source(options)
    num_blocks, max_model_len = map(ranks.least, plan_cache(backend, model, source, options, free))
    ranks.join(backend)
    load_weights(backend, model, source)

    backend.allocate_cache(model.cache_shape, num_blocks, options.block_size)
    capacity = num_blocks * options.block_size
    log.info(
        f"KV cache: {capacity:,} tokens in {num_blocks:,} blocks, "
        f"{format_bytes(capacity * backend.token_bytes(model.cache_shape))} when full"
    )
    if options.max_model_len is None and max_model_len < model.context_length:
        log.warning(
            f"The context is limited to {max_model_len:,} of the model's "
            f"{model.context_length:,} tokens, which is what the KV cache holds"
        )
    scheduler = Scheduler(
        num_blocks,
        options.block_size,
        options.max_num_seqs,
        options.max_num_batched_tokens,
        options.enable_prefix_caching,
    )
    pacer = Pacer(options.prefill_chunk_ms / 1000)
    profiler = Profiler(backend) if options.profile and isinstance(backend, CpuBackend) else None
    prepare(backend, model, options, max_model_len, vocab_size)
    runner = Runner(backend, model, vocab_size, ranks)
    ranks.least(0)  # a rank that failed to load says so before any waits for it
    backend.warm_up(options.skip_warmup)
    return Engine(scheduler, runner, pacer, profiler), max_model_len


def prepare(
    backend: Backend, model: Decoder, options: EngineOptions, length: int, vocab_size: int
) -> None:
    sizes = options.max_num_batched_tokens, options.max_num_seqs, length, model.hidden_size
    if not model.vision:
        backend.prepare(Limits(*sizes, vocab_size), [model.rope])
        return
    unit = model.vision.merge**2
    patches = unit * min(options.max_image_tokens, length)
    backend.prepare(Limits(*sizes, vocab_size, patches, unit), [model.rope, model.vision.rope])


def open_tensors(repository: Repository, config: Config, model: Decoder) -> Tensors:
    fp8 = Fp8.from_config(config)
    repository.download_weights()
    tensors = Tensors(repository.folder, fp8)
    tensors.check([part for weight in model.weights for part in weight.parts], model.spare_prefixes)
    return tensors


def format_bytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def plan_cache(
    backend: Backend, model: Decoder, source: TensorSource, options: EngineOptions, free: int
) -> tuple[int, int]:
    """The number of KV blocks and the longest sequence. Reads no weights."""
    size, length = options.block_size, options.max_model_len or model.context_length
    if size % backend.block_multiple:
        raise LoadError(f"--block-size must be a multiple of {backend.block_multiple}, not {size}.")
    if length > model.context_length:
        raise LoadError(
            f"--max-model-len is {length:,}, but the model's context is {model.context_length:,}."
        )

    weights = sum(backend.weight_bytes(weight, source) for weight in model.weights)
    block_bytes = size * backend.token_bytes(model.cache_shape)
    fitting = (free - weights - WORKING_MEMORY) // block_bytes
    if fitting < 1:
        raise LoadError(
            f"The model is too large for memory: its weights take {format_bytes(weights)} and "
            f"running it {format_bytes(WORKING_MEMORY + block_bytes)} more, but only "
            f"{format_bytes(free)} is available."
            + " Try --quantization int4."
            * (isinstance(backend, CpuBackend) and options.quantization != "int4")
        )

    per_sequence = -(-length // size)
    if num_blocks := options.num_gpu_blocks_override:
        if num_blocks > fitting:
            raise LoadError(
                f"--num-gpu-blocks-override {num_blocks} needs "
                f"{format_bytes(num_blocks * block_bytes)}, but only {fitting:,} blocks fit."
            )
    else:
        least = min(per_sequence, fitting) if options.max_model_len else 1
        # Short contexts still get room for prefixes that are no longer running.
        useful = options.max_num_seqs * -(-model.context_length // size)
        num_blocks = max(min(int(fitting * backend.cache_share), useful), least)
    if options.max_model_len and num_blocks < per_sequence:
        raise LoadError(
            f"--max-model-len is {length:,}, but the KV cache holds {num_blocks * size:,} tokens."
        )
    return num_blocks, min(length, num_blocks * size)


def load_weights(backend: Backend, model: Decoder, source: TensorSource) -> None:
    sizes = Counter[str]()
    for weight in track(model.weights, "Loading weights"):
        backend.load(weight, source)
        if isinstance(weight, Matrix):
            sizes[backend.weight_format(weight, source)] += backend.weight_bytes(weight, source)
    parts = (f"{format_bytes(size)} in {name}" for name, size in sizes.most_common())
    log.info("Weights: %s", ", ".join(parts))
