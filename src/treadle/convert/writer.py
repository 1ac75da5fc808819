"""Writes tensors as safetensors shards, in a folder that appears only when it is whole."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from treadle.checkpoint.safetensors import make_header
from treadle.checkpoint.stored import DTYPES
from treadle.checkpoint.tensors import INDEX, SAFETENSORS
from treadle.engine.loading.memory import format_bytes
from treadle.errors import TreadleError
from treadle.progress import track

SHARD_BYTES = 5 * 10**9


class Piece(NamedTuple):
    """Tensors that are written together: each one's dtype and shape, and all their bytes."""

    tensors: dict[str, tuple[str, tuple[int, ...]]]
    arrays: Iterable[NDArray[Any]]

    @property
    def bytes(self) -> int:
        return sum(
            DTYPES[dtype].itemsize * math.prod(shape) for dtype, shape in self.tensors.values()
        )


def write_shards(folder: Path, pieces: list[Piece]) -> None:
    shards: list[list[Piece]] = [[]]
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
def appearing_whole(target: Path, size: int) -> Iterator[Path]:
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
