"""Writes a batch's output file, which is also the only record of how far the batch has come."""

import fcntl
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedRandom
from pathlib import Path

import msgspec

from treadle.batch.input_file import ID_PREFIX
from treadle.errors import TreadleError

LINE_START = f'{{"id":"{ID_PREFIX}'.encode()
WAYS_OUT = "Name another output file, or give --overwrite."


class Response(msgspec.Struct):
    """Holds a route's reply to one request."""

    status_code: int
    request_id: str
    body: msgspec.Raw


class Failure(msgspec.Struct):
    """Says why a line has no answer."""

    code: str
    message: str
    line: int


class Result(msgspec.Struct):
    """One line of the output file. Its `response` is None if the request was never sent."""

    id: str
    custom_id: str | None
    response: Response | None
    error: Failure | None


class OutputFile:
    """An output file, which this process alone may write until `cleanup` is closed.

    Results are appended as they come, and any other change replaces the whole file at once. So a
    crash can at worst tear the last line.
    """

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        self.offsets: dict[str, int] = {}  # of each result, by its id
        self._name, self._path = path, path.resolve()
        self._cleanup = cleanup
        if path.exists() and not path.is_file():
            raise TreadleError(f"{path} must be a regular file, so that a run can resume.")
        with self._writing():
            self._file = self._open_locked(self._path)

    def find_answers(self, ids: Collection[str]) -> None:
        """Note the answers of an earlier run, but not its failures or a torn last line.

        Raises TreadleError if the file holds anything else, or an answer that is not among `ids`.
        """
        with self._writing():
            self._file.seek(offset := 0)
            for number, text in enumerate(self._file, 1):
                start = text.rstrip(b"\0")[: len(LINE_START)]  # a power cut can leave zeros
                is_torn = not text.endswith(b"\n") and LINE_START.startswith(start)
                if not (is_torn or text.isspace()):
                    result = self._decode(number, text)
                    if not result.error and result.id not in ids:
                        raise TreadleError(
                            f"Line {number} of {self._name} answers {result.custom_id!r:.200}, but "
                            "that request has changed or gone since, or the model is another. "
                            f"Remove that line to go on. {WAYS_OUT}"
                        )
                    if not result.error:
                        self.offsets[result.id] = offset
                offset += len(text)

    def append(self, result: Result) -> None:
        """Add a result, and hand it to the system at once."""
        with self._writing():
            self.offsets[result.id] = self._file.seek(0, os.SEEK_END)
            self._file.write(msgspec.json.encode(result) + b"\n")
            self._file.flush()

    def rewrite(self, ids: Iterable[str]) -> None:
        """Replace the file with one that holds only those of these results that it has, in turn."""
        temporary = self._path.with_name(f".{self._path.name}.tmp")
        offsets = {}
        with self._writing():
            new_file = self._open_locked(temporary)
            new_file.truncate(0)
            new_file.seek(0)
            shutil.copymode(self._path, temporary)
            for id in filter(self.offsets.__contains__, ids):
                offsets[id] = new_file.tell()
                self._file.seek(self.offsets[id])
                new_file.write(self._file.readline().rstrip() + b"\n")
            new_file.flush()
            os.fsync(new_file.fileno())
            temporary.replace(self._path)
            self._file.close()
        self._file, self.offsets = new_file, offsets

    def _decode(self, number: int, text: bytes) -> Result:
        """Parse a line that an earlier run wrote, or raise TreadleError if none did."""
        try:
            result = msgspec.json.decode(text, type=Result)
            if result.id.startswith(ID_PREFIX):
                return result
        except (ValueError, RecursionError):
            pass
        raise TreadleError(f"Line {number} of {self._name} is no result of run-batch. {WAYS_OUT}")

    def _open_locked(self, path: Path) -> BufferedRandom:
        """Open or create a file, or raise BlockingIOError if another run has it."""
        file = path.open("a+b")
        self._cleanup.callback(file.raw.close)  # with no flush, which would retry a failed write
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise BlockingIOError
        return file

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise TreadleError(f"Another run is writing {self._name}.") from None
        except OSError as error:
            raise TreadleError(f"Cannot write {self._name}: {error.strerror}.") from None
