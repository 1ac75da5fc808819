import shutil

import hypothesis
import numpy as np
import pytest
from helpers import Bench, save_tiny

from treadle.backends.cpu import _kernels
from treadle.backends.cpu.backend import CpuBackend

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
