"""Measures how large each matrix's inputs get on a text, to set static activation scales."""

from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.weights import Matrix, TensorSource
from treadle.engine.caches import allocate_caches
from treadle.engine.loading.memory import plan_kv_cache, plan_weights
from treadle.engine.loading.weights import load_weights
from treadle.engine.options import EngineOptions
from treadle.engine.runner import ModelRunner
from treadle.layers.decoder import Decoder
from treadle.progress import track

MAX_WINDOW_TOKENS = 512  # the text runs as separate sequences of at most this length


def measure_input_amax(
    model: Decoder, source: TensorSource, tokens: list[int]
) -> dict[str, list[float]]:
    """Run the model on the CPU, and return the largest absolute input (amax) of each matrix.

    The result maps a tensor's name to one value for each expert that the tensor holds. An expert
    that no token reached takes the largest value in its layer. Transposed matrices are left out.
    """
    backend = CpuBackend()
    window_size = min(MAX_WINDOW_TOKENS, model.context_length)
    options = EngineOptions(max_model_len=window_size, max_num_batched_tokens=window_size)
    weights = plan_weights(backend, model, source, options, backend.free_memory())
    plan = plan_kv_cache(backend, model, weights, options, backend.free_memory())
    load_weights(backend, model.weights, source)
    allocate_caches(backend, model.caches, plan, options.block_size)
    matrices = [
        weight for weight in model.weights if isinstance(weight, Matrix) and not weight.transposed
    ]
    observers = [backend.track_input_absmax(matrix) for matrix in matrices]

    runner = ModelRunner(backend, model, model.vocab_size)
    blocks = range(-(-window_size // options.block_size))
    for start in track(range(0, len(tokens), window_size), "Calibrating"):
        window = tokens[start : start + window_size]
        runner.compute_hidden_states(runner.single_sequence_batch(window, 0, list(blocks)))

    amax_by_name: dict[str, list[float]] = {}
    for matrix, read_amax in zip(matrices, observers, strict=True):
        amax_by_expert = read_amax()
        for parts, amax in zip(matrix.experts, amax_by_expert, strict=True):
            for part in parts:
                num_experts = part.shape[0] if len(part.shape) > 2 else 1
                tensor_amax = amax_by_name.setdefault(part.name, [0.0] * num_experts)
                expert = part.first_row // part.shape[-2] if num_experts > 1 else 0
                tensor_amax[expert] = max(tensor_amax[expert], amax or max(amax_by_expert))
    return amax_by_name
