"""Compares FP8 checkpoints with the same values dequantised, and tests `treadle convert`."""

import json
import math
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from helpers import PASSAGE, answer, assert_clean_error, edit_json, run
from numpy.testing import assert_array_equal
from op_runner import OpRunner
from safetensors.torch import load_file, save_file
from tiny_models import GEMMA4_E2B, GEMMA4_MOE, save_tiny

from treadle import LLM, LoadError, SamplingParams, TreadleError
from treadle.backends.cpu.backend import CpuBackend
from treadle.convert import writer
from treadle.convert.checkpoint import convert_checkpoint

FP8 = torch.float8_e4m3fn
WIDE = {"hidden_size": 204, "intermediate_size": 267}  # more than one block, with ragged edges


def compressed_tensors(**weights):
    """Return a compressed-tensors quantization_config for FP8, with these weight settings."""
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


# Each format has its quantization_config, its scales' suffix, and the rows and columns that one
# scale covers, where 9999 means all.
FORMATS = {
    "block": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "_scale_inv", (128, 128)),
    "Gaudi's channel": ({"quant_method": "fp8"}, "_scale_inv", (1, 9999)),
    "tensor": (compressed_tensors(strategy="tensor"), "_scale", (9999, 9999)),
    "channel": (compressed_tensors(strategy="channel"), "_scale", (1, 9999)),
    "compressed block": (
        compressed_tensors(strategy="block", block_structure=[32, 64]),
        "_scale",
        (32, 64),
    ),
}


def dequantise(codes, scales, tile):
    """Return FP8 values times their scales, each of which covers `tile` rows and columns."""
    row, column = (
        torch.arange(size) // step for size, step in zip(codes.shape[-2:], tile, strict=True)
    )
    return codes.float() * scales.float()[..., row, :][..., column]


def save_fp8_and_twin(folder, model_type, format_name, **shape):
    """Save an FP8 checkpoint and its dequantised twin in float32, and return both folders.

    The FP8 one keeps its scales in a different shard from its weights.
    """
    settings, suffix, tile = FORMATS[format_name]
    twin = save_tiny(folder / "twin", model_type, **WIDE | shape)
    fp8 = shutil.copytree(twin, folder / "fp8")
    codes, scales = load_file(fp8 / "model.safetensors"), {}
    dequantised = dict(codes)
    for key, weight in codes.items():
        if key.endswith(("_proj.weight", "_mqa.weight", "_linear.weight")):
            grid = [
                math.ceil(size / step) for size, step in zip(weight.shape[-2:], tile, strict=True)
            ]
            scale = ((torch.rand(*weight.shape[:-2], *grid) + 0.5) / 600).bfloat16()
            codes[key] = (weight.float() * 600).clamp(-448, 448).to(FP8)
            dequantised[key] = dequantise(codes[key], scale, tile)
            scales[key + suffix] = (
                scale.flatten(-2) if format_name in ("tensor", "Gaudi's channel") else scale
            )
    save_file(dequantised, twin / "model.safetensors")
    (fp8 / "model.safetensors").unlink()
    shards = {"codes.safetensors": codes, "scales.safetensors": scales}
    for shard, tensors in shards.items():
        save_file(tensors, fp8 / shard)
    index = {"weight_map": {key: shard for shard, tensors in shards.items() for key in tensors}}
    (fp8 / "model.safetensors.index.json").write_text(json.dumps(index))
    edit_json(fp8 / "config.json", quantization_config=settings)
    return fp8, twin


def logprobs_and_answer(model, **options):
    """Load a model, and return its prompt logprobs and greedy completion for PASSAGE."""
    params = SamplingParams(max_tokens=5, prompt_logprobs=0, logprobs=0, temperature=0)
    [output] = LLM(model, arithmetic="float32", **options).generate(PASSAGE, params)
    return output.prompt_logprobs, output.outputs


