"""Writes tensors as safetensors shards, in a folder that appears only once it is complete."""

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
from treadle.checkpoint.tensors import INDEX_SUFFIX, SAFETENSORS_FILE
from treadle.engine.loading.memory import format_bytes
from treadle.errors import TreadleError
from treadle.progress import track

MAX_SHARD_BYTES = 5 * 10**9


class TensorGroup(NamedTuple):
    """Holds tensors that are written together to one shard, such as a weight and its scales."""

    tensors: dict[str, tuple[str, tuple[int, ...]]]  # each one's dtype and shape, by name
    arrays: Iterable[NDArray[Any]]  # the values of all of them, in order, cut anywhere

    @property
    def num_bytes(self) -> int:
        return sum(
            DTYPES[dtype].itemsize * math.prod(shape) for dtype, shape in self.tensors.values()
        )


def write_shards(folder: Path, groups: list[TensorGroup]) -> None:
    """Write the groups, in order, as safetensors shards with an index.

    A shard's tensors take at most MAX_SHARD_BYTES, unless a single group is larger.
    """
    shards: list[list[TensorGroup]] = [[]]
    shard_bytes = 0
    for group in groups:
        if shard_bytes and shard_bytes + group.num_bytes > MAX_SHARD_BYTES:
            shards.append([])
            shard_bytes = 0
        shards[-1].append(group)
        shard_bytes += group.num_bytes
    weight_map: dict[str, str] = {}
    writes = []
    for number, shard in enumerate(shards, 1):
        path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {name: entry for group in shard for name, entry in group.tensors.items()}
        path.write_bytes(make_header(tensors))
        weight_map |= dict.fromkeys(tensors, path.name)
        writes += [(path, group) for group in shard]
    for path, group in track(writes, "Converting"):
        with path.open("ab") as file:
            file.writelines(array.tobytes() for array in group.arrays)
    index = {
        "metadata": {"total_size": sum(group.num_bytes for group in groups)},
        "weight_map": weight_map,
    }
    (folder / (SAFETENSORS_FILE + INDEX_SUFFIX)).write_text(json.dumps(index, indent=2) + "\n")


@contextmanager
def atomic_folder(target: Path, num_bytes: int) -> Iterator[Path]:
    """Yield a temporary folder, and rename it to `target` once all its files are on the disk.

    The folder is removed if the caller fails. Raises TreadleError if the disk has less than
    `num_bytes` free, or cannot be written.
    """
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        free_bytes = shutil.disk_usage(target.parent).free
        if free_bytes < num_bytes:
            raise TreadleError(
                f"{target} needs {format_bytes(num_bytes)}, "
                f"and its disk has {format_bytes(free_bytes)} free."
            )
        with tempfile.TemporaryDirectory(
            prefix=f"{target.name}.partial-", dir=target.parent
        ) as temporary:
            # A subfolder gets the usual permissions, which a temporary folder lacks.
            staging = Path(temporary, "model")
            staging.mkdir()
            yield staging
            for path in staging.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            staging.rename(target)
    except OSError as error:
        raise TreadleError(f"Cannot write {target}: {error.strerror}.") from None
