"""What two engines must share for the KV blocks of one to serve the other."""

import hashlib
import json
from typing import Any

from treadle.backends.base import Backend
from treadle.backends.weights import read_floats
from treadle.engine.loader import Checkpoint
from treadle.engine.options import EngineOptions

INCIDENTAL = ("_name_or_path", "transformers_version")


def fingerprint(checkpoint: Checkpoint, options: EngineOptions, backend: Backend) -> dict[str, str]:
    """The weights count by the first and last row of each tensor, or of each expert in one: to
    read them all would take as long as loading them. Training changes every row."""
    config, source = checkpoint.config, checkpoint.source(options)
    values, formats = hashlib.sha256(), hashlib.sha256()
    for weight in checkpoint.model.weights:
        formats.update(backend.weight_format(weight, source).partition(" (")[0].encode())
        for part in weight.parts:
            for row in (0, part.count - 1):
                values.update(read_floats(source, part.cut(row, 1)).tobytes())
    keys = (key for key in config.keys if config.has(key) and key not in INCIDENTAL)
    settings = {key: config.get(key, Any) for key in keys}
    return {
        "config": hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest(),
        "weights": values.hexdigest(),
        "weight format": formats.hexdigest(),
        "cache format": backend.cache_format(),
        "block size": str(options.block_size),
    }
