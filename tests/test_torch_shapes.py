"""Fixed shapes: every bucket traces, and after the warm-up nothing new is compiled."""

import pytest
import torch
import torch._lazy.metrics
import torch._lazy.ts_backend
from helpers import PADDED, TORCH
from test_torch import mixed_traffic
from tiny_models import save_tiny
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode

from treadle import LLM
from treadle.backends.torch import Device, devices
from treadle.backends.torch.devices.cpu import Cpu
from treadle.backends.torch.programs import Programs
from treadle.engine.loading.backend import choose_backend
from treadle.engine.options import EngineOptions
from treadle.selftest import cases, checks

FEW_BUCKETS = {"max_model_len": 256, "max_num_seqs": 2, "max_num_batched_tokens": 64}
TRACED = [
    "qwen2_5_vl",
    "deepseek_v3, FP8 dynamic, masked",
    "deepseek_v3, FP8 static, routed",
    "mistral",
    "qwen2_moe",
]


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe", num_hidden_layers=1)


@pytest.mark.parametrize("name", TRACED)
def test_every_bucket_traces_without_values(monkeypatch, name):
    """FakeTensorMode raises on a shape that depends on data, and on a read by the host."""
    make, traced = Programs.make, []

    def faked(self, function, **kind):
        def trace(*inputs):
            with FakeTensorMode(allow_non_fake_inputs=True) as mode:
                out = function(*map(mode.from_tensor, inputs))
            traced.append(out)
            return torch.utils._pytree.tree_map(
                lambda own: own if own is None else torch.zeros(own.shape, dtype=own.dtype), out
            )

        return make(self, trace, **kind)

    monkeypatch.setattr(Programs, "make", faked)
    monkeypatch.setattr(checks, "LIMITS", checks.BatchLimits(64, 2, 384, cases.WIDTH, cases.VOCAB))
    [case] = [own for own in cases.families() if own.name == name]
    backend = choose_backend(EngineOptions(**PADDED | case.options))
    checks._load(backend, case)
    backend.compile_head(lambda ops, x: ops.linear(x, case.weights[0]), cases.WIDTH)
    if case.vision:
        backend.compile_encoder(case.vision, case.vision.embedding.inputs)
    backend.warm_up(skip=False)
    assert len(traced) >= backend.counters()["compilations"] > 40
    with pytest.raises(torch._subclasses.fake_tensor.DataDependentOutputException):
        backend._programs.make(lambda x: x.sum().item())(torch.ones(2))


def assert_nothing_compiles_after_the_warm_up(model, monkeypatch, device, compilations, **options):
    expected = mixed_traffic(LLM(model, **TORCH))
    monkeypatch.setattr(devices, "Cpu", device)
    llm = LLM(model, **TORCH | FEW_BUCKETS | options)
    warm = compilations()
    assert warm >= llm._engine.stats().counters["compilations"] > 10
    assert mixed_traffic(llm) == expected
    assert compilations() == warm
    assert llm._engine.stats().counters["compilations_after_warmup"] == 0


def test_with_torch_compile(moe, monkeypatch):
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(Cpu, "compiler", counter)
    assert_nothing_compiles_after_the_warm_up(
        moe, monkeypatch, Cpu, lambda: counter.frame_count, graph_mode="compile"
    )


class Lazy(Cpu):
    name, graph_mode = "lazy", "lazy"
    zeros, grouped_product = Device.zeros, Device.grouped_product

    def __init__(self):
        torch._lazy.ts_backend.init()
        self.api = torch.cpu

    def mark_step(self):
        torch._lazy.mark_step()


def test_with_a_lazy_device(moe, monkeypatch):
    assert_nothing_compiles_after_the_warm_up(
        moe, monkeypatch, Lazy, lambda: torch._lazy.metrics.counter_value("UncachedCompile")
    )
