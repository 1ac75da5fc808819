"""Runs whole models from GGUF files, and finds those files on disk and on the hub."""

import logging
import random
import shutil
import struct

import gguf
import numpy as np
import pytest
from gguf_files import convert_tensors, save_gguf, save_quantized_and_twin, write_gguf
from helpers import PASSAGE, TORCH, answer, score
from tiny_models import save_tiny

from treadle import LLM, LoadError, SamplingParams
from treadle.checkpoint.gguf.repository import choose_file, model_file_names
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.options import EngineOptions
from treadle.frontend import load_frontend

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 24, "rope_parameters": YARN | {"rope_theta": 1e6}},
    "qwen2_moe": {},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": [1]},
    "granitemoe": {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "ernie4_5": {},
    "ernie4_5_moe": {},
    "deepseek_v2": {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": {
        "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 0.707, "mscale_all_dim": 0.707}
    },
}
WIDE = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 256}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_of_floats_answers_exactly_as_its_checkpoint(tmp_path, family):
    folder = save_tiny(tmp_path / "model", family, **FAMILIES[family])
    path = save_gguf(folder, tmp_path / "model.gguf")
    assert answer(path, dtype="float32") == answer(folder, dtype="float32")


def test_llama_3s_rope_comes_from_a_tensor(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 1.01, "original_max_position_embeddings": 32}
    folder = save_tiny(tmp_path / "model", rope_parameters=rope)
    wavelengths = 2 * np.pi * 100 ** (np.arange(7) / 7)
    divisors = {"rope_freqs.weight": np.where(wavelengths > 32, 8, 1).astype(np.float32)}
    path = save_gguf(folder, tmp_path / "model.gguf", convert_tensors(folder) | divisors)
    assert answer(path, dtype="float32") == answer(folder, dtype="float32")


def test_fused_tensors_are_taken_apart(tmp_path):
    folder = save_tiny(tmp_path / "model", "granitemoe")
    tensors = convert_tensors(folder)
    for layer in range(3):
        qkv = [tensors.pop(f"blk.{layer}.attn_{part}.weight") for part in "qkv"]
        gate_up = [tensors.pop(f"blk.{layer}.ffn_{part}_exps.weight") for part in ("gate", "up")]
        tensors[f"blk.{layer}.attn_qkv.weight"] = np.concatenate(qkv)
        tensors[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(gate_up, 1)
    assert answer(save_gguf(folder, tmp_path / "a.gguf", tensors), dtype="float32") == answer(
        folder, dtype="float32"
    )


@pytest.fixture(
    scope="module",
    params=[
        ("llama", WIDE),
        ("granitemoe", WIDE | {"attention_multiplier": 64**-0.5}),
        ("deepseek_v3", WIDE_EXPERTS | LATENT),
    ],
    ids=lambda param: param[0],
)
def mixed(request, tmp_path_factory):
    """Return a file whose matrices take turns at many types, and its twin in float32."""
    family, settings = request.param
    return save_quantized_and_twin(save_tiny(tmp_path_factory.mktemp(family), family, **settings))


def test_mixed_types_widen_to_exactly_their_values(mixed):
    assert answer(mixed[0], dtype="float32") == answer(mixed[1], dtype="float32")
    assert answer(mixed[0], **TORCH) == answer(mixed[1], **TORCH)


@pytest.mark.parametrize(
    "options",
    [{}, {"tensor_parallel_size": 2}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}],
    ids=["alone", "ranks", "expert ranks"],
)
def test_mixed_types_multiply_close_to_float32(mixed, options):
    gaps = np.abs(score(mixed[0], **options) - score(mixed[1], dtype="float32"))
    assert 0 < np.median(gaps) < 0.03  # a near tie between experts can move a few much further


def test_mixed_types_give_the_same_answer_under_any_load(mixed):
    params = SamplingParams(temperature=0.8, seed=1, max_tokens=12, logprobs=2, ignore_eos=True)
    prompts = [PASSAGE[: 9 + 25 * index] for index in range(8)]
    alone = LLM(mixed[0], threads=1, max_num_seqs=1, speculation=False, enable_prefix_caching=False)
    together = LLM(mixed[0], threads=3, max_num_batched_tokens=37)
    expected = [output.outputs for output in alone.generate(prompts, params)]
    assert [output.outputs for output in together.generate(prompts, params)] == expected


