"""Converts a checkpoint to FP8, streaming its tensors a slice at a time."""

import json
import logging
import re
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
from treadle.checkpoint.find import find_model
from treadle.checkpoint.hub import METADATA_FILES, Repository
from treadle.checkpoint.quantization import MODELOPT_FILE, Quantization
from treadle.checkpoint.sliced import SlicedTensors
from treadle.checkpoint.tensors import (
    AUXILIARY_TENSOR,
    INDEX_SUFFIX,
    SAFETENSORS_FILE,
    CheckpointTensors,
)
from treadle.convert.calibration import measure_input_amax
from treadle.convert.quantise import Fp8Scheme
from treadle.convert.writer import TensorGroup, atomic_folder, write_shards
from treadle.engine.loading.checkpoint import open_tensors
from treadle.errors import TreadleError
from treadle.layers.decoder import Decoder
from treadle.models import build_model
from treadle.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

COPY_CHUNK_VALUES = 1 << 22
# These are copied as they are. The config and the shard index are written anew.
COPIED_FILES = {*METADATA_FILES, "vocab.json", "merges.txt", "LICENSE"} - {
    "config.json",
    MODELOPT_FILE,
    SAFETENSORS_FILE + INDEX_SUFFIX,
}


def convert_checkpoint(
    name: str, target: Path, by_block: bool, fp8_max: int, calibration: Path | None
) -> None:
    """Write an FP8 copy of the model with this folder or hub name to the new folder `target`.

    Weights have a scale for each block if `by_block`, and otherwise for each output channel. They
    are scaled to reach `fp8_max`. A `calibration` text file adds static activation scales.
    """
    repository = find_model(name, None, None)
    if not isinstance(repository, Repository):
        raise TreadleError(f"{name} is a GGUF model. Serve it as it is, or convert its source.")
    scheme = Fp8Scheme(by_block, fp8_max, static_activations=calibration is not None)
    folder, target = repository.folder, target.resolve()
    if by_block and calibration:
        raise TreadleError(
            "No published format has block scales with static activation scales. "
            "Use --scales channel with --calibration."
        )
    _check_target(target, folder)
    config = Config.read(folder / "config.json")
    if scheme_in_file := Quantization.from_config(config).typical_scheme:
        raise TreadleError(
            f"{name} is already quantised, to {scheme_in_file.name}. Serve it as it is."
        )
    if config.get("model_type", str) == "gpt_oss":
        raise TreadleError(
            f"{name} is gpt-oss, whose experts Treadle does not write in FP8. "
            "Serve its published MXFP4 checkpoint, which is smaller."
        )
    model = build_model(config)
    tokens = _read_calibration_tokens(calibration, folder, model) if calibration else []
    tensors = open_tensors(repository, config, model)
    input_amax = measure_input_amax(model, SlicedTensors(tensors), tokens) if tokens else {}

    fp8_names = _select_fp8_tensors(model, tensors)
    left_out = _stale_tensors(model, tensors, fp8_names)
    if calibration:
        left_out |= _uncalibrated_tensors(model, fp8_names, tensors)
    groups = [
        _plan_quantisation(tensors, tensor_name, scheme, input_amax)
        if tensor_name in fp8_names
        else _plan_copy(tensors, tensor_name)
        for tensor_name in tensors.stored
        if tensor_name not in left_out
    ]
    ignored = _unquantised_modules(tensors, fp8_names)
    settings = read_json(folder / "config.json")
    settings["quantization_config"] = scheme.quantization_config(ignored)

    with atomic_folder(target, sum(group.num_bytes for group in groups)) as staging:
        write_shards(staging, groups)
        for file_name in COPIED_FILES:
            if (folder / file_name).exists():
                (staging / file_name).parent.mkdir(exist_ok=True)
                shutil.copyfile(folder / file_name, staging / file_name)
        # The config comes last, so that a folder left behind by a killed run cannot be loaded.
        (staging / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _check_target(target: Path, source: Path) -> None:
    """Raise TreadleError unless `target` is outside the source, and is new or an empty folder."""
    if target.is_relative_to(source.resolve()):
        raise TreadleError(f"{target} is inside the source. Choose a folder outside it.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise TreadleError(f"{target} already exists. Choose a new or an empty folder.")


def _read_calibration_tokens(path: Path, folder: Path, model: Decoder) -> list[int]:
    """Tokenise the calibration text, leaving out any tokens that the model has no row for."""
    text = read_text(path)
    if not text.strip():
        raise TreadleError(f"{path} has no text to calibrate on.")
    tokens = Tokenizer.load(folder).encode(text, add_special_tokens=True)
    return [token for token in tokens if token < model.vocab_size]


def _select_fp8_tensors(model: Decoder, tensors: CheckpointTensors) -> set[str]:
    """Name the tensors to write in FP8: the text layers' projections, and any that already are."""
    projections = {
        part.name
        for weight in model.weights
        if isinstance(weight, Matrix) and weight.precision is not Precision.EXACT  # not a router
        for part in weight.parts
        if part.name.startswith("model.layers.")
    }
    already_fp8 = {name for name, tensor in tensors.stored.items() if tensor.dtype == "F8_E4M3"}
    return projections | already_fp8


def _stale_tensors(model: Decoder, tensors: CheckpointTensors, fp8_names: set[str]) -> set[str]:
    """Name the scales of the source's own quantisation, and the buffers that loaders compute.

    Some weights are named like scales, so those that the model reads, and a tower's, are kept.
    """
    declared = {part.name for weight in model.weights for part in weight.parts}
    fp8_modules = {name.rpartition(".")[0] for name in fp8_names}
    return {
        name
        for name in tensors.stored.keys() - declared
        if AUXILIARY_TENSOR.search(name)
        and (name.startswith("model.layers.") or name.rpartition(".")[0] in fp8_modules)
    }


def _uncalibrated_tensors(
    model: Decoder, fp8_names: set[str], tensors: CheckpointTensors
) -> set[str]:
    """Name the tensors of any MTP layers that are in FP8, and warn that they are left out.

    Those layers do not run in calibration, so they could get no activation scales.
    """
    names = set()
    for name in tensors.stored:
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        if name.startswith("mtp.") or (layer and int(layer[1]) >= len(model.layers)):
            names.add(name)
    if not names & fp8_names:
        return set()
    log.warning("The multi-token-prediction layer cannot be calibrated, so it is left out")
    return names


def _unquantised_modules(tensors: CheckpointTensors, fp8_names: set[str]) -> list[str]:
    """Return the sorted names of the modules whose matrices stay unquantised, lm_head included."""
    modules = {
        tensors.full_name(name).removesuffix(".weight")
        for name, tensor in tensors.stored.items()
        if name.endswith(".weight") and name not in fp8_names and len(tensor.shape) > 1
    }
    return sorted(modules | {"lm_head"})


def _plan_quantisation(
    tensors: CheckpointTensors, name: str, scheme: Fp8Scheme, input_amax: dict[str, list[float]]
) -> TensorGroup:
    """Return a tensor's FP8 values and scales as a group, to be computed as it is written."""
    shape, full_name = tensors.stored[name].shape, tensors.full_name(name)
    entries = {
        full_name: ("F8_E4M3", shape),
        full_name + scheme.scale_suffix: ("F32", scheme.scale_shape(shape)),
    }
    arrays: Iterable[NDArray[Any]] = scheme.quantise(tensors, name, shape)
    if name in input_amax:
        scales = np.array([amax or 1 for amax in input_amax[name]], np.float32) / scheme.fp8_max
        entries[full_name.removesuffix("weight") + "input_scale"] = "F32", scales.shape
        arrays = chain(arrays, [scales])
    return TensorGroup(entries, arrays)


def _plan_copy(tensors: CheckpointTensors, name: str) -> TensorGroup:
    """Return a tensor unchanged as a group, to be read in chunks as it is written."""
    stored = tensors.find(name)
    starts = range(0, stored.size, COPY_CHUNK_VALUES)
    arrays = (stored.read(start, min(COPY_CHUNK_VALUES, stored.size - start)) for start in starts)
    return TensorGroup({tensors.full_name(name): (stored.dtype, stored.shape)}, arrays)
