"""Summarises what two engines must share for the KV blocks of one to serve the other."""

import hashlib
import json
from typing import Any

from treadle.backends.base import Backend
from treadle.backends.cpu.build import build_digest
from treadle.backends.weights import read_floats
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.options import EngineOptions

IGNORED_CONFIG_KEYS = ("_name_or_path", "transformers_version", "language_model_only")


def model_fingerprint(
    checkpoint: Checkpoint, options: EngineOptions, backend: Backend
) -> dict[str, str]:
    """Return what must match between two instances for one to use the other's KV blocks.

    Only the first and last row of each tensor, or of each expert in one, are hashed: to read them
    all would take as long as loading them, and training changes every row. The keys and values are
    part of the hand-over's wire format.
    """
    config, source = checkpoint.config, checkpoint.tensor_source(options)
    weights_hash, formats_hash = hashlib.sha256(), hashlib.sha256()
    for weight in checkpoint.model.weights:
        formats_hash.update(backend.weight_format(weight, source).encode())
        for part in weight.parts:
            for row in (0, part.num_rows - 1):
                weights_hash.update(read_floats(source, part.slice_rows(row, 1)).tobytes())
    keys = (key for key in config.keys if config.has(key) and key not in IGNORED_CONFIG_KEYS)
    settings = {key: config.get(key, Any) for key in keys}
    cache_format = backend.cache_format()
    if checkpoint.model.caches.needs_snapshots:  # each rank's part of one is laid out by itself
        cache_format += f", snapshots 1 of {options.tensor_parallel_size} ranks"
    return {
        "config": hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest(),
        "weights": weights_hash.hexdigest(),
        "weight format": formats_hash.hexdigest(),
        "cache format": cache_format,
        "block size": str(options.block_size),
    }


def bitwise_fingerprint(
    checkpoint: Checkpoint, options: EngineOptions, backend: Backend
) -> dict[str, str]:
    """Return all that can change a bit of a KV block, beyond what `model_fingerprint` covers.

    Blocks on disk must match this too.
    """
    layout = options.tensor_parallel_size, options.enable_expert_parallel
    return {
        "files": checkpoint.source_id(options),
        "layout": repr(layout),
        "build": build_digest(),
        "arithmetic": backend.arithmetic_id(),
    }
