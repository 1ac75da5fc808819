"""Tests checkpoints that have pytorch_model.bin, or whose only tokenizer is tokenizer.model."""

import json
import os

import pytest
import sentencepiece
import torch
from helpers import PASSAGE, answer, edit_json
from safetensors.torch import load_file

from treadle import LLM, LoadError, SamplingParams
from treadle.text.tokenizer import Tokenizer


@pytest.fixture
def state_dict(tiny_copy):
    """Remove the weight file from `tiny_copy`, and return its tensors for the test to save."""
    tensors = load_file(tiny_copy / "model.safetensors")
    (tiny_copy / "model.safetensors").unlink()
    return tensors


def test_sharded_pickles_with_views_of_one_storage_load(tiny, tiny_copy, state_dict):
    gate, up = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up"))
    state_dict[gate], state_dict[up] = torch.stack([state_dict[gate], state_dict[up]])
    state_dict["model.norm.weight"] = torch.nn.Parameter(state_dict["model.norm.weight"].float())
    mlp_shard, other_shard = "pytorch_model-00002-of-00002.bin", "pytorch_model-00001-of-00002.bin"
    shards = {key: mlp_shard if "mlp" in key else other_shard for key in state_dict}
    for shard in set(shards.values()):
        torch.save(
            {key: state_dict[key] for key in state_dict if shards[key] == shard}, tiny_copy / shard
        )
    (tiny_copy / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert answer(tiny_copy) == answer(tiny)


def test_a_state_dict_saved_from_a_module_loads(tiny, tiny_copy, state_dict):
    ordered = torch.nn.Module().state_dict()  # an OrderedDict with attributes
    ordered.update(state_dict)
    torch.save(ordered, tiny_copy / "pytorch_model.bin")
    assert answer(tiny_copy) == answer(tiny)


def test_a_pickles_code_never_runs(tiny_copy, state_dict):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tiny_copy / "ran"),)

    torch.save(state_dict | {"extra": Payload()}, tiny_copy / "pytorch_model.bin")
    with pytest.raises(LoadError, match=r"asks to run .*mkdir"):
        LLM(tiny_copy)
    assert not (tiny_copy / "ran").exists()


def test_damaged_pickles_give_clear_errors(tiny_copy, state_dict):
    path = tiny_copy / "pytorch_model.bin"
    torch.save(state_dict | {"lm_head.weight": torch.ones(84, 301).T}, path)
    with pytest.raises(LoadError, match=r"lm_head\.weight is not contiguous"):
        LLM(tiny_copy)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(LoadError, match="is cut off"):
        LLM(tiny_copy)


@pytest.fixture
def processor(tiny_copy):
    """Give `tiny_copy` a SentencePiece model trained with Llama's settings, and return it."""
    (tiny_copy / "tokenizer.json").unlink()
    with (tiny_copy / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the lever turns the wheel", "then the needle"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=290,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    (tiny_copy / "added_tokens.json").write_text('{"<think>": 290}')
    return sentencepiece.SentencePieceProcessor(str(tiny_copy / "tokenizer.model"))


def test_a_sentencepiece_model_encodes_and_decodes_as_its_library_does(tiny_copy, processor):
    tokenizer, text = Tokenizer.load(tiny_copy), PASSAGE + "  🦊"
    tokens = tokenizer.encode(text, add_special_tokens=True)
    assert tokens == processor.encode(text, add_bos=True)
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == f"<s> {text}"
    word_tokens = processor.encode("the")
    assert tokenizer.encode("<s>the</s><think>", add_special_tokens=False) == [
        1,
        *word_tokens,
        2,
        290,
    ]
    assert (tokenizer.eos_ids, tokenizer.special_ids) == ([2], {1, 2})

    params = SamplingParams(max_tokens=9, seed=0, logit_bias={word_tokens[0]: 100})
    [output] = LLM(tiny_copy).generate("turn", params)
    assert output.outputs[0].text == " the" * 9


def test_no_space_after_a_special_token_unless_legacy(tiny_copy, processor):
    edit_json(tiny_copy / "tokenizer_config.json", legacy=False)
    tokenizer = Tokenizer.load(tiny_copy)
    tokens = tokenizer.encode("the</s>the", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, tokens)) == b" the</s>the"


def test_a_broken_sentencepiece_model_gives_a_clear_error(tiny_copy, processor):
    (tiny_copy / "tokenizer.model").write_text("IQ== 0\n")
    with pytest.raises(LoadError, match="not a valid SentencePiece model"):
        LLM(tiny_copy)
