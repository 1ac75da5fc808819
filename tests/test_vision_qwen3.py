"""Compares the families that have Qwen3-VL's vision tower with transformers."""

import copy
import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from helpers import PADDED, TORCH, always_draft, edit_json, shared_file
from safetensors.torch import load_file, save_file
from test_families import count_declared_parameters
from test_newer_families import PRECISE
from test_scheduler import drain
from test_vision import (
    BAN_SPECIAL_TOKENS,
    IMAGE_PAD,
    TEMPLATE,
    VISION_END,
    VISION_START,
    add_chat,
    ask,
    data_url,
    picture,
    saved,
)
from tiny_models import DELTA_NET, DELTA_NET_MOE, QWEN_MOE, TINY, randomise_weights, save_tokenizer

from treadle import LLM, LoadError, SamplingParams
from treadle.checkpoint.config import Config
from treadle.engine import image_encoder
from treadle.models import build_model

TOWER = {
    "depth": 4,
    "hidden_size": 40,
    "num_heads": 2,
    "intermediate_size": 57,
    "out_hidden_size": TINY["hidden_size"],
    "num_position_embeddings": 49,
    "deepstack_visual_indexes": [0, 2, 3],
}
# The sections are unequal, so that the axes stop taking turns before the last frequency.
ROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [7, 3, 2]}
HALF_ROPE = ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 2, 1]}
TEXT = {
    "qwen3_vl": {"head_dim": 24, "rope_parameters": ROPE},
    "qwen3_vl_moe": QWEN_MOE | {"head_dim": 24, "rope_parameters": ROPE},
    "qwen3_5": DELTA_NET | {"rope_parameters": HALF_ROPE},
    "qwen3_5_moe": DELTA_NET_MOE | {"rope_parameters": HALF_ROPE},
}
PROCESSOR = {
    "patch_size": 16,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "size": {"shortest_edge": 4 * 32 * 32, "longest_edge": 80 * 32 * 32},
}
# One is shrunk and has more patches on a side than the position embeddings, and one has fewer.
PICTURES = [picture(500, 300).convert("RGB"), picture(60, 100, 1).convert("RGB")]
CHAT = ask(*(data_url(saved(image)) for image in PICTURES))
PARAMS = SamplingParams(temperature=0, max_tokens=6, logprobs=5, logit_bias=BAN_SPECIAL_TOKENS)


def settings(model_type):
    """Return the settings of a small model of this family."""
    return copy.deepcopy(
        {
            "text_config": TINY | TEXT[model_type],
            "vision_config": TOWER,
            "vision_start_token_id": VISION_START,
            "image_token_id": IMAGE_PAD,
            "vision_end_token_id": VISION_END,
        }
    )


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Return a function that gives a family's small random model: its folder, and in float32."""

    @cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        config = transformers.AutoConfig.for_model(model_type, **settings(model_type))
        auto_model = transformers.AutoModelForImageTextToText
        randomise_weights(auto_model.from_config(config)).bfloat16().save_pretrained(folder)
        transformers.Qwen2VLImageProcessorPil(**PROCESSOR).save_pretrained(folder)
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        save_tokenizer(folder, "<v>", "<pad>", "</v>")
        return folder, auto_model.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )

    return save


@pytest.fixture
def float16_patch_attention(monkeypatch):
    """Round the keys and values of transformers' towers to float16, as the CPU kernels do."""
    attend = torch.nn.functional.scaled_dot_product_attention

    def attend_rounded(queries, keys, values, **options):
        if keys.shape[-1] == TOWER["hidden_size"] // TOWER["num_heads"]:
            keys, values = keys.half().float(), values.half().float()
        return attend(queries, keys, values, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend_rounded)


def assert_matches_transformers(llm, reference):
    """Compare the logprobs of the text around CHAT's two images, and of the answer."""
    [output] = llm.chat(CHAT, replace(PARAMS, prompt_logprobs=0))
    prompt, [completion] = output.prompt_token_ids, output.outputs
    inputs = transformers.Qwen2VLImageProcessorPil(**PROCESSOR)(PICTURES, return_tensors="pt")
    tokens = torch.tensor([prompt + completion.token_ids])
    with torch.no_grad():
        logits = reference(tokens, mm_token_type_ids=(tokens == IMAGE_PAD).int(), **inputs).logits
    entries = output.prompt_logprobs[1:] + completion.logprobs
    gaps = [
        abs(found.logprob - expected[token].item())
        for entry, expected in zip(entries, logits[0, :-1].log_softmax(-1), strict=True)
        for token, found in entry.items()
    ]
    print(f"gaps: mean {np.mean(gaps):.6f}, max {max(gaps):.6f}")
    assert np.mean(gaps) < 0.0003
    assert max(gaps) < 0.003


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        *(pytest.param(name, PRECISE, id=f"{name}, cpu") for name in TEXT),
        *(pytest.param(name, TORCH, id=f"{name}, eager") for name in ("qwen3_vl_moe", "qwen3_5")),
        *(pytest.param(name, PADDED, id=f"{name}, padded") for name in ("qwen3_vl", "qwen3_5_moe")),
        pytest.param("qwen3_vl", PRECISE | {"tensor_parallel_size": 2}, id="qwen3_vl, two ranks"),
    ],
)
def test_logprobs_match_transformers(checkpoint, request, model_type, options):
    if options is PADDED:
        request.getfixturevalue("nan_padding")
    elif options is not TORCH:
        request.getfixturevalue("float16_patch_attention")
    folder, reference = checkpoint(model_type)
    assert_matches_transformers(LLM(folder, max_num_batched_tokens=37, **options), reference)


