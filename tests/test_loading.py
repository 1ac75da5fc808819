import json
import platform
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from helpers import GRANITE, SMOLLM, answer, edit_json, shared_file
from tiny_models import save_tiny

from treadle import LLM, LoadError
from treadle.backends.cpu import machine


def python(code, *prefix):
    return subprocess.check_output([*prefix, sys.executable, "-c", code], text=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2' is not supported. Treadle runs deepseek_v2, "),
        ({"model_type": None}, "model_type is missing"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"intermediate_size": 140}, r"gate_proj.weight .* \[139, 84\], but .* \[140, 84\]"),
        ({"num_hidden_layers": 4}, "no tensor model.layers.3"),
        ({"num_hidden_layers": 2}, "has model.layers.2"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"hidden_size": "84"}, "hidden_size is '84'"),
        ({"vocab_size": 0}, "vocab_size is 0"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope scaling 'dynamic'"),
        ({"rope_scaling": {"type": "yarn"}}, "factor is missing"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
    ],
)
def test_a_bad_config_is_named(tiny_copy, changes, message):
    edit_json(tiny_copy / "config.json", **changes)
    with pytest.raises(LoadError, match=message):
        LLM(tiny_copy)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "is cut off: it has"),
        ("model.safetensors", lambda data: data[:100], "is cut off"),
        ("model.safetensors", lambda data: b"", "is cut off"),
        ("model.safetensors", lambda data: b"version https://git-lfs", "git lfs pull"),
        ("model.safetensors", lambda data: data.replace(b"{", b"\xff", 1), "broken header"),
        ("model.safetensors", lambda data: data.replace(b"[84]", b"[85]", 1), "do not fit"),
        ("model.safetensors", lambda data: data.replace(b'"BF16"', b'"I16" ', 1), "is I16"),
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("tokenizer.json", lambda data: data[:-9], "not a valid tokenizer"),
        ("generation_config.json", lambda data: b'{"top_p": 7}', "generation_config.json: top_p"),
    ],
)
def test_a_damaged_file_is_named(tiny_copy, name, damage, message):
    (tiny_copy / name).write_bytes(damage((tiny_copy / name).read_bytes()))
    with pytest.raises(LoadError, match=message):
        LLM(tiny_copy)


def test_a_missing_shard_is_named(tmp_path):
    save_tiny(tmp_path, shard_size="100KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(LoadError, match=f"{shard.name} is missing"):
        LLM(tmp_path)


def test_an_index_cannot_point_outside_its_folder(tiny_copy):
    (tiny_copy / "model.safetensors").rename(tiny_copy.parent / "outside")
    index = {"weight_map": {"lm_head.weight": "../outside"}}
    (tiny_copy / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(LoadError, match="outside its folder"):
        LLM(tiny_copy)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tiny, tiny_copy, encoding):
    for path in tiny_copy.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert answer(tiny_copy) == answer(tiny)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 8}, "multiple of 16"),
        ({"max_num_seqs": 0}, "--max-num-seqs"),
        ({"dtype": "int3"}, "--dtype must be one of"),
        ({"max_model_len": 2049}, "context is 2,048"),
        ({"max_model_len": 100, "num_gpu_blocks_override": 6}, "holds 96 tokens"),
        ({"num_gpu_blocks_override": 10**9}, "blocks fit"),
        ({"chat_template": "{% if %}"}, "broken at line 1"),
        ({"chat_template": "absent.jinja"}, "Cannot read absent.jinja"),
    ],
)
def test_a_bad_option_is_named(tiny, options, message):
    with pytest.raises(LoadError, match=message):
        LLM(tiny, **options)


def test_the_memory_limit_sizes_the_cache_or_refuses_the_model(tiny, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 258 << 20)
    llm = LLM(tiny)
    tokens = llm._engine.stats().num_blocks * 16
    assert llm._frontend.max_model_len == tokens < 2048
    monkeypatch.setattr(machine, "available_memory", lambda: 200 << 20)
    with pytest.raises(LoadError, match=r"too large for memory.*200\.0 MiB is available"):
        LLM(tiny)


def test_r1_says_what_it_needs_from_its_config_alone(tiny_copy, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 24 << 30)
    (tiny_copy / "model.safetensors").unlink()
    shutil.copy(shared_file("data/configs/DeepSeek-R1.json"), tiny_copy / "config.json")
    with pytest.raises(LoadError, match=r"its weights take 66\d\.\d GiB"):
        LLM(tiny_copy)


def test_dummy_weights_need_only_a_config(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    [output] = answer(tmp_path, load_format="dummy")
    assert -200 < output.cumulative_logprob < 0
    assert answer(tmp_path, load_format="dummy") == [output]


def test_dtype_widens_exactly_and_narrows_when_asked(tmp_path):
    wide = save_tiny(tmp_path / "wide", dtype=torch.float32)
    narrow = save_tiny(tmp_path / "narrow", dtype=torch.bfloat16)
    assert answer(narrow, dtype="float32") == answer(narrow)
    assert answer(wide, dtype="bfloat16") != answer(wide)


def test_a_downloaded_model_starts_without_the_hub(monkeypatch):
    expected = answer(SMOLLM)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", None)
    assert answer(SMOLLM) == expected
    with pytest.raises(LoadError, match="not a folder, and downloading it from the hub failed"):
        LLM("nobody/nothing")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_close_to_the_weights_and_torch_is_never_imported():
    output = python(f"""
import sys, treadle
treadle.LLM({GRANITE!r}).generate("Hello")
assert "torch" not in sys.modules
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])""")
    assert int(output) * 1024 < 1.1 * 2 * 1_334_628_352 + 300e6


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
@pytest.mark.parametrize(
    ("cpu", "isa"),
    [("Nehalem", "portable"), pytest.param("Haswell", "avx2", marks=pytest.mark.slow)],
    ids=str,
)
def test_the_same_build_runs_on_older_cpus(tiny, cpu, isa, monkeypatch):
    code = f"""
import treadle
llm = treadle.LLM({str(tiny)!r}, quantization="int4")
params = treadle.SamplingParams(seed=1, top_k=9, top_p=0.9, logprobs=2, ignore_eos=True)
[output] = llm.generate("Hello", params)
print(llm._engine.runner.backend.instruction_set, output.outputs[0].token_ids)"""
    emulated = python(code, "qemu-x86_64", "-cpu", cpu)
    monkeypatch.setenv("TREADLE_ISA", isa)
    assert emulated == python(code)
