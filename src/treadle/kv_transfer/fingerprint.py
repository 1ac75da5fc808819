"""What two engines must share for the KV blocks of one to serve the other."""

import hashlib
import json
from pathlib import Path
from typing import Any

from treadle.backends.base import Backend
from treadle.backends.cpu import _kernels
from treadle.backends.weights import read_floats
from treadle.checkpoint.tensors import shard_names
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.options import EngineOptions

INCIDENTAL = ("_name_or_path", "transformers_version")


def fingerprint(checkpoint: Checkpoint, options: EngineOptions, backend: Backend) -> dict[str, str]:
    """The weights count by the first and last row of each tensor, or of each expert in one: to
    read them all would take as long as loading them. Training changes every row."""
    config, source = checkpoint.config, checkpoint.tensor_source(options)
    values, formats = hashlib.sha256(), hashlib.sha256()
    for weight in checkpoint.model.weights:
        formats.update(backend.weight_format(weight, source).encode())
        for part in weight.parts:
            for row in (0, part.count - 1):
                values.update(read_floats(source, part.slice_rows(row, 1)).tobytes())
    keys = (key for key in config.keys if config.has(key) and key not in INCIDENTAL)
    settings = {key: config.get(key, Any) for key in keys}
    return {
        "config": hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest(),
        "weights": values.hexdigest(),
        "weight format": formats.hexdigest(),
        "cache format": backend.cache_format(),
        "block size": str(options.block_size),
    }


def exact_marks(checkpoint: Checkpoint, options: EngineOptions, backend: Backend) -> dict[str, str]:
    """All else that can change a bit of a block, for those that are kept for later."""
    folder = checkpoint.repository.folder
    shards = [] if options.load_format == "dummy" else shard_names(folder)
    # On the hub, a file's own name is its hash. Elsewhere its time shows an edit.
    paths = [(folder / name).resolve() for name in shards]
    files = [(p.name, p.parent.name == "blobs" or p.stat().st_mtime_ns) for p in paths]
    layout = options.tensor_parallel_size, options.enable_expert_parallel
    return {
        "files": repr(files),
        "layout": repr(layout),
        "build": _build_digest(),
        "arithmetic": backend.arithmetic_id(),
    }


def _build_digest() -> str:
    source = Path(__file__).parents[1]
    paths = [Path(_kernels.__file__), *sorted(source.rglob("*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
