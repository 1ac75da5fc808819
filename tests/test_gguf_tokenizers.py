"""Checks that a GGUF file's tokenizer gives the ids that its source does."""

import io
import unicodedata
from pathlib import Path

import gguf
import pytest
import sentencepiece
import transformers
from gguf_files import describe_tokenizer, llama_cpp_source, write_gguf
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


BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def save_pieces(path, architecture, model, pieces, merges=(), pre="gpt-4o", **ids):
    """Write a file that has only a tokenizer. `pieces` maps each token to its type."""

    def describe(writer):
        writer.add_tokenizer_model(model)
        writer.add_tokenizer_pre(pre)
        writer.add_token_list(list(pieces))
        writer.add_token_types(list(pieces.values()))
        writer.add_token_merges(merges)
        for kind, id in ids.items():
            getattr(writer, f"add_{kind}_token_id")(id)

    return write_gguf(path / "a.gguf", architecture, {}, describe)


def test_gemma_4_merges_across_words_and_falls_back_on_bytes(tmp_path):
    pieces = {"<bos>": 3, "<|channel>": 4, "<mine>": 4}
    pieces |= dict.fromkeys(["a", "\u2581", "\n", "\u2581a", "a\u2581a", "\n\n"], 1)
    merges = ["\u2581 a", "a \u2581a", "\n \n"]
    ours = load(
        save_pieces(tmp_path, "gemma4", "gemma4", pieces | dict.fromkeys(BYTES, 6), merges, bos=0)
    )
    text = "a a a\n\n<|channel>é<mine>"
    tokens = ours.encode(text, add_special_tokens=True)
    assert tokens == [0, 7, 6, 8, 1, 9 + 0xC3, 9 + 0xA9, 2]
    assert b"".join(map(ours.token_bytes, tokens[1:])) == text.encode()
    assert ours.special_ids == {0, 1}


@pytest.mark.parametrize(("architecture", "tokens"), [("smollm3", [2]), ("llama", [0, 1])])
def test_smollm3_takes_a_whole_word_that_no_merge_reaches(tmp_path, architecture, tokens):
    path = save_pieces(tmp_path, architecture, "gpt2", {"a": 1, "b": 1, "ab": 1}, pre="smaug-bpe")
    assert load(path).encode("ab", add_special_tokens=True) == tokens


def test_phi_3s_special_tokens_absorb_the_spaces_after_them(tmp_path):
    pieces = {"<unk>": 3, "<s>": 3, "<|user|>": 3, "\u2581": 1, "a": 1, "\n": 1}
    ours = load(save_pieces(tmp_path, "phi3", "llama", pieces | {"[PAD6]": 2, "[PAD7]": 2}))
    assert ours.encode("<|user|>\na<s>\na", add_special_tokens=False) == [2, 3, 4, 1, 3, 5, 4]


@pytest.mark.parametrize(
    ("architecture", "stops", "others"),
    [
        ("gpt-oss", {"<|return|>": 3, "<|call|>": 3}, {"<|end|>": 3}),
        ("phi3", {"<|endoftext|>": 3, "<|end|>": 3}, {"<|user|>": 3}),
        ("gemma3", {"<eos>": 3, "<end_of_turn>": 3}, {"</s>": 4}),
        ("gemma4", {"<eos>": 3, "<turn|>": 3, "<|tool_response>": 4}, {"<tool_call|>": 4}),
    ],
)
def test_each_family_stops_at_its_own_tokens(tmp_path, architecture, stops, others):
    eot = len(stops) if architecture == "gpt-oss" else 0  # even if the file names <|end|>
    ours = load(save_pieces(tmp_path, architecture, "gpt2", stops | others, eos=0, eot=eot))
    assert set(map(ours.token_text, ours.eos_ids)) == set(stops)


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
        "gemma-4",
        "gpt-2",
        "llama-bpe",
        "llama-spm",
        "phi-3",
        "qwen2",
        "qwen35",
        "refact",
        "starcoder",
    ],
)
def test_llama_cpps_vocabulary_files(name):
    path = llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    tokenizer = load(path)
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        # Qwen's own tokenizer composes characters first, and llama.cpp does not.
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):
            assert tokenizer.encode(text, add_special_tokens=False) == list(map(int, line.split()))
