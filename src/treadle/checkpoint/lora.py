"""Reads LoRA adapters as PEFT saves them, and refuses the variants that compute something else."""

import hashlib
import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.checkpoint.config import Config
from treadle.checkpoint.files import open_binary
from treadle.checkpoint.hub import HubRepository, is_hub_name
from treadle.checkpoint.stored import StoredTensor
from treadle.checkpoint.tensors import canonical_name, read_header
from treadle.errors import LoadError

MAX_ADAPTERS, MAX_RANK = 256, 1024
CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# Any other key of the config must be false or empty, since it may change what the adapter computes.
KNOWN_KEYS = frozenset(
    {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
    | {"bias", "init_lora_weights"}
    # These only chose the modules, which the tensors' names show.
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
    # These describe the training, or belong to a feature that another key turns on.
    | {"auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"}
    | {"inference_mode", "lora_dropout", "eva_config", "megatron_core", "qalora_group_size"}
    | {"enable_lora", "merge_weights", "runtime_config"}
)
# The other ways to initialise an adapter change the base model's weights too.
PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


class LoRAModule(NamedTuple):
    """Locates what an adapter adds to one module's weight: scale * B @ A."""

    lora_a: StoredTensor  # [rank, inputs]
    lora_b: StoredTensor  # [outputs, rank]
    scale: float

    @property
    def rank(self) -> int:
        return self.lora_a.shape[0]

    def read(self, is_b: bool) -> NDArray[np.float32]:
        """Return A, or else scale * B."""
        stored = self.lora_b if is_b else self.lora_a
        values = stored.read(0, stored.size).astype(np.float32).reshape(stored.shape)
        return values * np.float32(self.scale) if is_b else values


class Adapter(NamedTuple):
    """Holds one adapter's modules, by the names of the weights that they add to."""

    name: str
    modules: dict[str, LoRAModule]
    digest: bytes  # of its values and scales

    def error(self, problem: str) -> LoadError:
        """Return a LoadError, for the caller to raise, that names the adapter and the problem."""
        return LoadError(f"The adapter {self.name!r} {problem}.")


def read_adapters(specs: list[str], cache_dir: str | None) -> tuple[Adapter, ...]:
    """Read the adapters that the values of --lora-modules name, downloading any from the hub."""
    if len(specs) > MAX_ADAPTERS:
        raise LoadError(f"--lora-modules takes at most {MAX_ADAPTERS} adapters.")
    locations: dict[str, str] = {}
    for name, location in map(parse_spec, specs):
        if name in locations:
            raise LoadError(f"--lora-modules names {name!r} twice.")
        locations[name] = location
    return tuple(
        _read_adapter(name, _find_folder(location, cache_dir))
        for name, location in locations.items()
    )


def parse_spec(spec: object) -> tuple[str, str]:
    """Return the name and the path in NAME=PATH, or in vLLM's {"name": ..., "path": ...}."""
    try:
        fields = json.loads(spec) if isinstance(spec, str) else spec
    except (ValueError, RecursionError):
        fields = dict(zip(("name", "path"), str(spec).split("=", 1), strict=False))
    match fields:
        case {"name": str(name), "path": str(path)} if name.strip() and path:
            return name, path
    raise LoadError(f"--lora-modules takes NAME=PATH, not {spec!r:.200}.")


def _find_folder(location: str, cache_dir: str | None) -> Path:
    """Return an adapter's folder, given its path or its name on the hub."""
    folder = Path(os.path.expanduser(location))  # noqa: PTH111 (for an unknown user)
    if os.path.isdir(folder):  # noqa: PTH112 (it may be too long)
        return folder
    if os.path.exists(folder) or not is_hub_name(location):  # noqa: PTH110
        raise LoadError(f"{location} is not a folder. Give the one that holds {CONFIG_FILE}.")
    hub = HubRepository(location, None, cache_dir)
    if (cached := hub.cached_folder()) and (cached / CONFIG_FILE).exists() and _weights_in(cached):
        return cached
    weight_files = [name for name in WEIGHT_FILES if name in hub.list_files()]
    if not (paths := hub.download([CONFIG_FILE, *weight_files[:1]])):
        raise LoadError(f"{location} has no {CONFIG_FILE} on the hub.")
    return paths[0].parent


def _weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)


def _read_adapter(name: str, folder: Path) -> Adapter:
    config = Config.read(folder / CONFIG_FILE)
    _check_config(config)
    path = _weights_in(folder) or folder / WEIGHT_FILES[0]
    tensors, modules = read_header(path), {}
    for tensor_name in sorted(tensors):
        if not (match := TENSOR_NAME.fullmatch(tensor_name)):
            raise LoadError(f"{path} has {tensor_name}. Treadle runs only lora_A and lora_B.")
        modules[canonical_name(f"{match[1]}.weight")] = _read_module(match[1], tensors, config)
    if not modules:
        raise LoadError(f"{path} holds no tensors.")
    with open_binary(path) as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(repr([module.scale for module in modules.values()]).encode())
    return Adapter(name, modules, digest.digest())


def _check_config(config: Config) -> None:
    if (kind := config.get("peft_type", str)) != "LORA":
        raise config.error(f"peft_type is {kind!r:.100}, and Treadle runs LORA")
    unsupported = [key for key in config.keys if key not in KNOWN_KEYS]
    if config.get("bias", str, "none") != "none":
        unsupported.append("bias")
    if config.get("init_lora_weights", bool | str, True) not in PLAIN_INITIALISATIONS:
        unsupported.append("init_lora_weights")
    for key in unsupported:
        if value := config.get(key, Any, False):
            raise config.error(
                f"{key} is {value!r:.100}, which Treadle does not implement. "
                "Merge the adapter into its model with PEFT, and serve that"
            )


def _read_module(module: str, tensors: dict[str, StoredTensor], config: Config) -> LoRAModule:
    """Return one module's pair of tensors with their scale, after checking their rank."""
    rank = _setting(module, config, "rank_pattern", config.get_positive_int("r", maximum=MAX_RANK))
    alpha = _setting(module, config, "alpha_pattern", config.get("lora_alpha", float))
    pair = []
    for letter, rank_axis in ("A", 0), ("B", 1):
        name = f"base_model.model.{module}.lora_{letter}.weight"
        if not (tensor := tensors.get(name)):
            raise config.error(f"the weights beside it lack {name}")
        if len(tensor.shape) != 2 or not 0 < tensor.shape[rank_axis] == rank <= MAX_RANK:
            raise config.error(f"its rank is {rank:g}, but {name} is {list(tensor.shape)}")
        if tensor.dtype not in ("F32", "F16", "BF16"):
            raise LoadError(f"{name} in {tensor.path} is {tensor.dtype}, and must be a float.")
        pair.append(tensor)
    scale = alpha / (math.sqrt(rank) if config.get_bool("use_rslora") else rank)
    return LoRAModule(pair[0], pair[1], scale)


def _setting(module: str, config: Config, key: str, default: float) -> float:
    """Return the value of the first regex under `key` that matches the end of a module's name."""
    patterns: dict[str, float] = config.get(key, dict[str, float], {})
    try:
        found = (patterns[text] for text in patterns if re.match(rf"(.*\.)?({text})$", module))
        return next(found, default)
    except re.error as error:
        raise config.error(f"{key} has an invalid regex: {error}") from None