@pytest.mark.parametrize("num_rows", [1, 3, 254])
def test_every_finite_fp8_value_multiplies_exactly(op_runner, num_rows):
    codes = np.delete(np.arange(256, dtype=np.uint8), [0x7F, 0xFF]).view(ml_dtypes.float8_e4m3fn)
    weights = np.stack([np.roll(codes, shift) for shift in range(254)])
    matrix, identity = op_runner.matrix([weights]), np.eye(num_rows, 254, dtype=np.float32)
    assert op_runner.backend.weight_format(matrix, op_runner) == "float8_e4m3fn"
    actual = op_runner.apply(lambda ops, x: ops.linear(x, matrix), identity)
    assert_array_equal(actual, weights.astype(np.float32).T[:num_rows])


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_fp8_weights_that_hold_nan_are_refused(isa, code):
    with pytest.raises(LoadError, match="holds NaN"):
        OpRunner(CpuBackend()).matrix([np.uint8([[1, 2, code]]).view(ml_dtypes.float8_e4m3fn)])


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("model_type", ["deepseek_v3", "granitemoe"])
def test_fp8_equals_its_dequantised_twin_bit_for_bit(tmp_path, model_type, format_name):
    fp8, twin = save_fp8_and_twin(tmp_path, model_type, format_name)
    assert logprobs_and_answer(fp8) == logprobs_and_answer(twin)
    assert logprobs_and_answer(fp8, max_num_batched_tokens=3) == logprobs_and_answer(twin)
    assert logprobs_and_answer(fp8, quantization="int4") == logprobs_and_answer(
        twin, quantization="int4"
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda scales, key: scales.pop(key), "has no scale for it"),
        (lambda scales, key: scales.update({key: torch.ones(7, 7)}), r"\[7, 7\] do not fit"),
        (lambda scales, key: scales[key].fill_(math.inf), "not all finite"),
    ],
)
def test_bad_scales_give_a_clear_error(tmp_path, damage, message):
    fp8, _ = save_fp8_and_twin(tmp_path, "llama", "block")
    scales = load_file(fp8 / "scales.safetensors")
    damage(scales, "model.layers.1.mlp.up_proj.weight_scale_inv")
    save_file(scales, fp8 / "scales.safetensors")
    with pytest.raises(LoadError, match=message):
        LLM(fp8)


