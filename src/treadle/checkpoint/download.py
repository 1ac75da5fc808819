"""Downloads files from the hub, several at a time, and shows how far they have come."""

from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from treadle import logs, progress

DOWNLOAD_THREADS = 8
REPORT_SECONDS = 10.0  # between lines in a log


class _ByteCounter(tqdm):
    """Stands in for the hub client's progress bar of one file. It draws nothing."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings | {"disable": True})  # type: ignore[no-untyped-call]
        self.num_resumed_bytes: int = settings.get("initial", 0)
        self.num_bytes = 0

    def update(self, n: float | None = 1) -> None:
        self.num_bytes += int(n or 0)

    def update_transfer(self, _: object) -> None:
        """Do nothing. Without this method, Xet would count the file again in a second bar."""

    def set_transfer_postfix_str(self, *_: object, **__: object) -> None:
        """Do nothing. Xet calls it on a bar that has `update_transfer`."""


def download_files(
    repository: str, names: list[str], revision: str | None, cache_dir: str | None
) -> list[Path]:
    """Download those of a repository's named files that the cache lacks, and return all paths.

    A terminal gets the hub client's bars, and a log gets a line every REPORT_SECONDS.
    """
    logs.adopt("huggingface_hub")
    download = partial(hf_hub_download, repository, revision=revision, cache_dir=cache_dir)
    counters: list[_ByteCounter] = []

    class ListedCounter(_ByteCounter):
        """A counter that adds itself to this download's."""

        def __init__(self, **settings: Any) -> None:
            super().__init__(**settings)
            counters.append(self)

    pool = ThreadPoolExecutor(DOWNLOAD_THREADS)
    try:
        total_bytes = 0
        if progress.is_logged():
            plans: Any = pool.map(partial(download, dry_run=True), names)
            total_bytes = sum(plan.file_size or 0 for plan in plans if plan.will_download)
        if not total_bytes:
            return [Path(path) for path in pool.map(download, names)]
        transfer = progress.TransferLog(f"Downloading {repository}", total_bytes)
        futures = [pool.submit(download, name, tqdm_class=ListedCounter) for name in names]
        pending = set(futures)
        while pending:
            transfer.report(
                sum(counter.num_bytes for counter in counters),
                sum(counter.num_resumed_bytes for counter in counters),
            )
            done, pending = wait(pending, REPORT_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()
        transfer.report(total_bytes)
        return [Path(future.result()) for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # a signal must not wait for the files
