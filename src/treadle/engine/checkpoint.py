"""A model as the engine loads it: its files, its layers, and where their values come from."""

from dataclasses import replace
from typing import NamedTuple

from treadle.backends.weights import SCALE_GROUP, TensorSource
from treadle.checkpoint.config import Config
from treadle.checkpoint.dummy import DummyTensors
from treadle.checkpoint.fp8 import Fp8
from treadle.checkpoint.hub import Repository
from treadle.checkpoint.sliced import SlicedTensors
from treadle.checkpoint.tensors import Tensors
from treadle.engine.options import DTYPES, EngineOptions
from treadle.models import build_model
from treadle.models.decoder import Decoder
from treadle.models.share import Share


class Checkpoint(NamedTuple):
    """A model whose small files have been read."""

    repository: Repository
    config: Config
    model: Decoder  # whole

    @classmethod
    def read(cls, name: str, options: EngineOptions) -> "Checkpoint":
        repository = Repository(name, options.revision, options.download_dir)
        config = Config.read(repository.folder / "config.json").overridden(options.hf_overrides)
        return cls(repository, config, build_model(config))

    def part(self, rank: int, options: EngineOptions) -> Decoder:
        if options.tensor_parallel_size == 1:
            return self.model
        grouped = options.quantization or Fp8.from_config(self.config)
        share = Share(rank, options.tensor_parallel_size, options.enable_expert_parallel)
        return self.model.divided(share=replace(share, unit=SCALE_GROUP) if grouped else share)

    def dummy(self, options: EngineOptions) -> TensorSource:
        is_fp8 = Fp8.from_config(self.config) is not None
        return SlicedTensors(DummyTensors(DTYPES[options.dtype] or self.config.dtype, is_fp8))

    def source(self, options: EngineOptions) -> TensorSource:
        if options.load_format == "dummy":
            return self.dummy(options)
        return SlicedTensors(open_tensors(*self))


def open_tensors(repository: Repository, config: Config, model: Decoder) -> Tensors:
    fp8 = Fp8.from_config(config)
    repository.download_weights()
    tensors = Tensors(repository.folder, fp8)
    tensors.check([part for weight in model.weights for part in weight.parts], model.spare_prefixes)
    return tensors
