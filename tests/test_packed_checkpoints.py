"""Tests AWQ, GPTQ, compressed-tensors and FP4 checkpoints, against their weights in float32.

The `compressed-tensors` package writes or reads all but GPTQ's, whose layout is written out here.
"""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from helpers import TORCH, answer, edit_json, score, shared_file
from safetensors.torch import load_file, save_file
from tiny_models import save_tiny
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from treadle import LLM, LoadError
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.weights import TensorSlice, read_floats
from treadle.checkpoint.quantization import Quantization
from treadle.checkpoint.tensors import CheckpointTensors
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.options import EngineOptions

SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "moe_intermediate_size": 256,
    "num_hidden_layers": 2,
}
SHAPE |= {
    "num_attention_heads": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "mlp_only_layers": [0],
}


def round_to_groups(weight, bits, groups, symmetric=False):
    """Return a weight's unsigned codes, and each group's float16 scale and zero."""
    grouped = weight[:, groups.argsort(stable=True)].unflatten(1, (int(groups.max()) + 1, -1))
    low, high = (
        (-grouped.abs().amax(2), grouped.abs().amax(2)) if symmetric else grouped.aminmax(dim=2)
    )
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes.long(), scales, zeros.long()


def pack_words(codes, bits, order=None):
    """Pack the last dimension into 32-bit words, lowest first or in this order."""
    fields = codes.unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << bits * torch.arange(32 // bits)).sum(-1)


def gptq(weight, bits=4, size=128, desc_act=False, version=1, symmetric=False):
    groups = torch.arange(weight.shape[1]) // min(size % 2**24, weight.shape[1])
    groups = groups[torch.randperm(len(groups))] if desc_act else groups
    codes, scales, zeros = round_to_groups(weight, bits, groups, symmetric)
    zeros[0, 0] = zeros[0, 0] * symmetric  # a zero of 0, which in version 1 borrows
    ones = pack_words(torch.ones(32 // bits, dtype=torch.long), bits) * (version == 1)
    tensors = {
        "qweight": pack_words(codes, bits).T.int(),
        "qzeros": (pack_words(zeros.T, bits) - ones).int(),
        "scales": scales.T,
        "g_idx": groups.int(),
        "bias": torch.zeros(len(weight)).half(),  # as AutoGPTQ writes, whatever the model
    }
    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": desc_act}
    settings |= {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    return tensors, (codes - zeros[:, groups]) * scales[:, groups].float(), settings


def awq(weight, size=128):
    codes, scales, zeros = round_to_groups(weight, 4, torch.arange(weight.shape[1]) // size)
    pack = partial(pack_words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    tensors = {"qweight": pack(codes.T).int(), "qzeros": pack(zeros.T).int(), "scales": scales.T}
    converted = AutoAWQConverter(group_size=size).process(
        {f"a.{key}": value for key, value in tensors.items()}
    )
    state = {key.removeprefix("a."): value for key, value in converted.items()}
    state["weight_scale"] = state["weight_scale"].float()
    scheme = preset_name_to_scheme("W4A16_ASYM", ["Linear"])
    scheme.weights.group_size = size
    values = BaseCompressor.get_value_from_registry("pack-quantized").decompress(state, scheme)[
        "weight"
    ]
    return (
        tensors,
        values,
        {"quant_method": "awq", "bits": 4, "group_size": size, "version": "GEMM"},
    )


def compressed(weight, preset, format):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    compressor, arguments = BaseCompressor.get_value_from_registry(format), scheme.weights
    state = {"weight_global_scale": torch.tensor([1024.0])} if "NVFP4" in preset else {}
    grouped = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
    scales, zeros = calculate_qparams(
        *grouped.aminmax(dim=2), arguments, state.get("weight_global_scale")
    )
    is_integer = arguments.type == "int"
    state |= {"weight": weight, "weight_scale": scales.bfloat16() if is_integer else scales}
    state |= {} if arguments.symmetric else {"weight_zero_point": zeros}
    tensors = compressor.compress(state, scheme)
    widened = {"weight_scale": tensors["weight_scale"].float()} if is_integer else {}
    values = compressor.decompress(tensors | widened, scheme)["weight"].float()
    groups = {"group_0": scheme.model_dump(mode="json")}
    return (
        tensors,
        values,
        {"quant_method": "compressed-tensors", "format": format, "config_groups": groups},
    )


def compressed_in_order_of_activations(weight):
    _, _, settings = compressed(weight, "W4A16", "pack-quantized")
    groups = (torch.arange(weight.shape[1]) // 128)[torch.randperm(weight.shape[1])]
    codes, scales, _ = round_to_groups(weight, 4, groups, symmetric=True)
    tensors = {
        "weight_packed": pack_to_int32((codes - 8).to(torch.int8), 4),
        "weight_scale": scales,
    }
    return (
        tensors | {"weight_g_idx": groups.int()},
        (codes - 8) * scales[:, groups].float(),
        settings,
    )


def modelopt_nvfp4(weight):
    tensors, values, _ = compressed(weight, "NVFP4A16", "nvfp4-pack-quantized")
    renamed = {"weight": tensors["weight_packed"], "weight_scale": tensors["weight_scale"]}
    renamed |= {
        "weight_scale_2": 1 / tensors["weight_global_scale"][0],
        "input_scale": torch.tensor(1.0),
    }
    return renamed, values, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def modelopt_fp8(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    tensors = {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(1.0)}
    return tensors, codes.float() * scale, {"quant_method": "modelopt", "quant_algo": "FP8"}


FORMATS = {
    "AWQ": awq,
    "AWQ in groups of 32": partial(awq, size=32),
    "GPTQ": gptq,
    "GPTQ version 2": partial(gptq, version=2, size=64),
    "GPTQ with desc_act": partial(gptq, desc_act=True),
    "GPTQ by channel": partial(gptq, size=-1),
    "GPTQ in 2 bits": partial(gptq, bits=2, size=32),
    "GPTQ in 8 bits": partial(gptq, bits=8, symmetric=True),
    "W4A16": partial(compressed, preset="W4A16", format="pack-quantized"),
    "W4A16 asymmetric": partial(compressed, preset="W4A16_ASYM", format="pack-quantized"),
    "W4A16 with actorder": compressed_in_order_of_activations,
    "W8A16": partial(compressed, preset="W8A16", format="pack-quantized"),
    "W8A8": partial(compressed, preset="W8A8", format="int-quantized"),
    "NVFP4": partial(compressed, preset="NVFP4A16", format="nvfp4-pack-quantized"),
    "MXFP4": partial(compressed, preset="MXFP4A16", format="mxfp4-pack-quantized"),
    "ModelOpt NVFP4": modelopt_nvfp4,
    "ModelOpt FP8": modelopt_fp8,
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Return a checkpoint with a dense layer, and a layer of experts."""
    return save_tiny(tmp_path_factory.mktemp("source"), "qwen3_moe", **SHAPE)


def save_pair(source, folder, quantize):
    """Save a quantised copy of a checkpoint, and a twin with the same values in float32."""
    packed, twin = (shutil.copytree(source, folder / name) for name in ("packed", "twin"))
    floats = {
        name: tensor.float() for name, tensor in load_file(source / "model.safetensors").items()
    }
    stored = {}
    torch.manual_seed(0)
    for name, weight in floats.items():
        if "_proj" not in name or "layers.1.self_attn.k_proj" in name:  # one stays as floats
            stored[name] = weight
            continue
        tensors, floats[name], settings = quantize(weight)
        stored |= {name.removesuffix("weight") + key: value for key, value in tensors.items()}
    for target, tensors in ((packed, stored), (twin, floats)):
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()},
            target / "model.safetensors",
        )
    edit_json(packed / "config.json", quantization_config=settings)
    return packed, twin


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read_exactly_and_stays_small(source, tmp_path, name):
    packed, twin = save_pair(source, tmp_path, FORMATS[name])
    checkpoint, expected = (
        Checkpoint.read(str(packed), EngineOptions()),
        load_file(twin / "model.safetensors"),
    )
    tensors = checkpoint.tensor_source(EngineOptions())
    for part in (
        part for weight in checkpoint.model.weights for part in weight.parts if "_proj" in part.name
    ):
        np.testing.assert_array_equal(read_floats(tensors, part), expected[part.name])
        np.testing.assert_array_equal(
            read_floats(tensors, part.slice_rows(13, 5)), expected[part.name][13:18]
        )
    experts = checkpoint.model.layers[1].mlp.down
    stored = sum(
        tensor.nbytes
        for key, tensor in load_file(packed / "model.safetensors").items()
        if "experts" in key and "down" in key
    )
    assert CpuBackend(arithmetic="auto").weight_bytes(experts, tensors) <= 1.1 * stored
    assert np.median(np.abs(score(packed) - score(twin))) < 0.03


@pytest.mark.parametrize("name", ["AWQ", "GPTQ with desc_act", "NVFP4"])
def test_ranks_and_pytorch_run_them(source, tmp_path, name, caplog):
    packed, twin = save_pair(source, tmp_path, FORMATS[name])
    assert np.median(np.abs(score(packed, tensor_parallel_size=2) - score(twin))) < 0.03
    assert "become floats" not in caplog.text
    assert answer(packed, **TORCH) == answer(twin, **TORCH)


def test_a_layout_that_the_kernels_lack_is_widened_with_a_warning(source, tmp_path, caplog):
    packed, twin = save_pair(source, tmp_path, partial(gptq, bits=8))
    assert answer(packed) == answer(twin)
    assert "Some GPTQ weights have a layout that the kernels lack" in caplog.text


def test_modelopts_own_file_serves_as_the_config(source, tmp_path):
    packed, _ = save_pair(source, tmp_path, modelopt_nvfp4)
    expected = answer(packed)
    edit_json(packed / "config.json", "quantization_config")
    (packed / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert answer(packed) == expected
    (packed / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with pytest.raises(LoadError, match="ModelOpt's W4A8_AWQ is not supported"):
        LLM(packed)


def test_mxfp4_in_blocks_equals_transformers(tmp_path):
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 8, 2, 16), dtype=torch.uint8)
    scales = torch.randint(110, 130, (3, 8, 2), dtype=torch.uint8)
    stacked = {"mlp.experts.down_proj_blocks": blocks, "mlp.experts.down_proj_scales": scales}
    save_file(stacked, tmp_path / "model.safetensors")
    tensors = CheckpointTensors(tmp_path, Quantization())
    experts = [TensorSlice(f"mlp.experts.{i}.down_proj.weight", (8, 64), 0, 8) for i in range(3)]
    actual = np.concatenate([read_floats(tensors, expert) for expert in experts])
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    np.testing.assert_array_equal(actual, expected.flatten(0, 1))


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        ("qzeros", None, "has no .*qzeros"),
        ("scales", torch.ones(5, 256).half(), "does not fit"),
        ("scales", torch.full((2, 256), torch.nan).half(), "scales hold NaN"),
        ("qweight", torch.zeros(24, 256).int(), "not 2, 4 or 8 bits"),
        ("g_idx", torch.zeros(256).int(), "does not put 128 inputs in each group"),
        ("bias", torch.ones(256), "would not use"),
        ("pre_quant_scale", torch.ones(256), "would not use"),
    ],
)
def test_a_damaged_module_is_refused(source, tmp_path, key, tensor, message):
    packed, _ = save_pair(source, tmp_path, gptq)
    tensors = load_file(packed / "model.safetensors") | {
        f"model.layers.0.self_attn.q_proj.{key}": tensor
    }
    save_file(
        {name: value.clone() for name, value in tensors.items() if value is not None},
        packed / "model.safetensors",
    )
    with pytest.raises(LoadError, match=message):
        LLM(packed)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "must be version gemm"),
        ({"quant_method": "gptq", "bits": 3}, "3 bits is not supported"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused(tiny_copy, settings, message):
    edit_json(tiny_copy / "config.json", quantization_config=settings)
    with pytest.raises(LoadError, match=message):
        LLM(tiny_copy)


def test_a_published_awq_config_is_sized_as_4_bits_before_its_download(tmp_path):
    config = json.loads(shared_file("data/configs/Qwen2.5-VL-7B-Instruct-AWQ.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = Checkpoint.read(str(tmp_path), EngineOptions())
    matrix = checkpoint.model.layers[0].mlp.down_proj.matrix
    num_bytes = CpuBackend().weight_bytes(matrix, checkpoint.planning_source(EngineOptions()))
    assert 4 < 8 * num_bytes / matrix.in_features / matrix.out_features < 4.3
