"""Streams a checkpoint into an FP8 one."""

import json
import shutil
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import Matrix, Precision
from treadle.checkpoint.config import Config
from treadle.checkpoint.files import read_json, read_text
from treadle.checkpoint.hub import SMALL_FILES, Repository
from treadle.checkpoint.tensors import INDEX, NOT_WEIGHTS, SAFETENSORS, CheckpointTensors
from treadle.convert.calibration import measure_input_peaks
from treadle.convert.quantise import Scheme
from treadle.convert.writer import Piece, appearing_whole, write_shards
from treadle.engine.loading.checkpoint import open_tensors
from treadle.errors import TreadleError
from treadle.layers.decoder import Decoder
from treadle.models import build_model
from treadle.text.tokenizer import Tokenizer

COPY_VALUES = 1 << 22
COMPANIONS = {*SMALL_FILES, "vocab.json", "merges.txt", "LICENSE"} - {
    "config.json",
    SAFETENSORS + INDEX,
}


def convert_checkpoint(
    name: str, target: Path, by_block: bool, largest: int, calibration: Path | None
) -> None:
    repository, scheme = Repository(name), Scheme(by_block, largest, calibration is not None)
    folder, target = repository.folder, target.resolve()
    if by_block and calibration:
        raise TreadleError(
            "No published format has block scales with static activation scales. "
            "Use --scales channel with --calibration."
        )
    _check_target(target, folder)
    config = Config.read(folder / "config.json")
    model = build_model(config)
    tokens = _calibration_tokens(calibration, folder, model) if calibration else []
    tensors = open_tensors(repository, config, model)
    peaks = measure_input_peaks(model, tensors, tokens) if tokens else {}

    chosen = _projections(model, tensors)
    pieces = [
        _quantised(tensors, key, scheme, peaks) if key in chosen else _copied(tensors, key)
        for key in tensors.stored
        # Layers for drafting never run, so they cannot be calibrated.
        if not NOT_WEIGHTS.search(key)
        and not (calibration and key.startswith(model.unused_prefixes))
    ]
    kept = (key for key, own in tensors.stored.items() if key not in chosen and len(own.shape) > 1)
    ignored = sorted({"lm_head", *(key[:-7] for key in kept if key.endswith(".weight"))})
    settings = read_json(folder / "config.json") | {"quantization_config": scheme.describe(ignored)}

    with appearing_whole(target, sum(piece.bytes for piece in pieces)) as partial:
        write_shards(partial, pieces)
        for companion in COMPANIONS:
            if (folder / companion).exists():
                shutil.copyfile(folder / companion, partial / companion)
        # Last, so that even a folder that a killed run left behind cannot be loaded.
        (partial / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _check_target(target: Path, source: Path) -> None:
    if target.is_relative_to(source.resolve()):
        raise TreadleError(f"{target} is inside the source. Choose a folder outside it.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise TreadleError(f"{target} already exists. Choose a new or an empty folder.")


def _calibration_tokens(path: Path, folder: Path, model: Decoder) -> list[int]:
    text = read_text(path)
    if not text.strip():
        raise TreadleError(f"{path} has no text to calibrate on.")
    tokens = Tokenizer.load(folder).encode(text, add_special_tokens=True)
    return [token for token in tokens if token < model.vocab_size]


def _projections(model: Decoder, tensors: CheckpointTensors) -> set[str]:
    """The text layers' matrices, apart from routers; and whatever else is FP8 already."""
    matrices = (own for own in model.weights if isinstance(own, Matrix))
    names = {
        part.name for own in matrices if own.precision is not Precision.EXACT for part in own.parts
    }
    chosen = {name for name in names if name.startswith("model.layers.")}
    return chosen | {name for name, own in tensors.stored.items() if own.dtype == "F8_E4M3"}


def _quantised(
    tensors: CheckpointTensors, name: str, scheme: Scheme, peaks: dict[str, list[float]]
) -> Piece:
    shape = tensors.stored[name].shape
    written = {
        name: ("F8_E4M3", shape),
        name + scheme.scale_suffix: ("F32", scheme.scale_shape(shape)),
    }
    arrays: Iterable[NDArray[Any]] = scheme.quantise(tensors, name, shape)
    if name in peaks:
        scales = np.array([peak or 1 for peak in peaks[name]], np.float32) / scheme.largest
        written[name.removesuffix("weight") + "input_scale"] = "F32", scales.shape
        arrays = chain(arrays, [scales])
    return Piece(written, arrays)


def _copied(tensors: CheckpointTensors, name: str) -> Piece:
    stored = tensors.find(name)
    starts = range(0, stored.size, COPY_VALUES)
    arrays = (stored.read(first, min(COPY_VALUES, stored.size - first)) for first in starts)
    return Piece({name: (stored.dtype, stored.shape)}, arrays)
