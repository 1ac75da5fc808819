"""Builds an engine: checks that the model fits, streams its weights in, and sizes the KV cache."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from treadle.backends.base import Backend, Limits, weight_bytes
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.weights import Matrix, TensorSource, Weight
from treadle.engine.backends import choose_backend
from treadle.engine.checkpoint import Checkpoint
from treadle.engine.engine import Engine
from treadle.engine.options import EngineOptions
from treadle.engine.pacer import Pacer
from treadle.engine.profiler import Profiler
from treadle.engine.ranks import Ranks
from treadle.engine.runner import Runner
from treadle.engine.scheduler import Scheduler
from treadle.engine.speculation.choice import choose_network, speculates
from treadle.engine.speculation.drafter import Drafter
from treadle.engine.speculation.speculator import Speculator
from treadle.errors import LoadError
from treadle.models.decoder import Decoder
from treadle.progress import track

log = logging.getLogger(__name__)

WORKING_MEMORY = 256 << 20  # activations, logits and requests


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
    drafting = choose_network(backend, model, source, options, vocab_size, ranks.rank)
    plan = partial(plan_cache, backend, model, source, options)
    if not options.speculative_model:  # the ranks have a prediction layer together, or not at all
        able = _can_spare(plan, free, drafting.bytes) if drafting else 0
        drafting = drafting if ranks.least(able) else None
    num_blocks, max_model_len = map(ranks.least, plan(free - (drafting.bytes if drafting else 0)))
    ranks.join(backend)
    load_weights(backend, model.weights, source)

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
    drafter = None
    if drafting:
        log.info(
            "Drafting with %s", options.speculative_model or "the multi-token-prediction layer"
        )
        load_weights(backend, drafting.network.weights, drafting.source)
        own_ranks = Ranks() if options.speculative_model else ranks
        drafter = Drafter(backend.sibling(), drafting.network, vocab_size, own_ranks)
        runner.keeps_states = drafter.takes_states
    most = options.num_speculative_tokens
    speculator = Speculator(most, drafter) if speculates(backend, options) else None
    ranks.least(0)  # a rank that failed to load says so before any waits for it
    backend.warm_up(options.skip_warmup)
    return Engine(scheduler, runner, pacer, profiler, speculator), max_model_len


def _can_spare(plan: Callable[[int], tuple[int, int]], free: int, wanted: int) -> int:
    """A prediction layer that nobody asked for must not cost the model any of its context."""
    _, length = plan(free)
    with suppress(LoadError):
        if plan(free - wanted)[1] == length:
            return 1
    log.info("The multi-token-prediction layer stays out: it needs a lower --max-model-len")
    return 0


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

    weights = weight_bytes(backend, model.weights, source)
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


def load_weights(backend: Backend, weights: list[Weight], source: TensorSource) -> None:
    sizes = Counter[str]()
    for weight in track(weights, "Loading weights"):
        backend.load(weight, source)
        if isinstance(weight, Matrix):
            sizes[backend.weight_format(weight, source)] += backend.weight_bytes(weight, source)
    parts = (f"{format_bytes(size)} in {name}" for name, size in sizes.most_common())
    log.info("Weights: %s", ", ".join(parts))
