"""Streams a checkpoint into an FP8 one."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import Matrix, Precision
from treadle.checkpoint.config import Config
from treadle.checkpoint.files import read_json, read_text
from treadle.checkpoint.hub import SMALL_FILES, Repository
from treadle.checkpoint.safetensors import make_header
from treadle.checkpoint.stored import DTYPES, Stored
from treadle.checkpoint.tensors import INDEX, NOT_WEIGHTS, SAFETENSORS, Tensors
from treadle.convert.calibration import measure_input_peaks
from treadle.convert.quantise import Scheme
from treadle.engine.loader import format_bytes, open_tensors
from treadle.errors import TreadleError
from treadle.models import build_model
from treadle.models.decoder import Decoder
from treadle.progress import track
from treadle.text.tokenizer import Tokenizer

SHARD_BYTES = 5 * 10**9
COPY_VALUES = 1 << 22
COMPANIONS = {*SMALL_FILES, "vocab.json", "merges.txt", "LICENSE"} - {
    "config.json",
    SAFETENSORS + INDEX,
}


class _Piece(NamedTuple):
    """Tensors that are written together: each one's dtype and shape, and all their bytes."""

    tensors: dict[str, tuple[str, tuple[int, ...]]]
    arrays: Iterable[NDArray[Any]]

    @property
    def bytes(self) -> int:
        return sum(
            DTYPES[dtype].itemsize * math.prod(shape) for dtype, shape in self.tensors.values()
        )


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
        _quantised(tensors, key, scheme, peaks) if key in chosen else _copied(key, stored)
        for key, stored in tensors.stored.items()
        # Layers for drafting never run, so they cannot be calibrated.
        if not NOT_WEIGHTS.search(key)
        and not (calibration and key.startswith(model.spare_prefixes))
    ]
    kept = (key for key, own in tensors.stored.items() if key not in chosen and len(own.shape) > 1)
    ignored = sorted({"lm_head", *(key[:-7] for key in kept if key.endswith(".weight"))})
    settings = read_json(folder / "config.json") | {"quantization_config": scheme.describe(ignored)}

    with _appearing_whole(target, sum(piece.bytes for piece in pieces)) as partial:
        _write_shards(partial, pieces)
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


def _projections(model: Decoder, tensors: Tensors) -> set[str]:
    """The text layers' matrices, apart from routers; and whatever else is FP8 already."""
    matrices = (own for own in model.weights if isinstance(own, Matrix))
    names = {
        part.name for own in matrices if own.precision is not Precision.EXACT for part in own.parts
    }
    chosen = {name for name in names if name.startswith("model.layers.")}
    return chosen | {name for name, own in tensors.stored.items() if own.dtype == "F8_E4M3"}


def _quantised(
    tensors: Tensors, name: str, scheme: Scheme, peaks: dict[str, list[float]]
) -> _Piece:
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
    return _Piece(written, arrays)


def _copied(name: str, stored: Stored) -> _Piece:
    if stored.dtype not in DTYPES:
        raise TreadleError(f"{name} is {stored.dtype}; Treadle reads {', '.join(DTYPES)}.")
    starts = range(0, stored.size, COPY_VALUES)
    arrays = (stored.read(first, min(COPY_VALUES, stored.size - first)) for first in starts)
    return _Piece({name: (stored.dtype, stored.shape)}, arrays)


def _write_shards(folder: Path, pieces: list[_Piece]) -> None:
    shards: list[list[_Piece]] = [[]]
    size = 0
    for piece in pieces:
        if size and size + piece.bytes > SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1].append(piece)
        size += piece.bytes
    weight_map: dict[str, str] = {}
    queue = []
    for number, shard in enumerate(shards, 1):
        path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {name: kind for piece in shard for name, kind in piece.tensors.items()}
        path.write_bytes(make_header(tensors))
        weight_map |= dict.fromkeys(tensors, path.name)
        queue += [(path, piece) for piece in shard]
    for path, piece in track(queue, "Converting"):
        with path.open("ab") as file:
            file.writelines(array.tobytes() for array in piece.arrays)
    index = {
        "metadata": {"total_size": sum(piece.bytes for piece in pieces)},
        "weight_map": weight_map,
    }
    (folder / (SAFETENSORS + INDEX)).write_text(json.dumps(index, indent=2) + "\n")


@contextmanager
def _appearing_whole(target: Path, size: int) -> Iterator[Path]:
    """Yields a folder beside `target`, which takes that name once all of it is on the disk."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if (free := shutil.disk_usage(target.parent).free) < size:
            raise TreadleError(
                f"{target} needs {format_bytes(size)}, and its disk has {format_bytes(free)} free."
            )
        with tempfile.TemporaryDirectory(
            prefix=f"{target.name}.partial-", dir=target.parent
        ) as holder:
            partial = Path(holder, "model")  # with the usual permissions, which its holder lacks
            partial.mkdir()
            yield partial
            for path in partial.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            partial.rename(target)
    except OSError as error:
        raise TreadleError(f"Cannot write {target}: {error.strerror}.") from None
