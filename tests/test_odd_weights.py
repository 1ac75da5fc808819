"""Loads checkpoints whose weights are not finite, or are not tied as their config says."""

import math

import pytest
import torch
from helpers import TORCH, answer, edit_json
from reference import logprob_gaps
from safetensors.torch import load_file, save_file

from treadle import LLM
from treadle.checkpoint import tensors
from treadle.convert.checkpoint import convert_checkpoint
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.options import EngineOptions
from treadle.errors import LoadError

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def edit_weights(folder, edit):
    """Rewrite a checkpoint's tensors, after `edit` has changed the dict of them."""
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    "options",
    [
        {},
        *({"dtype": name} for name in ("float16", "float32")),
        *({"quantization": name} for name in ("int16", "int8", "int4")),
        TORCH,
        TORCH | {"dtype": "bfloat16"},
    ],
    ids=str,
)
@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize("module", ["self_attn.k_proj", "input_layernorm"])
def test_a_weight_that_is_not_finite_is_refused_by_name(tiny_copy, options, value, module):
    name = f"model.layers.1.{module}.weight"
    edit_weights(tiny_copy, lambda weights: weights[name].view(-1)[-1:].fill_(value))
    with pytest.raises(LoadError, match=f"Cannot load {name}: it holds NaN or infinity"):
        LLM(tiny_copy, **options)


def test_a_stored_head_overrules_the_config_as_in_transformers(tiny_copy):
    edit_json(tiny_copy / "config.json", tie_word_embeddings=True)
    assert logprob_gaps(LLM(tiny_copy), tiny_copy, list(range(40))).max < 0.01


@pytest.mark.parametrize("options", [TORCH, {"tensor_parallel_size": 2}], ids=["torch", "ranks"])
def test_every_layout_uses_the_stored_head(tiny, tiny_copy, options):
    edit_json(tiny_copy / "config.json", tie_word_embeddings=True)
    assert answer(tiny_copy, **options) == answer(tiny, **options)


def test_a_conversion_keeps_the_stored_head(tiny, tiny_copy, tmp_path):
    edit_json(tiny_copy / "config.json", tie_word_embeddings=True)
    for name, source in {"tied": tiny_copy, "untied": tiny}.items():
        convert_checkpoint(str(source), tmp_path / name, False, 448, None)
    assert answer(tmp_path / "tied") == answer(tmp_path / "untied")


def test_a_tied_embedding_may_be_stored_as_the_head(tiny_copy, tmp_path):
    edit_weights(tiny_copy, lambda weights: weights.pop(EMBEDDING))
    with pytest.raises(LoadError, match=f"no tensor {EMBEDDING}"):
        LLM(tiny_copy)
    edit_json(tiny_copy / "config.json", tie_word_embeddings=True)
    assert logprob_gaps(LLM(tiny_copy), tiny_copy, list(range(40))).max < 0.01
    convert_checkpoint(str(tiny_copy), tmp_path / "converted", False, 448, None)
    assert answer(tmp_path / "converted")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("change", [0, 1])
def test_a_head_is_loaded_only_if_some_value_differs(tiny_copy, monkeypatch, dtype, change):
    def copy_embedding(weights):
        weights[HEAD] = weights[EMBEDDING].to(dtype, copy=True)
        weights[HEAD][-1, -1] += change

    monkeypatch.setattr(tensors, "VALUES_PER_COMPARISON", 1000)
    edit_weights(tiny_copy, copy_embedding)
    edit_json(tiny_copy / "config.json", tie_word_embeddings=True)
    options = EngineOptions()
    model = Checkpoint.read(str(tiny_copy), options).with_stored_head(options).model
    assert [part.name for weight in model.weights for part in weight.parts].count(HEAD) == change
