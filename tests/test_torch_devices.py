"""Checks how a device is chosen. Mocks of vendors' modules show our calls to them, and no more."""

import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import TORCH, answer

from treadle import LLM, LoadError
from treadle.backends.torch import devices
from treadle.backends.torch.devices import open_device
from treadle.backends.torch.devices.cpu import Cpu
from treadle.backends.torch.graph_runner import GraphRunner
from treadle.backends.torch.sampling import filtered_weights
from treadle.backends.torch.weight import FP8, DeviceWeight
from treadle.engine.options import EngineOptions
from treadle.selftest import cases, checks

needs_no_accelerator = pytest.mark.skipif(
    torch.accelerator.is_available(), reason="there is an accelerator"
)


@needs_no_accelerator
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("hpu", "Intel Gaudi software"),
        ("npu", "torch_npu"),
        ("xpu", "for XPU"),
        ("cuda", "DEVICES='7'.*driver"),
        ("tpu", "one of auto"),
    ],
)
def test_an_absent_device_is_refused_with_advice(tiny, monkeypatch, name, advice):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    with pytest.raises(LoadError, match=advice):
        LLM(tiny, device=name)


@needs_no_accelerator
def test_auto_says_that_it_takes_the_cpu_kernels(tiny, caplog):
    assert answer(tiny, device="auto") == answer(tiny)
    assert "no accelerator" in caplog.text


def test_what_only_the_cpu_kernels_do_is_refused(tiny):
    with pytest.raises(LoadError, match="--quantization"):
        LLM(tiny, **TORCH, quantization="int8")


def test_the_cpu_kernels_need_no_pytorch_and_a_device_says_so(tiny):
    script = f"""
import sys, treadle
treadle.LLM({str(tiny)!r}).generate("Hi")
assert "torch" not in sys.modules
sys.modules["torch"] = None
treadle.LLM({str(tiny)!r}, device="cuda")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[torch]"' in result.stderr.splitlines()[-1]


def test_another_package_adds_a_device(tiny, tmp_path, monkeypatch, caplog):
    (tmp_path / "loom.py").write_text(
        "from treadle.backends.torch import Device\n"
        "class Loom(Device):\n"
        "    name, install = 'cpu', 'nothing'\n"
        "    card = lambda self: 'Loom 1'\n"
        "    memory = lambda self: (1 << 30, 1 << 30)\n"
    )
    info = tmp_path / "loom-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: loom\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[treadle.devices]\nloom = loom:Loom\ntorn = loom:Torn\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    caplog.set_level("INFO")
    assert answer(tiny, **TORCH | {"device": "loom"})[0].token_ids == answer(tiny)[0].token_ids
    assert "Loom 1" in caplog.text
    with pytest.raises(LoadError, match="torn is broken"):
        open_device("torn")


def mock_vendor(monkeypatch, name, module, product_name):
    """Install a mock as a vendor's `module` and as `torch.NAME`, and return it."""
    vendor = Mock()
    api = getattr(vendor, name)
    api.get_device_name.return_value = product_name
    monkeypatch.setitem(sys.modules, module, vendor)
    monkeypatch.setattr(torch, name, api, raising=False)
    monkeypatch.setenv("PT_HPU_WEIGHT_SHARING", "0")
    return vendor


def vendor_calls_in_two_steps(device, vendor):
    """Run a recordable function twice, and return the names of the calls that the mock got."""
    vendor.reset_mock()
    forward = GraphRunner(device, device.graph_mode).wrap(vendor.forward, recordable=True)
    for _ in range(2):
        forward(torch.ones(1))
    return [name for name, *_ in vendor.mock_calls]


def test_gaudi_chooses_its_graph_mode_and_calls_its_fused_experts(monkeypatch):
    vendor = mock_vendor(monkeypatch, "hpu", "habana_frameworks.torch", "GAUDI2")
    vendor.utils.internal.is_lazy.return_value = False
    assert (open_device("hpu").graph_mode, open_device("hpu").fp8_max) == ("compile", 240)
    vendor.utils.internal.is_lazy.return_value = True
    vendor.hpu.wrap_in_hpu_graph.side_effect = lambda module, **_: module
    device = open_device("auto")
    assert vendor_calls_in_two_steps(device, vendor) == [
        "hpu.wrap_in_hpu_graph",
        *["forward", "core.mark_step"] * 2,
    ]

    monkeypatch.setattr(torch.ops, "hpu", vendor.ops, raising=False)
    matrix = DeviceWeight(
        torch.ones(3, 4, 4).to(FP8),
        torch.bfloat16,
        False,
        "static",
        torch.ones(3, 4, 1),
        torch.ones(3, 1, 1),
    )
    device.mixture(torch.full((2, 4), 999.0), torch.ones(2, 1), torch.zeros(2, 1), matrix, matrix)
    arguments = vendor.ops.mixture_of_experts.call_args.kwargs
    assert arguments["hidden_states"].float().max() == 240
    assert (
        len(arguments["w3"])
        == len(arguments["d_scale_intermediate_hidden_states"])
        == arguments["experts_max"] + 1
        == 3
    )


def test_ascend_captures_then_replays_and_calls_its_fused_filter(monkeypatch):
    vendor = mock_vendor(monkeypatch, "npu", "torch_npu", "Ascend910B3")

    @contextmanager
    def capturing(graph, pool):
        vendor.begin()
        yield
        vendor.end()

    vendor.npu.graph = capturing
    device = open_device("npu")
    assert vendor_calls_in_two_steps(device, vendor) == [
        *("npu.NPUGraph", "forward", "npu.graph_pool_handle", "begin", "forward", "end"),
        "npu.NPUGraph().replay",
    ]
    vendor.npu_top_k_top_p.return_value = torch.tensor([[0, -np.inf, 0]])
    settings = torch.tensor([1, 2, 0.5, 0]).view(4, 1, 1)
    assert filtered_weights(device, torch.zeros(1, 3), *settings, 3).tolist() == [[1, 0, 1]]
    assert [argument.item() for argument in vendor.npu_top_k_top_p.call_args.args[1:]] == [0.5, 2]


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1.04, False)])
def test_the_selftest_notices_fp8_products_that_are_a_little_off(monkeypatch, factor, passes):
    class FakeGpu(Cpu):
        """The CPU posing as a GPU, with FP8 products that are `factor` times the true ones."""

        name = "cuda"

        def __init__(self):
            self.name = "cpu"
            super().__init__()

        def fp8_product(self, codes, scales, matrix):
            exact = (codes.float() @ matrix.values[0].float().T) * scales * matrix.scales[0].T
            return (factor * exact).to(matrix.dtype)

    monkeypatch.setattr(devices, "Cuda", FakeGpu)
    options = EngineOptions(backend="torch", device="cuda", dtype="bfloat16")
    quantising = [case for case in cases.operation_cases() if case.quantises_activations]
    assert {checks.compare_fp8_with_torch_cpu(case, options).passed for case in quantising} == {
        passes
    }
