"""Checks that a long text is tokenized in bounded pieces, into the tokens of the whole."""

import random
from unittest.mock import Mock

import pytest
import tokenizers
from tokenizers import decoders, pre_tokenizers

from treadle.errors import ContextLengthError
from treadle.text import long_text
from treadle.text.tokenizer import Tokenizer
from treadle.text.tokenizer_json import JsonVocabulary

WORDS = ["the", " the", " cat's", "a.b", "\n\n", "   ", "1234", "雪。", "====", "<|im_end|>", ", "]
TEXT = "".join(random.Random(0).choices(WORDS, k=20_000))


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(long_text, "PIECE_LENGTH", 500)
    monkeypatch.setattr(long_text, "CONTEXT_LENGTH", 100)
    monkeypatch.setattr(long_text, "MAX_PIECE_LENGTH", 4000)


@pytest.fixture(scope="module", params=["byte level", "SentencePiece"])
def tokenizer(request):
    """Return a BPE tokenizer that adds a BOS and an EOS. SentencePiece's merges cross words."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if request.param == "byte level":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace()
    specials = ["<s>", "</s>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=150, special_tokens=specials)
    backend.train_from_iterator([TEXT[:5000]], trainer)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return Tokenizer(JsonVocabulary(backend), {})


@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_the_pieces_are_short_and_give_the_tokens_of_the_whole(tokenizer, add_special_tokens):
    text, spy = TEXT + "=" * 1500 + TEXT, Mock(wraps=tokenizer)
    tokens = long_text.encode_in_pieces(spy, text, "prompt", add_special_tokens=add_special_tokens)
    assert tokens == tokenizer.encode(text, add_special_tokens=add_special_tokens)
    assert max(len(call.args[0]) for call in spy.encode.call_args_list) < 3000


def test_a_run_that_cannot_be_cut_is_refused_before_it_is_tokenized(tokenizer):
    spy = Mock(wraps=tokenizer)
    with pytest.raises(ContextLengthError, match="prompt runs for over 4,000 characters"):
        long_text.encode_in_pieces(spy, " " * 5000, "prompt", add_special_tokens=False)
    assert not spy.encode.called
