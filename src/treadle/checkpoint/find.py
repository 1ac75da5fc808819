"""Finds the model that a user names, and tells a Hugging Face checkpoint from a GGUF file."""

import os
from contextlib import suppress
from pathlib import Path

from treadle.checkpoint.gguf.repository import (
    GgufRepository,
    choose_file,
    is_complete,
    match_quant,
    model_file_names,
)
from treadle.checkpoint.hub import HubRepository, Repository, is_hub_name
from treadle.checkpoint.tensors import INDEX_SUFFIX, PYTORCH_FILE, SAFETENSORS_FILE
from treadle.errors import LoadError

CHECKPOINT_FILES = {
    name + suffix for name in (SAFETENSORS_FILE, PYTORCH_FILE) for suffix in ("", INDEX_SUFFIX)
}


def find_model(
    model: str, revision: str | None, cache_dir: str | None, needs_weights: bool = True
) -> Repository | GgufRepository:
    """Open a GGUF file, a folder, or a repository on the hub. It downloads no weights.

    A folder or repository is read as GGUF if its name ends in :QUANT, or if it has no other model.
    """
    place, quant = split_quant(model)
    path = Path(os.path.expanduser(place))  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on too long a name)
        if quant:
            raise LoadError(
                f"{place} is a file, and :{quant} must follow a folder or a repository."
            )
        if path.suffix.lower() != ".gguf" and not _starts_as_gguf(path):
            raise LoadError(
                f"{model} is a file. Give a GGUF file, or the folder that holds config.json."
            )
        return GgufRepository(model, str(path))
    if os.path.isdir(path):  # noqa: PTH112
        if quant or _is_gguf_only(_list_folder(path), needs_weights):
            name = choose_file(model_file_names(_list_folder(path)), quant, place)
            return GgufRepository(model, str(path / name))
    elif place.lower().endswith(".gguf") and (path.parent.exists() or not is_hub_name(place)):
        raise LoadError(f"There is no file {place}.")  # a repository's name may end so too
    elif is_hub_name(place):
        hub = HubRepository(place, revision, cache_dir)
        if repository := _find_gguf_on_hub(model, hub, quant, needs_weights):
            return repository
    return Repository(model, revision, cache_dir)


def split_quant(model: str) -> tuple[str, str | None]:
    """Return a model's name without any :QUANT at its end, and that QUANT."""
    place, colon, quant = model.rpartition(":")
    is_path = os.path.exists(os.path.expanduser(model))  # noqa: PTH110, PTH111
    return (place, quant) if colon and place and quant and not is_path else (model, None)


def _find_gguf_on_hub(
    model: str, hub: HubRepository, quant: str | None, needs_weights: bool
) -> GgufRepository | None:
    """Return a repository's GGUF model, from the cache if it can, or None for another kind."""
    folder = hub.cached_folder()
    cached_files = _list_folder(folder) if folder else set()
    if not quant and _has_checkpoint(cached_files, needs_weights):
        return None
    cached = [
        name for name in model_file_names(cached_files) if folder and is_complete(folder / name)
    ]
    if folder and quant and (name := match_quant(cached, quant)):
        return GgufRepository(model, str(folder / name))
    try:
        files = hub.list_files()
    except LoadError:
        if folder and cached and not quant:  # offline
            return GgufRepository(model, str(folder / choose_file(cached, None, hub.name)))
        if quant or not cached_files:
            raise
        return None
    if not (quant or _is_gguf_only(files, needs_weights)):
        return None
    name = choose_file(model_file_names(files), quant, hub.name)
    if folder and name in cached:
        return GgufRepository(model, str(folder / name))
    return GgufRepository(model, name, hub)


def _list_folder(folder: Path) -> set[str]:
    """Return the names in a folder, and those of GGUF files one level down, as split ones are."""
    return {
        str(path.relative_to(folder))
        for pattern in ("*", "*/*.gguf")
        for path in folder.glob(pattern)
    }


def _has_checkpoint(names: set[str], needs_weights: bool) -> bool:
    return "config.json" in names and (not needs_weights or bool(names & CHECKPOINT_FILES))


def _is_gguf_only(names: set[str], needs_weights: bool) -> bool:
    return bool(model_file_names(names)) and not _has_checkpoint(names, needs_weights)


def _starts_as_gguf(path: Path) -> bool:
    """Return whether a file has GGUF's magic, as the nameless ones in Ollama's store do."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"GGUF"
    return False
