"""Loads an embedder or a cross-encoder onto a backend."""

import logging
import re
from dataclasses import fields
from typing import NamedTuple

from treadle.backends.base import BatchLimits, weight_bytes
from treadle.backends.ops import Ops, T
from treadle.backends.weights import Precision, TensorSource, Weight
from treadle.checkpoint.config import Config
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.pooling import (
    PoolingSpec,
    read_embedding_spec,
    read_score_activation,
    read_settings,
)
from treadle.checkpoint.quantization import Quantization
from treadle.checkpoint.sliced import SlicedTensors
from treadle.checkpoint.tensors import CheckpointTensors
from treadle.engine.loading.backend import choose_backend
from treadle.engine.loading.memory import format_bytes
from treadle.engine.loading.weights import load_weights
from treadle.engine.options import EngineOptions, flag
from treadle.engine.pooling import PoolingRunner
from treadle.errors import LoadError
from treadle.layers.encoder import Encoder, dense
from treadle.layers.linear import Linear
from treadle.layers.scope import Scope
from treadle.models import ENCODER_FAMILIES

log = logging.getLogger(__name__)

OPTIONS_THAT_APPLY = (
    *("revision", "download_dir", "hf_overrides", "dtype", "quantization", "arithmetic", "threads"),
    *("max_model_len", "max_num_batched_tokens", "backend", "device", "graph_mode"),
    *("enforce_eager", "skip_warmup", "gpu_memory_utilization"),
)
# These turn a tensor's name in any family's checkpoint into the one that the layers declare.
RENAMES = {
    r"^(bert|roberta|mpnet|model)\.": "",
    r"^(encoder\.layer|layers)\.": "model.layers.",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
}


class EncoderCheckpoint(NamedTuple):
    """Holds an encoder whose small files have been read."""

    repository: Repository
    config: Config
    model: Encoder
    pooling: PoolingSpec
    settings: Config  # sentence-transformers' own, for the whole and for its input together
    max_length: int

    @classmethod
    def read(cls, name: str, options: EngineOptions) -> "EncoderCheckpoint":
        """Find an encoder by its path or hub name. Raises LoadError if an option cannot apply."""
        for field in fields(options):
            if (
                field.name not in OPTIONS_THAT_APPLY
                and getattr(options, field.name) != field.default
            ):
                raise LoadError(f"{flag(field.name)} does not apply to an encoder.")
        repository = Repository(name, options.revision, options.download_dir)
        folder = repository.folder
        config = Config.read(folder / "config.json").with_overrides(options.hf_overrides)
        model = ENCODER_FAMILIES[config.get("model_type", str)](config)
        settings = read_settings(repository)
        if model.is_classifier:
            activation = read_score_activation(config, settings)
            pooling = PoolingSpec((model.classifier_pooling,), activation=activation)
        else:
            num_dimensions = settings.get_non_negative_int("truncate_dim")
            pooling = read_embedding_spec(repository)._replace(num_dimensions=num_dimensions)
        if (options.max_model_len or 0) > model.context_length:
            limit = f"the model's context is {model.context_length:,}"
            raise LoadError(f"--max-model-len is {options.max_model_len:,}, but {limit}.")
        tokenizer_config = Config.read(folder / "tokenizer_config.json", optional=True)
        usual = min(tokenizer_config.get("model_max_length", float, 1e30), model.context_length)
        usual = min(settings.get_positive_int("max_seq_length", int(usual)), model.context_length)
        return cls(repository, config, model, pooling, settings, options.max_model_len or usual)


class _Head:
    """Computes what follows the pooling: a classifier or any dense layers, and then the norm."""

    def __init__(self, model: Encoder, spec: PoolingSpec) -> None:
        self._model, self._spec = model, spec
        self._layers: list[Linear] = []
        self.sources: list[tuple[list[Weight], TensorSource]] = []
        self._width = len(spec.modes) * model.hidden_size
        for folder, config, _ in spec.dense_layers:
            scope, width = Scope(), config.get_positive_int("out_features")
            options = {"bias": config.get_bool("bias", True), "precision": Precision.EXACT}
            self._layers.append(dense(scope, {"linear": width}, self._width, **options))
            source = CheckpointTensors(folder, Quantization.from_config(config))
            self.sources.append((scope.weights, source))
            self._width = width

    def __call__(self, ops: Ops[T], x: T) -> T:
        for layer, (*_, activation) in zip(self._layers, self._spec.dense_layers, strict=True):
            x = ops.activate(layer(ops, x), activation) if activation else layer(ops, x)
        if self._model.is_classifier:
            x = self._model.classify(ops, x)
        if self._spec.normalizes:  # to a length of 1
            x = ops.scale(ops.rms_norm(x, self._width, 1e-24), self._width**-0.5)
        if 0 < (num_kept := self._spec.num_dimensions) < self._width:
            x, _ = ops.split(x, [num_kept, self._width - num_kept])
        return ops.activate(x, self._spec.activation) if self._spec.activation else x


def load_pooling_runner(checkpoint: EncoderCheckpoint, options: EngineOptions) -> PoolingRunner:
    """Download an encoder's weights if need be, load them, and compile its programs."""
    repository, config, model, pooling, _, max_length = checkpoint
    backend, head = choose_backend(options, 0), _Head(model, pooling)
    log.info("Device: %s", backend.describe())
    repository.download_weights()
    tensors = CheckpointTensors(repository.folder, Quantization.from_config(config))
    for old, new in RENAMES.items():
        tensors.stored = {re.sub(old, new, name): item for name, item in tensors.stored.items()}
    tensors.check([part for weight in model.weights for part in weight.parts], ())
    source = SlicedTensors(tensors)
    if (size := weight_bytes(backend, model.weights, source)) > (free := backend.free_memory()):
        problem = (
            f"its weights take {format_bytes(size)}, but only {format_bytes(free)} is available"
        )
        raise LoadError(f"The model is too large for memory: {problem}.")
    load_weights(backend, model.weights, source)
    for dense_layer in head.sources:
        load_weights(backend, *dense_layer)
    max_rows = max(options.max_num_batched_tokens, max_length)
    limits = BatchLimits(max_rows, max_rows, max_length, model.hidden_size, max_patches=max_rows)
    backend.prepare(limits, model.ropes)
    runner = PoolingRunner(backend, model, pooling.modes, head, options.max_num_batched_tokens)
    backend.warm_up(options.skip_warmup)
    return runner
