"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from treadle.checkpoint.tensors import INDEX, PICKLE, SAFETENSORS, shard_names
from treadle.errors import LoadError

DOWNLOAD_THREADS = 8
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tokenizer.model",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    SAFETENSORS + INDEX,
]


class Repository:
    """A model's folder. Weights download last, so a model that cannot run is refused early."""

    def __init__(self, model: str, revision: str | None = None, cache: str | None = None) -> None:
        self.name, self._revision, self._cache = model, revision, cache
        self.folder = Path(model).expanduser()
        self._on_hub = not self.folder.is_dir()
        if not self._on_hub:
            return
        if self.folder.exists():
            raise LoadError(f"{model} is a file. Give the folder that holds config.json.")
        if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model):
            raise LoadError(f"There is no folder {model}, nor is that a name on the hub.")
        cached = self._cached()
        if cached and has_tokenizer(cached) and _has_weights(cached):
            self.folder = cached  # starts without the network
            return
        try:
            paths = self._download(SMALL_FILES, revision)
        except LoadError:
            if not cached:
                raise
            paths = [cached / "config.json"]  # offline, and it may be all that is needed
        if not paths:
            raise LoadError(f"{model} has no config.json on the hub.")
        self.folder = paths[0].parent

    @property
    def has_weights(self) -> bool:
        return _has_weights(self.folder)

    def download_weights(self) -> None:
        """Takes pickles only from a repository that has no safetensors."""
        if not self._on_hub or self.has_weights:
            return
        self._download(shard_names(self.folder), revision=self.folder.name)
        if not self.has_weights:
            self._download([PICKLE, PICKLE + INDEX], revision=self.folder.name)
            self._download(shard_names(self.folder), revision=self.folder.name)

    def _cached(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        try:
            config = try_to_load_from_cache(self.name, "config.json", self._cache, self._revision)
        except ValueError:  # an invalid name, which the download reports
            return None
        return Path(config).parent if isinstance(config, str) else None

    def _download(self, names: list[str], revision: str | None) -> list[Path]:
        """Download those of the named files that the repository has, and return their paths.

        snapshot_download would list the files by commit hash, which some mirrors cannot do.
        """
        from huggingface_hub import hf_hub_download, list_repo_files

        download = partial(hf_hub_download, self.name, revision=revision, cache_dir=self._cache)
        try:
            present = list_repo_files(self.name, revision=self._revision)
            with ThreadPoolExecutor(DOWNLOAD_THREADS) as pool:
                return [Path(path) for path in pool.map(download, set(names) & set(present))]
        except Exception as error:  # the hub client lets its HTTP library's errors through
            reason = " ".join(str(error).split())
            raise LoadError(
                f"{self.name} is not a folder, and downloading it from the hub failed: {reason}"
            ) from None


def _has_weights(folder: Path) -> bool:
    return all((folder / name).exists() for name in shard_names(folder))


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists()
