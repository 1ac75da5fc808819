"""Finds a GGUF model's files, on disk or on the hub, and reads their header before any download."""

import logging
import math
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path

from treadle.checkpoint.files import open_binary
from treadle.checkpoint.gguf.header import File, Header, read_header
from treadle.checkpoint.hub import HubRepository
from treadle.errors import LoadError

log = logging.getLogger(__name__)

DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
NOT_A_MODEL = re.compile(r"mmproj|imatrix\.gguf|^imatrix|^\._|^(mtp|dflash|eagle3|dspark)-", re.I)
PART_SUFFIX = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.I)


def model_file_names(names: Collection[str]) -> list[str]:
    """Return the first file of each GGUF model among these, without projectors and the like."""
    is_model = (name for name in names if not NOT_A_MODEL.search(Path(name).name))
    return sorted({_part_names(name)[0] for name in is_model if name.lower().endswith(".gguf")})


def match_quant(names: list[str], quant: str) -> str | None:
    """Return the name that has `quant` as a whole part, in any case. The shortest one wins."""
    pattern = re.compile(rf"(^|[-._/]){re.escape(quant)}($|[-./])", re.I)
    return min(filter(pattern.search, names), key=len, default=None)


def choose_file(names: list[str], quant: str | None, place: str) -> str:
    """Return the model file for `quant`, or else the default one. Raises LoadError without one."""
    if not names:
        raise LoadError(f"{place} has no GGUF model.")
    if quant is None:
        chosen = next(filter(None, map(partial(match_quant, names), DEFAULT_QUANTS)), names[0])
    elif not (chosen := match_quant(names, quant) or ""):
        raise LoadError(f"{place} has no GGUF file for {quant}. It has {', '.join(names)}.")
    if len(names) > 1:
        log.info("Of %d GGUF models in %s, this is %s", len(names), place, chosen)
    return chosen


def _part_names(name: str) -> list[str]:
    """Return the names of all the parts of a split file, or else just this name."""
    if not (match := PART_SUFFIX.search(name)) or not int(match[1]):
        return [name]
    parts = range(1, int(match[1]) + 1)
    return [PART_SUFFIX.sub(f"-{part:05}-of-{match[1]}", name) for part in parts]


def is_complete(path: Path) -> bool:
    """Return whether a file exists, with all its other parts."""
    return all(path.with_name(name).exists() for name in _part_names(path.name))


class GgufRepository:
    """Holds the header of a GGUF model, and downloads its files when they are needed.

    `file_name` is a path on disk or, with a `hub`, in that repository. `name` is the user's.
    """

    def __init__(self, name: str, file_name: str, hub: HubRepository | None = None) -> None:
        self.name = name
        self._hub = hub
        self._file_names = _part_names(file_name)
        self.weight_paths = [] if hub else [Path(part) for part in self._file_names]
        if hub:
            self.files = [
                File(f"{hub.name}/{part}", hub.file_size(part), partial(hub.read_bytes, part))
                for part in self._file_names
            ]
        else:
            self.files = list(map(_open_local, self.weight_paths))
        self.header = read_header(self.files)
        _warn_of_codebooks(self.header)

    @property
    def has_weights(self) -> bool:
        """Return whether the files are on disk."""
        return bool(self.weight_paths)

    def download_weights(self) -> None:
        """Download the files, unless they are on disk."""
        if self._hub and not self.has_weights:
            paths = self._hub.download(self._file_names)
            files = list(map(_open_local, paths))
            if not files or read_header(files).tensors != self.header.tensors:
                raise LoadError(f"{self.name} changed on the hub during its download. Start again.")
            self.weight_paths, self.files = paths, files


def _warn_of_codebooks(header: Header) -> None:
    """Log the tensors that index codebooks, if there are any, since they take far more memory."""
    widened = [
        item for item in header.tensors.values() if item.type.dtype is None and not item.type.scheme
    ]
    if widened:
        log.warning(
            "Tensors in %s are widened to float32: %d of them, from %.1f MiB to %.1f MiB",
            ", ".join(sorted({tensor.type.name for tensor in widened})),
            len(widened),
            sum(tensor.num_bytes for tensor in widened) / 2**20,
            sum(4 * math.prod(tensor.shape) for tensor in widened) / 2**20,
        )


def _open_local(path: Path) -> File:
    """Return a File for a path. Raises LoadError if it cannot be read."""

    def read(offset: int, num_bytes: int) -> bytes:
        with open_binary(path) as file:
            file.seek(offset)
            if len(data := file.read(num_bytes)) != num_bytes:
                raise LoadError(f"{path} was cut off while it was being read.")
        return data

    with open_binary(path):
        return File(str(path), path.stat().st_size, read)
