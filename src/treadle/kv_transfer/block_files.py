"""Stores KV blocks in a folder, one to a file. Any number of servers and models may share it.

A file's name is the SHA-256 of the format's version, the engine's fingerprint and the block's hash.
It holds MAGIC, the version, a CRC-32 of that name and the block, and then the block. So a file that
is cut off, damaged, misplaced or of another version is never taken for a block.
"""

import hashlib
import json
import os
import re
import struct
import tempfile
import time
import zlib
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from treadle.backends.base import KVBlocks
from treadle.errors import LoadError

MAGIC, VERSION = b"TREADLKV", 1
HEADER = struct.Struct("<8sII")
BLOCK_FILE_NAME = re.compile(r"[0-9a-f]{64}\.kv(\.\w+\.part)?")  # nothing else is ever deleted
# This part of the size limit is freed by each eviction, and written before the next one.
HEADROOM_FRACTION = 0.1
NUM_READ_THREADS = 4  # for all prompts: page faults, copies and checksums all run outside the GIL


class _BlockFile(NamedTuple):
    """Describes a file in the folder. Such records sort with the least recently used first."""

    used_time: int
    num_bytes: int
    path: str


class BlockFiles:
    """A folder of KV blocks, found by their hashes. The least recently used go to fit `max_bytes`.

    Any thread may read, and one may write.
    """

    def __init__(self, folder: Path, max_bytes: int, fingerprint: dict[str, str]) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._name_salt = json.dumps([VERSION, fingerprint], sort_keys=True).encode()
        self._bytes_until_eviction = 0.0
        self._readers = ThreadPoolExecutor(NUM_READ_THREADS, "kv-read")
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            self._evict()
        except OSError as error:
            raise LoadError(f"Cannot keep prompts in {folder}: {error.strerror}.") from None

    def max_blocks(self, block_bytes: int) -> int:
        """Return how many blocks of this size the folder can hold without any being evicted."""
        return int(self._max_bytes * (1 - HEADROOM_FRACTION)) // (HEADER.size + block_bytes)

    def contains(self, block_hash: bytes) -> bool:
        """Return whether a block has a readable file. Its contents are not checked."""
        return os.access(self._path(block_hash), os.R_OK)

    def read(self, block_hashes: list[bytes], blocks: KVBlocks) -> int:
        """Read these blocks' files into `blocks`, and return how many precede the first bad one.

        All the bad files are deleted, so that one recomputation writes them all again.
        """
        paths = [self._path(block_hash) for block_hash in block_hashes]

        def read_range(start: int, end: int) -> list[bool]:
            """Read one thread's part of the files, and return which of them are valid."""
            for path in paths[start:end]:
                _prefetch(path)
            return list(map(_read_block, paths[start:end], blocks[start:end]))

        bounds = [len(paths) * index // NUM_READ_THREADS for index in range(NUM_READ_THREADS + 1)]
        is_valid = list(chain.from_iterable(self._readers.map(read_range, bounds, bounds[1:])))
        return len(paths) if all(is_valid) else is_valid.index(False)

    def write(self, block_hash: bytes, block: KVBlocks) -> None:
        """Write one block's file atomically, evicting others if need be. Raises OSError.

        It does not sync: after a power cut, the checksum shows which files are damaged.
        """
        path, data = self._path(block_hash), block.reshape(-1).data
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # it may have been deleted
        if self._bytes_until_eviction < len(data):
            self._evict(HEADER.size + len(data))
        self._bytes_until_eviction -= HEADER.size + len(data)
        fd, temporary_path = tempfile.mkstemp(".part", f"{path.name}.", self._folder)
        try:
            with os.fdopen(fd, "wb") as file:
                file.writelines([_pack_header(path, data), data])
            Path(temporary_path).replace(path)
        finally:
            Path(temporary_path).unlink(missing_ok=True)

    def touch(self, block_hash: bytes) -> None:
        """Mark a block as the most recently used, if it has a file."""
        now = time.time_ns()  # the file system's own clock can be milliseconds coarse
        with suppress(OSError):
            os.utime(self._path(block_hash), ns=(now, now))

    def make_room(self, spared: list[bytes]) -> bool:
        """Delete the least recently used tenth of the files, and return whether there were any."""
        files = self._list_files(spared={self._path(block_hash).name for block_hash in spared})
        return _delete_oldest(files, sum(file.num_bytes for file in files) * HEADROOM_FRACTION)

    def _evict(self, min_bytes: int = 0) -> None:
        """Delete the least recently used block files, until the limit's headroom is free."""
        files, headroom = self._list_files(), max(self._max_bytes * HEADROOM_FRACTION, min_bytes)
        _delete_oldest(files, sum(file.num_bytes for file in files) + headroom - self._max_bytes)
        self._bytes_until_eviction = headroom

    def _list_files(self, spared: Container[str] = ()) -> list[_BlockFile]:
        """Return the folder's block files, whoever wrote them, except those with these names."""
        files = []
        for entry in os.scandir(self._folder):
            with suppress(OSError):  # another server has deleted it
                if BLOCK_FILE_NAME.fullmatch(entry.name) and entry.name not in spared:
                    status = entry.stat()
                    files.append(_BlockFile(status.st_mtime_ns, status.st_size, entry.path))
        return files

    def _path(self, block_hash: bytes) -> Path:
        """Return the path of a block's file, whose name also depends on the fingerprint."""
        return self._folder / f"{hashlib.sha256(self._name_salt + block_hash).hexdigest()}.kv"


def _delete_oldest(files: list[_BlockFile], num_bytes: float) -> bool:
    """Delete this many bytes of files, least recently used first. Return whether any went."""
    any_deleted = False
    for file in sorted(files):
        if num_bytes <= 0:
            break
        with suppress(OSError):  # one that cannot be deleted frees nothing
            Path(file.path).unlink(missing_ok=True)
            num_bytes, any_deleted = num_bytes - file.num_bytes, True
    return any_deleted


def _prefetch(path: Path) -> None:
    """Ask the operating system to start reading a file into its page cache."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def _read_block(path: Path, block: KVBlocks) -> bool:
    """Read a file into `block`, and return whether it is intact and belongs to this user.

    If it is not, it is deleted.
    """
    data = block.reshape(-1).data
    with suppress(OSError), path.open("rb") as file:
        header = file.read(HEADER.size)
        num_bytes = file.readinto(data)
        is_same_user = os.fstat(file.fileno()).st_uid == os.geteuid()
        if is_same_user and num_bytes == len(data) and header == _pack_header(path, data):
            return True
    with suppress(OSError):
        path.unlink()
    return False


def _pack_header(path: Path, data: memoryview) -> bytes:
    """Return the header of a block's file, with a checksum of the file's name and the block."""
    return HEADER.pack(MAGIC, VERSION, zlib.crc32(data, zlib.crc32(path.name.encode())))
