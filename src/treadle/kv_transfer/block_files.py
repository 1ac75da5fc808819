"""A folder of KV blocks, one to a file. Any number of servers and models may share it.

A file's name is the SHA-256 of the format's version, the engine's fingerprint and the block's key.
It holds MAGIC, the version, a CRC-32 of that name and the block, and then the block. So a file that
is cut off, damaged, misplaced or of another version is never taken for a block.
"""

import hashlib
import json
import os
import re
import struct
import tempfile
import threading
import time
import zlib
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from treadle.backends.base import KVBlocks
from treadle.errors import LoadError

MAGIC, VERSION = b"TREADLKV", 1
HEADER = struct.Struct("<8sII")
OURS = re.compile(r"[0-9a-f]{64}\.kv(\.\w+\.part)?")  # nothing else is ever deleted
SLACK = 0.1  # of the limit: what is freed at a time, and written between two looks at the folder
READERS = 4  # threads for one prompt: page faults, copies and checksums all run outside the GIL


class BlockFiles:
    """Any thread may read, and one may write."""

    def __init__(self, folder: Path, most_bytes: int, fingerprint: dict[str, str]) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._salt = json.dumps([VERSION, fingerprint], sort_keys=True).encode()
        self._room = 0.0
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            self._trim()
        except OSError as error:
            raise LoadError(f"Cannot keep prompts in {folder}: {error.strerror}.") from None

    def capacity(self, block_bytes: int) -> int:
        return int(self._most_bytes * (1 - SLACK)) // (HEADER.size + block_bytes)

    def has(self, key: bytes) -> bool:
        return os.access(self._path(key), os.R_OK)

    def read(self, keys: list[bytes], blocks: KVBlocks) -> int:
        """Returns how many are good, from the first on. All the files that are not are removed,
        so that one recomputation writes them again."""
        paths, good = [self._path(key) for key in keys], [False] * len(keys)

        def read_run(start: int, end: int) -> None:
            for path in paths[start:end]:
                _prefetch(path)
            good[start:end] = map(_read, paths[start:end], blocks[start:end])

        runs = pairwise(sorted({len(keys) * index // READERS for index in range(READERS + 1)}))
        threads = [threading.Thread(target=read_run, args=run, daemon=True) for run in runs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [*good, False].index(False)

    def write(self, key: bytes, block: KVBlocks) -> None:
        """Without a sync: after a power cut, the checksum tells."""
        path, data = self._path(key), block.reshape(-1).data
        self._folder.mkdir(0o700, parents=True, exist_ok=True)  # it may have been deleted
        if self._room < len(data):
            self._trim()
        self._room -= HEADER.size + len(data)
        number, partial = tempfile.mkstemp(".part", f"{path.name}.", self._folder)
        try:
            with os.fdopen(number, "wb") as file:
                file.writelines([_header(path, data), data])
            Path(partial).replace(path)
        finally:
            Path(partial).unlink(missing_ok=True)

    def touch(self, key: bytes) -> None:
        """Makes it the last to be removed. The system's own times can be milliseconds coarse."""
        with suppress(OSError):
            os.utime(self._path(key), ns=(time.time_ns(),) * 2)

    def _trim(self) -> None:
        files = []
        for entry in os.scandir(self._folder):
            with suppress(OSError):
                if OURS.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if total <= self._most_bytes * (1 - SLACK):
                break
            with suppress(OSError):
                Path(path).unlink()
            total -= size
        self._room = self._most_bytes * SLACK

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{hashlib.sha256(self._salt + key).hexdigest()}.kv"


def _prefetch(path: Path) -> None:
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError), path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def _read(path: Path, block: KVBlocks) -> bool:
    data = block.reshape(-1).data
    with suppress(OSError), path.open("rb") as file:
        header, count = file.read(HEADER.size), file.readinto(data)
        is_ours = os.fstat(file.fileno()).st_uid == os.geteuid()
        if is_ours and count == len(data) and header == _header(path, data):
            return True
    with suppress(OSError):
        path.unlink()
    return False


def _header(path: Path, data: memoryview) -> bytes:
    return HEADER.pack(MAGIC, VERSION, zlib.crc32(data, zlib.crc32(path.name.encode())))
