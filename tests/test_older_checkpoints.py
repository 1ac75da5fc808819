"""pytorch_model.bin, and a tokenizer that is only tokenizer.model."""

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
def state(tiny_copy):
    tensors = load_file(tiny_copy / "model.safetensors")
    (tiny_copy / "model.safetensors").unlink()
    return tensors


def test_sharded_pickles_with_views_of_one_storage(tiny, tiny_copy, state):
    first, second = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up"))
    state[first], state[second] = torch.stack([state[first], state[second]])
    state["model.norm.weight"] = torch.nn.Parameter(state["model.norm.weight"].float())
    shards = {key: f"pytorch_model-0000{1 + ('mlp' in key)}-of-00002.bin" for key in state}
    for shard in set(shards.values()):
        torch.save({key: state[key] for key in state if shards[key] == shard}, tiny_copy / shard)
    (tiny_copy / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    assert answer(tiny_copy) == answer(tiny)


def test_a_modules_own_state_dict(tiny, tiny_copy, state):
    ordered = torch.nn.Module().state_dict()  # an OrderedDict with attributes
    ordered.update(state)
    torch.save(ordered, tiny_copy / "pytorch_model.bin")
    assert answer(tiny_copy) == answer(tiny)


def test_a_pickles_code_never_runs(tiny_copy, state):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tiny_copy / "ran"),)

    torch.save(state | {"extra": Payload()}, tiny_copy / "pytorch_model.bin")
    with pytest.raises(LoadError, match=r"asks to run .*mkdir"):
        LLM(tiny_copy)
    assert not (tiny_copy / "ran").exists()


def test_damaged_pickles_are_named(tiny_copy, state):
    path = tiny_copy / "pytorch_model.bin"
    torch.save(state | {"lm_head.weight": torch.ones(84, 301).T}, path)
    with pytest.raises(LoadError, match=r"lm_head\.weight is not contiguous"):
        LLM(tiny_copy)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(LoadError, match="is cut off"):
        LLM(tiny_copy)


@pytest.fixture
def processor(tiny_copy):
    """Trained with Llama's settings."""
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


def test_sentencepiece(tiny_copy, processor):
    tokenizer, text = Tokenizer.load(tiny_copy), PASSAGE + "  🦊"
    tokens = tokenizer.encode(text, add_special_tokens=True)
    assert tokens == processor.encode(text, add_bos=True)
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == f"<s> {text}"
    the = processor.encode("the")
    assert tokenizer.encode("<s>the</s><think>", add_special_tokens=False) == [1, *the, 2, 290]
    assert (tokenizer.eos_ids, tokenizer.special_ids) == ([2], {1, 2})

    params = SamplingParams(max_tokens=9, seed=0, logit_bias={the[0]: 100})
    [output] = LLM(tiny_copy).generate("turn", params)
    assert output.outputs[0].text == " the" * 9


def test_no_space_after_a_special_token_unless_legacy(tiny_copy, processor):
    edit_json(tiny_copy / "tokenizer_config.json", legacy=False)
    tokenizer = Tokenizer.load(tiny_copy)
    tokens = tokenizer.encode("the</s>the", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, tokens)) == b" the</s>the"


def test_a_broken_sentencepiece_model(tiny_copy, processor):
    (tiny_copy / "tokenizer.model").write_text("IQ== 0\n")
    with pytest.raises(LoadError, match="not a valid SentencePiece model"):
        LLM(tiny_copy)
