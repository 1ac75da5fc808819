"""Each way of running FP8 on a device, against its arithmetic written plainly in numpy."""

import ml_dtypes
import numpy as np
import pytest
from helpers import PADDED, PASSAGE
from numpy.testing import assert_allclose
from reference import logprob_gaps
from safetensors.torch import load_file
from test_families import TOKENS
from test_fp8 import save_pair
from tiny_models import save_tiny

from treadle import LLM, LoadError
from treadle.backends.torch.backend import TorchBackend
from treadle.backends.torch.devices.cpu import Cpu
from treadle.backends.weights import read_floats
from treadle.convert.checkpoint import convert_checkpoint
from treadle.selftest import cases, checks
from treadle.selftest.tensors import RandomTensors

SOURCE = RandomTensors(fp8=True)


def rounded(values, scales, largest):
    codes = (values.astype(np.float32) / scales).clip(-largest, largest)
    return codes.astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scales


def by_row(values, largest):
    peaks = np.abs(values).max(-1, keepdims=True).astype(np.float32)
    return rounded(values, peaks * np.float32(1 / largest), largest)


@pytest.mark.parametrize("largest", [448, 240])
@pytest.mark.parametrize(("activations", "experts"), cases.FP8_WAYS)
def test_a_mixture_of_experts(monkeypatch, activations, experts, largest):
    monkeypatch.setattr(Cpu, "fp8_max", largest)
    [case] = [
        own for own in cases.operations() if own.name == f"experts, FP8 {activations}, {experts}"
    ]
    table, (router, gate_up, down) = case.weights[0], case.weights[-3:]

    def product(x, parts, sharing):
        weights = np.vstack([read_floats(SOURCE, part) for part in parts])
        if activations == "none":
            return x @ weights.T
        if parts[0].width > 128:  # a row of one block already has one scale
            weights = by_row(weights, largest)
        if activations == "dynamic":
            return by_row(x, largest) @ weights.T
        scale = max(map(SOURCE.input_scale, sharing)) * (1 if largest == 448 else 2)
        return rounded(x, np.float32(scale), largest) @ weights.T

    batch = checks._batch(case, [(0, 60)])
    x = read_floats(SOURCE, table.parts[0])[batch.tokens].astype(np.float64) * 16
    expected = np.zeros_like(x)
    for row, logits in enumerate(x @ read_floats(SOURCE, router.parts[0]).T):
        chosen = np.argsort(-logits)[:2]
        for expert, share in zip(
            chosen, np.exp(logits[chosen]) / np.exp(logits[chosen]).sum(), strict=True
        ):
            gates, ups = np.split(product(x[row], gate_up.experts[expert], gate_up.parts), 2)
            own = down.experts[expert]
            expected[row] += share * product(gates / (1 + np.exp(-gates)) * ups, own, own)

    backend = TorchBackend(Cpu(), dtype="float32", graph_mode="padded", **case.options)
    actual = np.array(checks._load(backend, case)(batch))
    # A value within float32's rounding of a tie between two codes may take the other.
    errors = np.abs(actual - expected).max(1)
    assert np.sort(errors)[-3] < 2e-4
    assert_allclose(actual, expected, atol=0.03)
    assert all(
        own.values.float().abs().max() <= largest for own in backend._weights.matrices.values()
    )


@pytest.mark.parametrize("name", ["block", "tensor", "compressed block"])
@pytest.mark.parametrize("model_type", ["deepseek_v3", "granitemoe"])
def test_without_fp8_activations_a_checkpoint_is_its_dequantised_twin(tmp_path, model_type, name):
    fp8, twin = save_pair(tmp_path, model_type, name)
    assert logprob_gaps(LLM(fp8, **PADDED), twin, TOKENS).mean < 0.0002
    with pytest.raises(LoadError, match="convert --calibration"):
        LLM(fp8, **PADDED, fp8_activations="static")


def test_a_calibrated_checkpoints_scales_are_the_default_where_fp8_is_native(tmp_path, monkeypatch):
    source, target = (
        save_tiny(tmp_path / "source", "granitemoe", num_hidden_layers=1),
        tmp_path / "fp8",
    )
    (tmp_path / "text").write_text(PASSAGE)
    convert_checkpoint(str(source), target, False, 240, tmp_path / "text")
    monkeypatch.setattr(Cpu, "multiplies_fp8", True)
    monkeypatch.setattr(Cpu, "fp8_max", 240)
    runner = LLM(target, **PADDED)._engine.runner
    down = runner.backend._weights.matrices[runner._model.blocks[0].mlp.down]
    stored = load_file(next(target.glob("*.safetensors")))
    prefix = "model.layers.0.block_sparse_moe.output_linear."
    assert down.input_scales.flatten().equal(stored[prefix + "input_scale"])
    assert down.values.float().equal(stored[prefix + "weight"].float())
