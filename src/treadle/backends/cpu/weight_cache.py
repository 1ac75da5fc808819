"""Keeps a model's packed matrices in a file, which later starts map and processes share.

A file is named by a key, which covers all that decides its bytes. It has a header, a checksum for
each expert of each region, a flag for each region, and then the regions. A region is one packed
matrix, as [experts, bytes]. A file gets its name only once it is whole, and is never changed.

A process holds an exclusive lock on a file while it writes it, and a shared one while it uses it.
"""

import fcntl
import logging
import mmap
import os
import re
import secrets
import struct
import weakref
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from treadle.errors import LoadError

log = logging.getLogger(__name__)

MAGIC, VERSION = b"TREADLWT", 1
HEADER = struct.Struct("<8sII32s")  # the magic, the version, the tables' CRC-32, and the key
FILE_NAME = re.compile(r"[0-9a-f]{64}\.weights(\.\w+\.part)?")  # nothing else is ever deleted
ALIGNMENT = 4096  # of every expert, for reads that bypass the system's file cache
MAX_CHECK_THREADS = 16

Bytes = NDArray[np.uint8]


def checksum(data: Bytes, offset: int = 0) -> NDArray[np.uint64]:
    """Return each row's share of a checksum, if the rows start `offset` bytes into their experts.

    It adds up each page's words, times an odd number for its place. That is as fast as reading.
    """
    pages = data.view(np.uint64).reshape(*data.shape[:-1], -1, ALIGNMENT // 8).sum(-1)
    places = np.arange(pages.shape[-1], dtype=np.uint64) + offset // ALIGNMENT
    return np.asarray((pages * (2 * places + 1)).sum(-1))


def map_memory(descriptor: int, num_bytes: int, access: int) -> Bytes:
    """Map the start of a file, or new memory if the descriptor is -1, in huge pages if it can."""
    mapping = mmap.mmap(descriptor, num_bytes, access=access)
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


class WeightFile:
    """One model's file in a weight cache, whose folder is kept within `max_bytes`.

    `shapes` has each region's number of experts, and the bytes of one. The first `num_mapped`
    regions are mapped. The others stay on disk, to be read through `descriptor`.
    """

    def __init__(
        self,
        folder: Path,
        max_bytes: int,
        key: bytes,
        shapes: list[tuple[int, int]],
        num_mapped: int,
    ) -> None:
        self.path = folder / f"{key.hex()}.weights"
        self.shapes = [(count, _align(num_bytes)) for count, num_bytes in shapes]
        self.is_new = False
        self.descriptor = -1
        self._key, self._max_bytes, self._num_mapped = key, max_bytes, num_mapped
        *self._first_experts, num_experts = accumulate((count for count, _ in shapes), initial=0)
        self._tables = np.zeros(8 * num_experts + len(shapes), np.uint8)
        self._checksums = self._tables[: 8 * num_experts].view(np.uint64)
        self.is_compressed = self._tables[8 * num_experts :]
        sizes = (count * num_bytes for count, num_bytes in self.shapes)
        self.offsets = list(accumulate(sizes, initial=_align(HEADER.size + len(self._tables))))
        self._memory = np.empty(0, np.uint8)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Open the file, or else set `is_new` and make it from the regions that the block fills.

        If another process is making the same file, it waits for that.
        """
        folder = self.path.parent
        try:
            while not self._open():
                if part := self._claim():
                    with self._writing(*part):
                        yield
                    return
            yield
        except OSError as error:
            raise LoadError(f"Cannot keep weights in {folder}: {error.strerror}.") from None

    def region(self, index: int) -> Bytes:
        """Return a mapped region, as [experts, bytes]."""
        return self._memory[self.offsets[index] : self.offsets[index + 1]].reshape(
            self.shapes[index]
        )

    def checksums(self, index: int) -> NDArray[np.uint64]:
        """Return the checksum of each expert in a region."""
        return self._checksums[self._first_experts[index] :][: self.shapes[index][0]]

    def start_region(self, index: int, is_compressed: bool) -> Bytes:
        """Return a region of a new file, zeroed for filling."""
        if self.is_compressed[index]:  # an attempt at that has failed
            self.region(index).fill(0)
        self.is_compressed[index] = is_compressed
        return self.region(index)

    def finish_region(self, index: int) -> None:
        """Record that a region of a new file has been filled."""
        self.checksums(index)[:] = checksum(self.region(index))

    def discard(self) -> None:
        """Delete a damaged file, so that the next start makes it again."""
        with suppress(OSError):
            self.path.unlink()

    def _header(self) -> bytes:
        return HEADER.pack(MAGIC, VERSION, zlib.crc32(self._tables.data), self._key)

    def _open(self) -> bool:
        """Map the file, and return whether it exists and what was mapped is intact."""
        if not self.path.exists():
            return False
        with self.path.open("rb") as file:
            header = file.read(HEADER.size)
            file.readinto(self._tables.data)
            if header == self._header() and os.fstat(file.fileno()).st_size == self.offsets[-1]:
                self._map(file.fileno())
                if self._is_intact():
                    self._hold(file.fileno())
                    log.info("The weights come from %s", self.path)
                    return True
        log.warning("%s is damaged, and will be made again", self.path)
        self.path.unlink(missing_ok=True)
        return False

    def _map(self, descriptor: int) -> None:
        self._memory = map_memory(descriptor, self.offsets[self._num_mapped], mmap.ACCESS_READ)

    def _is_intact(self) -> bool:
        """Return whether the mapped regions have their checksums. That brings them into memory."""

        def matches(index: int) -> bool:
            return np.array_equal(checksum(self.region(index)), self.checksums(index))

        with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_CHECK_THREADS), "loader") as executor:
            return all(executor.map(matches, range(self._num_mapped)))

    def _hold(self, descriptor: int) -> None:
        """Keep the file open, and mark it as in use and as recently used."""
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor)
        with suppress(OSError):  # the folder may be read-only
            fcntl.flock(self.descriptor, fcntl.LOCK_SH)
            os.utime(self.descriptor)

    def _claim(self) -> tuple[Path, int] | None:
        """Return a new, locked file under a temporary name, or None once another's has ended."""
        folder = self.path.parent
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self.path.exists():
                return None
            other = next(filter(_is_in_use, folder.glob(f"{self.path.name}.*.part")), None)
            if other is None and not self.path.exists():
                self._make_room()
                path = folder / f"{self.path.name}.{secrets.token_hex(4)}.part"
                descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                os.ftruncate(descriptor, self.offsets[-1])
                return path, descriptor
        if other:
            log.info("Waiting for another process to write %s", self.path)
            with suppress(FileNotFoundError), other.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
        return None

    @contextmanager
    def _writing(self, temporary: Path, descriptor: int) -> Iterator[None]:
        """Map a new file, and give it its own name once the block has ended."""
        log.info("Writing the weights to %s", self.path)
        self._tables.fill(0)
        self.is_new = True
        try:
            if hasattr(os, "posix_fallocate"):  # or a full disk would be a fault in mid-write
                os.posix_fallocate(descriptor, 0, self.offsets[-1])
            self._memory = map_memory(descriptor, self.offsets[-1], mmap.ACCESS_WRITE)
            yield
            os.pwrite(descriptor, self._header() + self._tables.tobytes(), 0)
            self._map(descriptor)
            os.fsync(descriptor)
            with suppress(FileNotFoundError):  # the folder was deleted
                temporary.replace(self.path)
            self._hold(descriptor)
            self._is_intact()
        except BaseException:
            temporary.unlink(missing_ok=True)
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a mapping may outlive the descriptor
            raise
        finally:
            os.close(descriptor)

    def _make_room(self) -> None:
        """Delete abandoned files, and the least recently used until this one fits."""
        statuses = {}
        for path in self.path.parent.iterdir():
            with suppress(FileNotFoundError):
                if FILE_NAME.fullmatch(path.name):
                    statuses[path] = path.stat()
        excess = (
            self.offsets[-1] + sum(status.st_size for status in statuses.values()) - self._max_bytes
        )
        idle = [path for path in statuses if not _is_in_use(path)]
        if excess > sum(statuses[path].st_size for path in idle):
            raise LoadError(
                f"The weights take {self.offsets[-1] / 2**30:,.2f} GiB, which with files in use "
                f"is more than --weight-cache-size, {self._max_bytes / 2**30:g} GiB."
            )
        for path in sorted(
            idle, key=lambda path: (path.suffix != ".part", statuses[path].st_mtime_ns)
        ):
            if path.suffix == ".part" or excess > 0:
                excess -= statuses[path].st_size
                path.unlink(missing_ok=True)


def _is_in_use(path: Path) -> bool:
    """Return whether any process has a lock on a file."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _align(num_bytes: int) -> int:
    return -(-num_bytes // ALIGNMENT) * ALIGNMENT
