import math
import shutil

import hypothesis
import numpy as np
import pytest
import torch
from helpers import Bench, save_tiny

from treadle.backends.cpu import _kernels
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.torch import buckets, ops
from treadle.models.vision import VisionTower

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=_kernels.instruction_sets())
def isa(request, monkeypatch):
    monkeypatch.setenv("TREADLE_ISA", request.param)
    return request.param


@pytest.fixture
def bench(isa):
    return Bench(CpuBackend(threads=3))


@pytest.fixture
def normal():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.standard_normal(shape, np.float32)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random Llama, not to be changed."""
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def poisoned(monkeypatch):
    """On PyTorch, fills padding with NaN, and the cache's spare page before every pass."""
    embed, encode, counts = ops.TrunkOps.embed, VisionTower.__call__, []

    def embed_with_nan(self, table):
        layers = self._resident.cache.layers
        for stored in (own for layer in layers for own in layer):
            stored[:, -buckets.PAGE :] = math.nan
        padding = self._slots == layers[0][0].shape[1] - buckets.PAGE
        counts.append(padding.sum())
        return embed(self, table).masked_fill(padding[:, None], math.nan)

    def encode_with_nan(self, ops, pixels):
        return encode(
            self,
            ops,
            pixels.masked_fill(ops._padding[:, None], math.nan)
            if torch.is_tensor(pixels)
            else pixels,
        )

    monkeypatch.setattr(ops.TrunkOps, "embed", embed_with_nan)
    monkeypatch.setattr(VisionTower, "__call__", encode_with_nan)
    yield
    assert sum(counts)