@pytest.mark.parametrize(
    ("deepstack", "quantization"), [([], None), ([1], "int4"), ([0, 2, 3], None)], ids=str
)
def test_an_image_in_pieces_has_the_bits_of_the_whole(checkpoint, isa, deepstack, quantization):
    overrides = {"vision_config": TOWER | {"deepstack_visual_indexes": deepstack}}
    llm = LLM(checkpoint("qwen3_vl")[0], hf_overrides=overrides, quantization=quantization)
    runner = llm._engine.runner
    tower, encoder = runner._model.vision, runner.image_encoder
    image = add_chat(llm, CHAT, 1).images[0]
    drain(llm._engine)
    patches, token_order = tower.patchify(image.normalised())
    assert len(patches.pixels) > image_encoder.PIECE_PATCHES
    whole = runner.backend.compile_encoder(tower, tower.input_size)(patches)[token_order]
    assert whole.shape[1] == (1 + len(deepstack)) * TINY["hidden_size"]
    assert encoder._recent["", image.digest].embeddings.tobytes() == whole.tobytes()
    # Each of the five stages takes two pieces, and each of the four blocks has two heads.
    assert len(list(encoder._encode(image))) == 5 * 2 + 4 * 2


def add_mtp_layer(folder):
    """Give a Qwen3.5 checkpoint an MTP layer, whose decoder layer is a copy of one of its own."""
    tensors, width = load_file(folder / "model.safetensors"), TINY["hidden_size"]
    layer = {
        "mtp.layers.0." + name.split(".layers.1.")[1]: tensor.clone()
        for name, tensor in tensors.items()
        if ".layers.1." in name
    }
    torch.manual_seed(0)
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        layer[f"mtp.{name}.weight"] = 0.3 * torch.randn(width)
    layer["mtp.fc.weight"] = torch.randn(width, 2 * width) / width**0.5
    save_file(tensors | layer, folder / "model.safetensors")
    return folder


def test_qwen3_5_answers_alike_from_the_cache_and_with_drafts(checkpoint, tmp_path):
    folder = add_mtp_layer(shutil.copytree(checkpoint("qwen3_5_moe")[0], tmp_path / "model"))
    other_chat = ask(*(data_url(saved(image)) for image in (PICTURES[0], PICTURES[1].rotate(180))))
    chats = [CHAT, other_chat, CHAT]
    # With two likely tokens, even a random layer's drafts are often right.
    params = replace(PARAMS, max_tokens=30, logit_bias={64: 12, 65: 12})
    alone = LLM(folder, enable_prefix_caching=False, speculation=False).chat(chats, params)
    assert alone[0].outputs != alone[1].outputs

    llm = LLM(folder, max_num_batched_tokens=23)
    always_draft(llm._engine.speculator)
    outputs = [llm.chat(chat, params)[0] for chat in chats]
    assert [output.outputs for output in outputs] == [output.outputs for output in alone]
    assert outputs[2].num_cached_tokens > outputs[2].prompt_token_ids.count(IMAGE_PAD)
    assert llm._engine.speculator.draft_proposer.pass_seconds
    counters = llm._engine.stats().counters
    assert 0 < counters["accepted_tokens"] < counters["draft_tokens"]


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5"])
def test_text_is_answered_alike_without_the_tower(checkpoint, model_type):
    folder, _ = checkpoint(model_type)
    [expected] = LLM(folder).chat(ask(), PARAMS)
    for options in {"language_model_only": True}, {"hf_overrides": {"vision_config": None}}:
        llm = LLM(folder, **options)
        model = llm._engine.runner._model
        assert not model.vision
        assert not any(rope.axes for rope in model.ropes)
        assert llm.chat(ask(), PARAMS)[0].outputs == expected.outputs
        with pytest.raises(ValueError, match="reads only text"):
            llm.chat(CHAT)


def test_the_preprocessor_defaults_to_the_published_settings(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_5")[0], tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", "image_mean", "image_std", "size")
    published = PROCESSOR | {"size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}}
    expected = transformers.Qwen2VLImageProcessorPil(**published)(PICTURES, return_tensors="np")
    llm = LLM(folder)
    tower = llm._engine.runner._model.vision
    rows = [tower.patchify(image.normalised())[0].pixels for image in add_chat(llm, CHAT, 1).images]
    pixels = np.concatenate(rows)[:, : tower.patch_embed.in_features]
    np.testing.assert_allclose(pixels, expected["pixel_values"], atol=1e-6)


@pytest.mark.parametrize("name", ["Qwen3.5-35B-A3B", "Qwen3.5-27B"])
def test_published_configs_declare_as_many_parameters_as_transformers(name):
    values = json.loads(shared_file(f"data/configs/{name}.json").read_text())
    config = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    with torch.device("meta"):
        reference = transformers.AutoModelForImageTextToText.from_config(config)
    assert count_declared_parameters(Config(values)) == reference.num_parameters()


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"vision_config": TOWER | {"num_position_embeddings": 50}}, "must be a square, not 50"),
        ({"vision_config": TOWER | {"deepstack_visual_indexes": [4]}}, "be from 0 to 3"),
        ({"vision_config": TOWER | {"deepstack_visual_indexes": [2, 1]}}, "must rise"),
        ({"vision_config": TOWER | {"hidden_act": "relu"}}, "hidden_act 'relu' is not supported"),
        ({"text_config": TINY | {"head_dim": 24}}, "mrope_section must add up to 12"),
        ({"image_token_id": 301}, "image_token_id is 301"),
    ],
)
def test_a_bad_config_is_refused(changes, problem):
    with pytest.raises(LoadError, match=problem):
        build_model(Config(settings("qwen3_vl") | changes | {"model_type": "qwen3_vl"}))
