"""Finds a model's files: in a folder, in the Hugging Face cache, or on the hub."""

import re
from pathlib import Path

from treadle.checkpoint.tensors import (
    INDEX_SUFFIX,
    PYTORCH_FILE,
    SAFETENSORS_FILE,
    weight_file_names,
)
from treadle.errors import LoadError

# These are downloaded first: all that a model may need apart from its weights.
METADATA_FILES = [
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
    SAFETENSORS_FILE + INDEX_SUFFIX,
]


class Repository:
    """Finds a model's folder by its path or its name on the hub, and downloads what it lacks.

    Creating one downloads only METADATA_FILES. The weights wait for `download_weights`, so that a
    model that cannot run is refused early. A fully cached model needs no network.
    """

    def __init__(
        self, model: str, revision: str | None = None, cache_dir: str | None = None
    ) -> None:
        self.name = model
        self._revision = revision
        self._cache_dir = cache_dir
        self.folder = Path(model).expanduser()
        self._on_hub = not self.folder.is_dir()
        if not self._on_hub:
            return
        if self.folder.exists():
            raise LoadError(f"{model} is a file. Give the folder that holds config.json.")
        if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model):
            raise LoadError(f"There is no folder {model}, nor is that a name on the hub.")
        cached = self._find_cached_folder()
        if cached and has_tokenizer(cached) and _has_weights(cached):
            self.folder = cached  # starts without the network
            return
        try:
            paths = self._download(METADATA_FILES, revision)
        except LoadError:
            if not cached:
                raise
            paths = [cached / "config.json"]  # offline, and it may be all that is needed
        config_path = next((path for path in paths if path.name == "config.json"), None)
        if config_path is None:
            raise LoadError(f"{model} has no config.json on the hub.")
        self.folder = config_path.parent

    @property
    def has_weights(self) -> bool:
        """Return whether all the weight files are in the folder already."""
        return _has_weights(self.folder)

    def download_weights(self) -> None:
        """Download any missing weight files, from the same commit as the config.

        It takes PyTorch's .bin files only from a repository that lacks its safetensors.
        """
        if not self._on_hub or self.has_weights:
            return
        commit = self.folder.name  # the cache names a snapshot's folder after its commit
        self._download(weight_file_names(self.folder), revision=commit)
        if not self.has_weights:
            self._download([PYTORCH_FILE, PYTORCH_FILE + INDEX_SUFFIX], revision=commit)
            self._download(weight_file_names(self.folder), revision=commit)

    def _find_cached_folder(self) -> Path | None:
        """Return the folder in the Hugging Face cache that has the model's config, if any."""
        from huggingface_hub import try_to_load_from_cache

        try:
            path = try_to_load_from_cache(self.name, "config.json", self._cache_dir, self._revision)
        except ValueError:  # an invalid name, which the download reports
            return None
        return Path(path).parent if isinstance(path, str) else None

    def _download(self, names: list[str], revision: str | None) -> list[Path]:
        """Download those of the named files that the repository has, and return their paths.

        snapshot_download would list the files by commit hash, which some mirrors cannot do.
        """
        from huggingface_hub import list_repo_files

        from treadle.checkpoint.download import download_files

        try:
            present = set(names) & set(list_repo_files(self.name, revision=self._revision))
            return download_files(self.name, sorted(present), revision, self._cache_dir)
        except Exception as error:  # the hub client lets its HTTP library's errors through
            reason = " ".join(str(error).split())
            raise LoadError(
                f"{self.name} is not a folder, and downloading it from the hub failed: {reason}"
            ) from None


def _has_weights(folder: Path) -> bool:
    """Return whether a folder holds its single weight file, or every shard in its index."""
    return all((folder / name).exists() for name in weight_file_names(folder))


def has_tokenizer(folder: Path) -> bool:
    """Return whether a folder holds a tokenizer in either of the formats that Treadle reads."""
    return (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists()
