"""Checks each way of running FP8 on a device, against its arithmetic written plainly in numpy."""

import ml_dtypes
import numpy as np
import pytest
from helpers import PADDED, PASSAGE
from numpy.testing import assert_allclose
from reference import logprob_gaps
from safetensors.torch import load_file
from test_families import TOKENS
from test_fp8 import save_fp8_and_twin
from tiny_models import save_tiny

from treadle import LLM, LoadError
from treadle.backends.torch.backend import TorchBackend
from treadle.backends.torch.devices.cpu import Cpu
from treadle.backends.weights import read_floats
from treadle.convert.checkpoint import convert_checkpoint
from treadle.selftest import cases, checks
from treadle.selftest.tensors import RandomTensors

SOURCE = RandomTensors(fp8=True)


def round_to_fp8(values, scales, fp8_max):
    """Return the values as they are after quantising to FP8 under these scales, and back."""
    codes = (values.astype(np.float32) / scales).clip(-fp8_max, fp8_max)
    return codes.astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scales


def round_to_fp8_by_row(values, fp8_max):
    """Round values to FP8, with each row's largest magnitude scaled to `fp8_max`."""
    peaks = np.abs(values).max(-1, keepdims=True).astype(np.float32)
    return round_to_fp8(values, peaks * np.float32(1 / fp8_max), fp8_max)


@pytest.mark.parametrize("fp8_max", [448, 240])
@pytest.mark.parametrize(("activations", "experts"), cases.FP8_MODES)
def test_fp8_experts_match_the_same_rounding_in_numpy(monkeypatch, activations, experts, fp8_max):
    monkeypatch.setattr(Cpu, "fp8_max", fp8_max)
    [case] = [
        case
        for case in cases.operation_cases()
        if case.name == f"experts, FP8 {activations}, {experts}"
    ]
    table = case.weights[0]
    router, gate_up, down = case.weights[-3:]

    def linear(x, parts, parts_sharing_scale):
        """Multiply x by the stacked parts, rounding both as this FP8 mode does."""
        weights = np.vstack([read_floats(SOURCE, part) for part in parts])
        if activations == "none":
            return x @ weights.T
        if parts[0].width > 128:  # a row of one block already has one scale
            weights = round_to_fp8_by_row(weights, fp8_max)
        if activations == "dynamic":
            return round_to_fp8_by_row(x, fp8_max) @ weights.T
        scale = max(map(SOURCE.input_scale, parts_sharing_scale)) * (1 if fp8_max == 448 else 2)
        return round_to_fp8(x, np.float32(scale), fp8_max) @ weights.T

    batch = checks.make_batch(case, [(0, 60)])
    x = read_floats(SOURCE, table.parts[0])[batch.tokens].astype(np.float64) * 16
    expected = np.zeros_like(x)
    for row, logits in enumerate(x @ read_floats(SOURCE, router.parts[0]).T):
        chosen = np.argsort(-logits)[:2]
        for expert, share in zip(
            chosen, np.exp(logits[chosen]) / np.exp(logits[chosen]).sum(), strict=True
        ):
            gates, ups = np.split(linear(x[row], gate_up.experts[expert], gate_up.parts), 2)
            down_parts = down.experts[expert]
            expected[row] += share * linear(
                gates / (1 + np.exp(-gates)) * ups, down_parts, down_parts
            )

    backend = TorchBackend(Cpu(), dtype="float32", graph_mode="padded", **case.options)
    actual = np.array(checks.load_case(backend, case)(batch))
    # A value within float32's rounding of a tie between two codes may take the other.
    errors = np.abs(actual - expected).max(1)
    assert np.sort(errors)[-3] < 2e-4
    assert_allclose(actual, expected, atol=0.03)
    assert all(
        matrix.values.float().abs().max() <= fp8_max
        for matrix in backend._weights.matrices.values()
    )


@pytest.mark.parametrize("name", ["block", "tensor", "compressed block"])
@pytest.mark.parametrize("model_type", ["deepseek_v3", "granitemoe"])
def test_without_fp8_activations_a_checkpoint_is_its_dequantised_twin(tmp_path, model_type, name):
    fp8, twin = save_fp8_and_twin(tmp_path, model_type, name)
    gaps = logprob_gaps(LLM(fp8, **PADDED), twin, TOKENS)
    assert gaps.mean < 0.0002
    assert gaps.max < 0.001
    assert gaps.greedy_margin < 0.001
    with pytest.raises(LoadError, match="convert --calibration"):
        LLM(fp8, **PADDED, fp8_activations="static")


def test_a_calibrated_checkpoints_scales_are_the_default_where_fp8_is_native(tmp_path, monkeypatch):
    source = save_tiny(tmp_path / "source", "granitemoe", num_hidden_layers=1)
    target = tmp_path / "fp8"
    (tmp_path / "text").write_text(PASSAGE)
    convert_checkpoint(str(source), target, False, 240, tmp_path / "text")
    monkeypatch.setattr(Cpu, "multiplies_fp8", True)
    monkeypatch.setattr(Cpu, "fp8_max", 240)
    runner = LLM(target, **PADDED)._engine.runner
    down = runner.backend._weights.matrices[runner._model.layers[0].mlp.down]
    stored = load_file(next(target.glob("*.safetensors")))
    prefix = "model.layers.0.block_sparse_moe.output_linear."
    assert down.input_scales.flatten().equal(stored[prefix + "input_scale"])
    assert down.values.float().equal(stored[prefix + "weight"].float())
