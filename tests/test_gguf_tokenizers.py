"""Checks that a GGUF file's tokenizer gives the ids that its source does."""

import io
import os
import unicodedata
from pathlib import Path

import gguf
import pytest
import sentencepiece
import transformers
from gguf_files import describe_tokenizer, write_gguf
from helpers import GRANITE, PASSAGE, SMOLLM

from treadle import LoadError
from treadle.checkpoint.gguf.repository import GgufRepository
from treadle.checkpoint.hub import Repository
from treadle.text.tokenizer import Tokenizer

TEXTS = [
    PASSAGE,
    "",
    "  two  spaces\n\n\n\tand   1234567.89 I'M they'll\r\n",
    "naïve cafe\u0301 日本語のテキスト 한국어 🦙 Привет ½",
    "<|im_start|>user\nHi<|im_end|> <|end_of_text|><s>a</s> b",
]


def load(path):
    return Tokenizer.of_model(GgufRepository("", str(path)))


@pytest.mark.parametrize(
    ("model", "architecture", "name", "stop"),
    [
        (SMOLLM, "llama", "smollm", "<|im_end|>"),
        (GRANITE, "granitemoe", "refact", "<|end_of_text|>"),
    ],
)
def test_a_byte_level_tokenizer_equals_its_source(tmp_path, model, architecture, name, stop):
    folder = Repository(model).folder
    path = write_gguf(
        tmp_path / "a.gguf",
        architecture,
        {},
        lambda writer: describe_tokenizer(writer, folder, 49280, name),
    )
    ours, source = load(path), Tokenizer.load(folder)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    for text in TEXTS:
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text)
    assert (ours.vocab_size, ours.special_ids) == (source.vocab_size, source.special_ids)
    assert all(ours.token_bytes(id) == source.token_bytes(id) for id in range(ours.vocab_size))
    assert stop in map(ours.token_text, ours.eos_ids)


def test_a_sentencepiece_tokenizer_equals_its_source(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PASSAGE.splitlines()),
        model_writer=(proto := io.BytesIO()),
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        user_defined_symbols=["89"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    source, ids = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue()), range(400)

    def describe(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list([source.id_to_piece(id) for id in ids] + ["[INST]", "[PAD401]"])
        writer.add_token_scores([source.get_score(id) for id in ids] + [-1000.0, -1000.0])
        kinds = [6 if source.is_byte(id) else 1 for id in ids[4:]]
        writer.add_token_types([3, 3, 3, 4, *kinds, 3, 5])  # the converter makes <unk> a control
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)

    ours = load(write_gguf(tmp_path / "a.gguf", "llama", {}, describe))
    for text in TEXTS[:-1]:
        assert ours.encode(text, add_special_tokens=True) == [1, *source.encode(text)]
    assert ours.encode("[INST]the</s>", add_special_tokens=False) == [400, *source.encode("the"), 2]
    assert ours.vocab_size == 401


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda writer: writer.add_token_merges(["a c"]), "the merge 'a c' is not of tokens"),
        (lambda writer: writer.add_token_types([1]), "fewer items than there are tokens"),
        (lambda writer: writer.add_token_types([1, gguf.TokenType.BYTE + 1]), "token_type is"),
    ],
)
def test_a_damaged_vocabulary_is_refused(tmp_path, change, message):
    def describe(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list(["a", "b"])
        change(writer)

    with pytest.raises(LoadError, match=message):
        load(write_gguf(tmp_path / "a.gguf", "llama", {}, describe))


@pytest.mark.parametrize(
    "name",
    [
        "deepseek-coder",
        "deepseek-llm",
        "gpt-2",
        "llama-bpe",
        "llama-spm",
        "qwen2",
        "qwen35",
        "refact",
        "starcoder",
    ],
)
def test_llama_cpps_vocabulary_files(name):
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("a further check that needs LLAMA_CPP_SOURCE, a checkout of llama.cpp")
    path = Path(source) / "models" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    tokenizer = load(path)
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        # Qwen's own tokenizer composes characters first, and llama.cpp does not.
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):
            assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split()))