def test_the_log_names_the_types_and_what_was_widened(mixed, caplog):
    with caplog.at_level(logging.INFO, "treadle"):
        LLM(mixed[0])
    assert "Q4_K" in caplog.text and "Tensors in IQ3_S are widened to float32" in caplog.text


def test_quantised_weights_are_not_quantised_again(mixed):
    with pytest.raises(LoadError, match="already quantised"):
        LLM(mixed[0], quantization="int4")


@pytest.fixture(scope="module")
def small(tiny, tmp_path_factory):
    """Return the small Llama's GGUF file, which no test may change."""
    return save_gguf(tiny, tmp_path_factory.mktemp("small") / "small-Q4_K_M.gguf")


def test_the_template_and_sampling_defaults_come_from_the_file_alone(tiny, tmp_path):
    path = save_gguf(tiny, tmp_path / "a.gguf", extra=lambda writer: writer.add_sampling_top_k(1))
    (tmp_path / "chat_template.jinja").write_text("another model's")
    chat = [{"role": "user", "content": "Hi"}]
    [expected], [actual] = LLM(tiny).chat(chat), (llm := LLM(path)).chat(chat)
    assert actual.prompt_token_ids == expected.prompt_token_ids
    assert llm._frontend.sampling_defaults == {"top_k": 1}


def test_a_split_file_opens_by_its_folder_or_any_part(tiny, small, tmp_path):
    (folder := tmp_path / "Q8_0").mkdir()
    save_gguf(tiny, folder / "a.gguf", split_max_tensors=12, small_first_shard=True)
    parts = sorted(folder.iterdir())
    expected = answer(small)
    assert len(parts) == 4
    assert answer(tmp_path) == answer(f"{tmp_path}:q8_0") == answer(parts[2]) == expected
    parts[3].unlink()
    with pytest.raises(LoadError, match=r"a-00004-of-00004\.gguf: No such file"):
        LLM(parts[0])
    with pytest.raises(LoadError, match="is one of 4 parts"):
        LLM(parts[0].rename(folder / "renamed.gguf"))


def test_a_folder_prefers_its_safetensors_and_a_file_needs_no_suffix(tiny_copy, small):
    (tiny_copy / "other.gguf").write_bytes(b"")
    assert answer(tiny_copy)
    assert answer(shutil.copy(small, tiny_copy / "sha256-0123")) == answer(small)
    with pytest.raises(LoadError, match=r"There is no file missing\.gguf"):
        LLM("missing.gguf")


NAMES = [
    "mmproj-F16.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m-UD-Q4_K_M.gguf",
    "m.Q6_K.gguf",
    "m-Q6_K_L.gguf",
    "m-IQ4_XS.gguf",
    "m-Q8_0.gguf",
    "m-BF16.gguf",
    "Q5_K_M/m-Q5_K_M-00002-of-00002.gguf",
    "Q5_K_M/m-Q5_K_M-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        (None, "m-UD-Q4_K_M.gguf"),
        ("q6_k", "m.Q6_K.gguf"),
        ("UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("Q5_K_M", "Q5_K_M/m-Q5_K_M-00001-of-00002.gguf"),
        ("m-Q8_0.gguf", "m-Q8_0.gguf"),
    ],
)
def test_a_quant_chooses_its_file(quant, expected):
    assert choose_file(model_file_names(NAMES), quant, "repo") == expected


@pytest.mark.parametrize("quant", ["F16", "Q4_XS", "Q4_K"])
def test_a_quant_matches_only_a_whole_part_of_a_models_name(quant):
    with pytest.raises(LoadError, match=f"no GGUF file for {quant}. It has .*m-Q8_0.gguf"):
        choose_file(model_file_names(NAMES), quant, "repo")


