"""Loads a model's weights onto a backend, directly or through the weight cache."""

import logging
import time
from collections import Counter
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial

from treadle.backends.base import Backend, WeightCacheSettings
from treadle.backends.weights import Matrix, TensorSource, Weight
from treadle.engine.loading.memory import format_bytes
from treadle.progress import track

log = logging.getLogger(__name__)

SLOW_LOAD_SECONDS = 15


def load_weights(
    backend: Backend,
    weights: list[Weight],
    source: TensorSource,
    cache: WeightCacheSettings | None = None,
) -> None:
    """Load the weights onto the backend, and log the matrices' estimated size by format."""
    start_time = time.monotonic()
    with (
        backend.weight_cache(weights, source, cache) if cache else nullcontext(),
        closing(_load_each(backend, weights, source)) as loads,
    ):
        for _ in track(weights, "Loading weights"):
            next(loads)
    bytes_by_format = Counter[str]()
    for weight in weights:
        if isinstance(weight, Matrix):
            format = backend.weight_format(weight, source)
            bytes_by_format[format] += backend.weight_bytes(weight, source)
    parts = (f"{format_bytes(size)} in {name}" for name, size in bytes_by_format.most_common())
    log.info("Weights: %s", ", ".join(parts))
    seconds = time.monotonic() - start_time
    if seconds > SLOW_LOAD_SECONDS and backend.supports_weight_cache and not cache:
        log.info(
            "Loading took %.0f s. With --weight-cache-dir DIR, later starts skip that", seconds
        )


def _load_each(
    backend: Backend, weights: list[Weight], source: TensorSource
) -> Generator[None, None, None]:
    """Yield as each weight has loaded, in order. An error, or closing it, cancels those to come."""
    load = partial(backend.load, source=source)
    if (num_threads := backend.max_concurrent_loads) == 1:
        yield from map(load, weights)  # on this thread, since PyTorch's device is thread-local
        return
    with ThreadPoolExecutor(num_threads, "loader") as executor:
        yield from executor.map(load, weights)
