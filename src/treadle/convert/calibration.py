"""Measures how large each matrix's inputs get on a text, for static activation scales."""

from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.weights import Matrix, TensorSource
from treadle.engine.loading.loader import load_weights
from treadle.engine.loading.memory import plan_kv_cache
from treadle.engine.options import EngineOptions
from treadle.engine.runner import ModelRunner
from treadle.layers.decoder import Decoder
from treadle.progress import track

WINDOW = 512


def measure_input_peaks(
    model: Decoder, source: TensorSource, tokens: list[int]
) -> dict[str, list[float]]:
    """By tensor name, one for each expert that the tensor holds."""
    backend, size = CpuBackend(), min(WINDOW, model.context_length)
    options = EngineOptions(max_model_len=size)
    num_blocks, _ = plan_kv_cache(backend, model, source, options, backend.free_memory())
    load_weights(backend, model.weights, source)
    backend.allocate_cache(model.cache_shape, num_blocks, options.block_size)
    matrices = [own for own in model.weights if isinstance(own, Matrix) and not own.transposed]
    watches = list(map(backend.watch_inputs, matrices))

    runner, blocks = (
        ModelRunner(backend, model, model.vocab_size),
        range(-(-size // options.block_size)),
    )
    for start in track(range(0, len(tokens), size), "Calibrating"):
        runner.compute_hidden_states(
            runner.single_sequence_batch(tokens[start : start + size], 0, list(blocks))
        )

    peaks: dict[str, list[float]] = {}
    for matrix, watch in zip(matrices, watches, strict=True):
        seen = watch()
        for stack, peak in zip(matrix.experts, seen, strict=True):
            for part in stack:
                own = peaks.setdefault(
                    part.name, [0.0] * (part.shape[0] if len(part.shape) > 2 else 1)
                )
                index = part.first // part.shape[-2] if len(own) > 1 else 0
                # An expert that the text never reached takes the largest of its layer's.
                own[index] = max(own[index], peak or max(seen))
    return peaks