@pytest.mark.parametrize("obeys_range", [True, False])
def test_the_hub_sends_only_the_chosen_files_and_only_once(hub, tiny, small, tmp_path, obeys_range):
    save_gguf(tiny, tmp_path / "m-Q8_0.gguf", split_max_tensors=20)
    parts = {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub.push(parts | {"m-Q4_K_M.gguf": small.read_bytes(), "config.json": b"{}"})
    hub.obeys_range, expected = obeys_range, repr(answer(small))
    assert hub.run_client("test/model:Q8_0") == expected
    assert hub.downloaded_files == set(parts) and len(parts) == 2
    assert hub.run_client("test/model:Q8_0", offline=True) == expected
    assert hub.run_client("test/model") == expected
    assert hub.downloaded_files == {*parts, "m-Q4_K_M.gguf"}


def test_a_cached_gguf_file_does_not_hide_a_repositorys_safetensors(hub, tiny, small):
    hub.push({path.name: path.read_bytes() for path in (*tiny.iterdir(), small)})
    assert hub.run_client("test/model:Q4_K_M") == repr(answer(small)) != repr(answer(tiny))
    assert hub.run_client("test/model") == repr(answer(tiny))


def test_a_fault_in_the_header_is_refused_before_the_download(hub, tiny, small, tmp_path):
    data, tensors = small.read_bytes(), convert_tensors(tiny)
    del tensors["blk.1.ffn_up.weight"]
    faults = {
        "cut": (data[:-100], "is cut off"),
        "pre": (data.replace(b"gpt-2", b"other"), "pre-tokenizer 'other' is not supported"),
        "tensor": (
            save_gguf(tiny, tmp_path / "a.gguf", tensors).read_bytes(),
            "no tensor blk.1.ffn_up",
        ),
    }
    hub.push({f"m-{name}.gguf": content for name, (content, _) in faults.items()})
    for name, (_, message) in faults.items():
        assert message in hub.run_client(f"test/model:{name}")
    assert not hub.downloaded_files


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"<!DOCTYPE html>", "is not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:500], "cut off or damaged, within its header"),
        (lambda data: data[:-50], "is cut off: it has"),
        (lambda data: data[:4] + struct.pack("<I", 9) + data[8:], "version 9"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "big-endian"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "it lists 18,446"),
        (lambda data: data.replace(b"llama", b"mamba"), "architecture 'mamba' is not supported"),
        (lambda data: data.replace(b"gpt2", b"rwkv"), "tokenizer 'rwkv' is not supported"),
        (lambda data: data.replace(b"blk.2.attn_q.", b"blk.2.attn_z."), "no tensor blk.2.attn_q"),
        (lambda data: data.replace(b"block_count", b"block_cOunt"), "block_count is missing"),
    ],
)
def test_a_damaged_file_gets_one_message_that_names_it(small, tmp_path, change, message):
    (path := tmp_path / "bad.gguf").write_bytes(change(small.read_bytes()))
    with pytest.raises(LoadError, match=rf"bad\.gguf.*{message}"):
        LLM(path)


def test_what_would_change_the_answers_is_refused(tiny, tmp_path):
    path, tensors = tmp_path / "bad.gguf", convert_tensors(tiny)
    with pytest.raises(LoadError, match=r"'blk.0.attn_sinks.weight', which the model would not"):
        LLM(save_gguf(tiny, path, tensors | {"blk.0.attn_sinks.weight": np.ones(6, np.float32)}))
    with pytest.raises(LoadError, match=r"prism\.hadamard"):
        LLM(save_gguf(tiny, path, extra=lambda writer: writer.add_uint32("prism.hadamard.size", 1)))
    with pytest.raises(LoadError, match=r"'a.weight' in .* has the type TQ1_0"):
        LLM(write_gguf(path, "llama", {"a.weight": (np.zeros((1, 54), np.uint8), "TQ1_0")}))


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_any_damage_to_a_header_is_harmless_or_a_load_error(tmp_path, family):
    path = save_gguf(save_tiny(tmp_path / "model", family), tmp_path / "fuzzed.gguf")
    data, generator, options = path.read_bytes(), random.Random(0), EngineOptions()
    tokens = range(
        data.index(b"tokenizer.ggml.tokens") + 99, data.index(b"tokenizer.ggml.bos") - 99
    )
    places = [
        at for at in range(gguf.GGUFReader(path).data_offset) if at not in tokens or at % 20 == 0
    ]
    num_refused = 0
    for _ in range(600):
        at, damage = (
            generator.choice(places),
            generator.choice([b"\0", b"\1", b"\xff" * 4, generator.randbytes(1)]),
        )
        with path.open("rb+") as file:
            file.write(data[:at] + damage + data[at + len(damage) : places[-1] + 9])
        try:
            checkpoint = Checkpoint.read(str(path), options)
            load_frontend(checkpoint, options, None).tokenizer.encode("Hi", add_special_tokens=True)
            source = checkpoint.tensor_source(options)
            for weight in checkpoint.model.weights:
                assert source.read(weight.parts[-1]).shape[1] == weight.parts[-1].width
        except LoadError as error:
            assert len(str(error)) < 1000
            num_refused += 1
    assert 200 < num_refused < 600