def load_all_tensors(folder):
    """Return the tensors of all the safetensors files in a folder, by name."""
    return {
        name: tensor
        for path in folder.glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


@pytest.mark.parametrize("fp8_max", [448, 240])
@pytest.mark.parametrize("by_block", [True, False])
@pytest.mark.parametrize("source_is_fp8", [False, True])
def test_convert_quantises_the_projections_and_copies_the_rest(
    tmp_path, monkeypatch, source_is_fp8, by_block, fp8_max
):
    monkeypatch.setattr(writer, "MAX_SHARD_BYTES", 300_000)
    fp8, twin = save_fp8_and_twin(tmp_path, "deepseek_v3", "block")
    out = tmp_path / "out"
    convert_checkpoint(str(fp8 if source_is_fp8 else twin), out, by_block, fp8_max, None)
    written, before = load_all_tensors(out), load_all_tensors(twin)
    suffix, tile = ("_scale_inv", (128, 128)) if by_block else ("_scale", (1, 9999))
    after = {}
    for key, weight in before.items():
        if "_proj" in key:
            assert written[key].dtype == FP8
            assert written[key].float().abs().max() == fp8_max
            after[key] = dequantise(written[key], written[key + suffix], tile)
            assert (after[key] - weight).norm() < 0.035 * weight.norm()  # 3 bits of mantissa
        else:
            after[key] = written[key]
            assert torch.equal(after[key], weight)
    assert len(list(out.glob("*.safetensors"))) > 1
    save_file(after, twin / "model.safetensors")
    assert answer(out, arithmetic="float32") == answer(twin, arithmetic="float32")


def test_calibration_matches_what_transformers_sees(tmp_path):
    source, text = save_tiny(tmp_path / "source"), tmp_path / "text.txt"
    text.write_text(PASSAGE, encoding="utf-8-sig", newline="\r\n")
    result = run(
        "convert",
        source,
        tmp_path / "out",
        "--calibration",
        text,
        "--scales=channel",
        "--fp8-max=240",
    )
    assert result.returncode == 0, result.stderr

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    input_amax = {}
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(
                lambda _, x, name=name: input_amax.update({name: x[0].abs().max().item()})
            )
    model(torch.tensor([LLM(source)._frontend.text_prompt(PASSAGE).tokens]))
    written = load_all_tensors(tmp_path / "out")
    stored_amax = {name: written[f"{name}.input_scale"].item() * 240 for name in input_amax}
    assert stored_amax == pytest.approx(input_amax, rel=0.01)
    assert answer(tmp_path / "out")


@pytest.mark.parametrize("calibrates", [False, True])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gemma4_text", GEMMA4_MOE | GEMMA4_E2B),
        ("qwen3_5_moe_text", {}),
        ("lfm2", {"conv_bias": True}),
        ("phi3", {}),
    ],
)
def test_convert_keeps_every_tensor_under_its_name(tmp_path, model_type, settings, calibrates):
    source, out = save_tiny(tmp_path / "source", model_type, **settings), tmp_path / "out"
    before = {
        name.replace("model.", "model.language_model.", 1).replace(
            "language_model.language_model", "language_model"
        ): tensor
        for name, tensor in load_all_tensors(source).items()
    }
    before |= {"model.vision_tower.std_scale": torch.ones(3), "mtp.fc.weight": torch.ones(3, 3)}
    save_file(before, source / "model.safetensors")
    (text := tmp_path / "text.txt").write_text(PASSAGE * 2)
    convert_checkpoint(str(source), out, not calibrates, 448, text if calibrates else None)

    written = load_all_tensors(out)
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    ignored = config["ignore" if calibrates else "ignored_layers"]
    suffix, tile = ("_scale", (1, 9999)) if calibrates else ("_scale_inv", (128, 128))

    def dequantised(name):
        assert (name.replace("weight", "input_scale") in written) == calibrates
        return dequantise(written[name], written[name + suffix], tile)

    after = {}
    for name, tensor in before.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            prefix, _, module = name.rpartition(".")
            parts = [
                dequantised(f"{prefix}.{expert}.{part}_proj.weight")
                for expert in range(len(tensor))
                for part in module.split("_")[:-1]
            ]
            after[name] = torch.cat(parts).reshape(tensor.shape)
        elif written[name].dtype == FP8:
            after[name] = dequantised(name)
        else:
            after[name] = written[name]
            assert torch.equal(written[name], tensor)
            assert tensor.ndim == 1 or name.removesuffix(".weight") in ignored
        assert (after[name] - tensor).norm() < 0.035 * tensor.float().norm()
    save_file(after, source / "model.safetensors")
    assert answer(out, arithmetic="float32") == answer(source, arithmetic="float32")


def test_calibration_says_that_it_leaves_out_an_fp8_mtp_layer(tiny_copy, tmp_path, caplog):
    mtp = {"mtp.fc.weight": torch.ones(3, 3).to(FP8), "mtp.fc.weight_scale": torch.ones(1)}
    save_file(load_all_tensors(tiny_copy) | mtp, tiny_copy / "model.safetensors")
    (text := tmp_path / "text.txt").write_text(PASSAGE)
    convert_checkpoint(str(tiny_copy), out := tmp_path.with_suffix(".out"), False, 448, text)
    assert "multi-token-prediction layer cannot be calibrated" in caplog.text
    assert not load_all_tensors(out).keys() & mtp


def test_convert_refuses_gpt_oss(tmp_path):
    with pytest.raises(TreadleError, match="Serve its published MXFP4"):
        convert_checkpoint(
            str(save_tiny(tmp_path / "source", "gpt_oss")), tmp_path / "out", True, 448, None
        )


def test_an_interrupted_conversion_leaves_nothing(tiny, tmp_path, monkeypatch):
    def interrupt(items, title):
        yield from items[:5]
        assert not list(tmp_path.rglob("config.json"))
        raise KeyboardInterrupt

    monkeypatch.setattr(writer, "track", interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert_checkpoint(str(tiny), tmp_path / "out", True, 448, None)
    assert not list(tmp_path.iterdir())


def test_convert_overwrites_nothing(tiny, tmp_path):
    assert_clean_error(run("convert", tiny, tiny), "inside the source")
    (tmp_path / "notes.txt").touch()
    with pytest.raises(TreadleError, match="already exists"):
        convert_checkpoint(str(tiny), tmp_path, True, 448, None)
