"""Joins a model's files to the layers that its config describes."""

import logging
from dataclasses import replace
from typing import NamedTuple

from treadle.backends.weights import SCALE_GROUP, TensorSource
from treadle.checkpoint.config import Config
from treadle.checkpoint.dummy import DummyTensors
from treadle.checkpoint.fp8 import Fp8Config
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.sliced import SlicedTensors
from treadle.checkpoint.tensors import CheckpointTensors
from treadle.engine.options import DTYPE_ALIASES, EngineOptions
from treadle.layers.decoder import Decoder
from treadle.layers.shard import ShardSpec
from treadle.models import build_model

log = logging.getLogger(__name__)

HEAD_NAME = "lm_head.weight"


class Checkpoint(NamedTuple):
    """Holds a model whose config has been read, and whose weights need not be downloaded yet."""

    repository: Repository
    config: Config
    model: Decoder  # not sharded

    @classmethod
    def read(cls, name: str, options: EngineOptions) -> "Checkpoint":
        """Find a model by its folder or hub name, read its config, and build its layers."""
        repository = Repository(name, options.revision, options.download_dir)
        config = Config.read(repository.folder / "config.json").with_overrides(options.hf_overrides)
        return cls(repository, config, build_model(config))

    def model_shard(self, rank: int, options: EngineOptions) -> Decoder:
        """Build one rank's part of the model. Raises LoadError if it cannot be split that way."""
        if options.tensor_parallel_size == 1:
            return self.model
        shard = ShardSpec(rank, options.tensor_parallel_size, options.enable_expert_parallel)
        if options.quantization or Fp8Config.from_config(self.config):
            shard = replace(shard, alignment=SCALE_GROUP)
        return self.model.sharded(shard=shard)

    def with_stored_head(self, options: EngineOptions) -> "Checkpoint":
        """Return a checkpoint whose model uses the files' head, if it is not the embedding's copy.

        As in transformers, that overrides `tie_word_embeddings`. It downloads the weights.
        """
        if options.load_format == "dummy" or self.model.lm_head is not self.model.embedding:
            return self
        tensors, [embedding] = open_tensors(*self), self.model.embedding.parts
        head = replace(embedding, name=HEAD_NAME)
        if head.name not in tensors.stored or tensors.are_equal(embedding, head):
            return self
        log.warning("%s differs from the embedding, so tie_word_embeddings is overruled", head.name)
        return self._replace(model=self.model.sharded(untie_head=True))

    def dummy_source(self, options: EngineOptions) -> TensorSource:
        """Return a source of random weights, in the dtypes that the config implies."""
        is_fp8 = Fp8Config.from_config(self.config) is not None
        return SlicedTensors(
            DummyTensors(DTYPE_ALIASES[options.dtype] or self.config.dtype, is_fp8)
        )

    def tensor_source(self, options: EngineOptions) -> TensorSource:
        """Return the source of weights that `--load-format` names, downloading it if need be."""
        if options.load_format == "dummy":
            return self.dummy_source(options)
        return SlicedTensors(open_tensors(*self))


def open_tensors(repository: Repository, config: Config, model: Decoder) -> CheckpointTensors:
    """Download the weight files if need be, and check their tensors against the model's.

    A tied embedding may be stored under the head's name alone, as in transformers.
    """
    fp8 = Fp8Config.from_config(config)
    repository.download_weights()
    tensors = CheckpointTensors(repository.folder, fp8)
    [embedding], stored = model.embedding.parts, tensors.stored
    if model.lm_head is model.embedding and embedding.name not in stored and HEAD_NAME in stored:
        stored[embedding.name] = stored.pop(HEAD_NAME)
    declared = [part for weight in model.weights for part in weight.parts]
    tensors.check(declared, model.unused_prefixes)
    return tensors
