"""Checks that a checkpoint's tokenizer files, taken together, give the ids that they describe."""

import json
import sys
import threading

import pytest
import sentencepiece
import tokenizers
import transformers
from tiny_models import save_tokenizer

from treadle import LoadError
from treadle.text.tokenizer import Tokenizer

TEXTS = ["", "the lever", " the", "<s>the</s> the", "a  <x>  b<y>c <y> d", "<x><z>the<pad>!"]
LESSONS = ["the lever turns the wheel", "then the needle"]


def save_files(folder, config, **others):
    """Write tokenizer_config.json, and other JSON files by their stems."""
    for stem, content in {"tokenizer_config": config, **others}.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))


def added(content, **flags):
    """Return an added token as transformers saves it."""
    names = ("lstrip", "rstrip", "single_word", "normalized", "special")
    return {"content": content, **dict.fromkeys(names, False), **flags}


def assert_same_ids(folder, theirs, texts=TEXTS):
    """Assert that our tokenizer and transformers' agree on each text."""
    ours = Tokenizer.load(folder)
    for text in texts:
        for special in (False, True):
            expected = theirs.encode(text, add_special_tokens=special)
            assert ours.encode(text, add_special_tokens=special) == expected, text
    return ours


def save_llama_style(folder, scheme):
    """Save a tokenizer.json in SentencePiece's style. The "normalizer" scheme is Llama 2's."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    vocabulary = {piece: id for id, piece in enumerate(pieces + list(map("".join, merges)))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    if scheme == "normalizer":
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        backend.normalizer = tokenizers.normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", scheme, split=False)
    backend.decoder = tokenizers.decoders.ByteFallback()
    backend.add_special_tokens(pieces[:3])
    backend.save(str(folder / "tokenizer.json"))


def save_sentencepiece(folder):
    """Save a tokenizer.model of 290 pieces, and return its processor."""
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(LESSONS),
            model_writer=file,
            model_type="bpe",
            vocab_size=290,
            byte_fallback=True,
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


@pytest.mark.parametrize(
    ("config", "others"),
    [
        ({"added_tokens_decoder": {"258": added("<x>"), "259": added("<y>", special=True)}}, {}),
        ({"added_tokens_decoder": {"258": added("<x>", lstrip=True, rstrip=True)}}, {}),
        ({"added_tokens_decoder": {"258": added("<y>", single_word=True)}}, {}),
        ({"added_tokens_decoder": {"256": added("</s>", rstrip=True, special=True)}}, {}),
        ({"added_tokens_decoder": {"258": added("<x>")}, "pad_token": "<x>"}, {}),
        ({"pad_token": "<pad>", "unk_token": "<z>", "additional_special_tokens": ["<y>"]}, {}),
        ({"extra_special_tokens": {"image_token": "<x>"}}, {}),
        ({"pad_token": "!"}, {}),
        ({"pad_token": {"__type": "AddedToken", **added("<x>", lstrip=True)}}, {}),
        ({"split_special_tokens": True}, {}),
        ({}, {"added_tokens": {"<y>": 259, "<x>": 258, "<s>": 257}}),
        ({"pad_token": "<y>"}, {"special_tokens_map": {"pad_token": added("<x>", rstrip=True)}}),
        ({}, {"special_tokens_map": {"additional_special_tokens": ["<z>", "<x>"]}}),
    ],
)
def test_added_and_special_tokens_are_those_of_transformers(tmp_path, config, others):
    save_files(save_tokenizer(tmp_path), config, **others)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    ours = assert_same_ids(tmp_path, theirs)
    tokens = theirs.backend_tokenizer.get_added_tokens_decoder()
    assert ours.special_ids == {id for id, token in tokens.items() if token.special}
    assert ours.vocab_size == len(theirs)


def test_an_added_token_keeps_its_id_after_a_gap_and_never_takes_anothers(tmp_path, caplog):
    decoder = {"5": added("<z>"), "259": added("<x>"), "300": added("<y>", special=True)}
    save_files(save_tokenizer(tmp_path), {"added_tokens_decoder": decoder, "pad_token": "<pad>"})
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.encode("<y><x><pad>", add_special_tokens=False) == [300, 259, 301]
    spellings = [tokenizer.token_bytes(id) for id in (5, 258, 259, 260, 300, 301)]
    assert spellings == [b"&", b"", b"<x>", b"", b"<y>", b"<pad>"]
    assert (tokenizer.special_ids, tokenizer.vocab_size) == ({256, 257, 300, 301}, 302)
    assert "cannot be added as '<z>'" in caplog.text


@pytest.mark.parametrize("template", ["$A", "<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(("add_bos", "add_eos"), [(True, False), (False, True), (None, None)])
def test_the_config_decides_on_bos_and_eos(tmp_path, template, add_bos, add_eos):
    path = str(save_tokenizer(tmp_path) / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("<s>", 257), ("</s>", 256)]
    )
    backend.enable_truncation(3)
    backend.enable_padding(length=40)
    backend.save(path)
    bos = {"__type": "AddedToken", **added("<s>", normalized=True)}  # as DeepSeek writes it
    flags = {"add_bos_token": add_bos, "add_eos_token": add_eos}
    save_files(tmp_path, {"bos_token": bos, "eos_token": "</s>", **flags})
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    if add_bos is not None:  # transformers 4 read these from the file, and 5 must be told
        theirs.add_bos_token, theirs.add_eos_token = add_bos, add_eos
    assert_same_ids(tmp_path, theirs)


def test_a_byte_level_tokenizer_obeys_add_prefix_space(tmp_path):
    save_files(save_tokenizer(tmp_path), {"add_prefix_space": True, "unk_token": "</s>"})
    ours = assert_same_ids(tmp_path, transformers.GPT2Tokenizer.from_pretrained(tmp_path))
    assert len(ours.encode("a", add_special_tokens=False)) == 2


@pytest.mark.parametrize("scheme", ["normalizer", "always", "first", "never"])
@pytest.mark.parametrize(
    ("add_prefix_space", "legacy"), [(True, True), (True, False), (False, True)]
)
def test_llamas_style_obeys_add_prefix_space_and_legacy(tmp_path, scheme, add_prefix_space, legacy):
    save_llama_style(tmp_path, scheme)
    save_files(tmp_path, {"add_prefix_space": add_prefix_space, "legacy": legacy})
    # Like SentencePiece, Llama 2's file adds to a leading space, and transformers 5 does not.
    is_unchanged = scheme == "normalizer" and add_prefix_space and legacy
    texts = ["the lever", "<s>the</s>the"] if is_unchanged else [*TEXTS, "<s>the</s>the"]
    assert_same_ids(tmp_path, transformers.LlamaTokenizer.from_pretrained(tmp_path), texts)


def test_legacy_alone_adds_no_space_to_a_tokenizer_that_has_none(tmp_path):
    save_llama_style(tmp_path, "never")
    save_files(tmp_path, {"legacy": True, "add_prefix_space": None})
    assert_same_ids(tmp_path, transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path))


def test_a_sentencepiece_model_obeys_the_flags_of_added_tokens(tmp_path):
    encode = save_sentencepiece(tmp_path).encode
    decoder = {"290": added("<x>", lstrip=True, rstrip=True), "291": added("<y>", single_word=True)}
    config = {"added_tokens_decoder": decoder, "add_bos_token": False, "add_eos_token": True}
    save_files(tmp_path, config | {"split_special_tokens": True})
    tokens = Tokenizer.load(tmp_path).encode("<s>a \n<x>  b<y> <y>", add_special_tokens=True)
    assert tokens == [*encode("<s>a"), 290, *encode("b<y> "), 291, 2]


@pytest.mark.parametrize(
    "config", [{"legacy": "no"}, {"added_tokens_decoder": {"300": {}}}, {"add_bos_token": 3}]
)
def test_a_malformed_setting_is_refused_by_name(tmp_path, config):
    save_llama_style(tmp_path, "first")
    save_files(tmp_path, config)
    with pytest.raises(LoadError, match=f"tokenizer_config.json.*{next(iter(config))}"):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize("save", [save_tokenizer, save_sentencepiece])
def test_other_threads_run_while_a_long_text_is_encoded(tmp_path, save):
    save(tmp_path)
    tokenizer, started, events = Tokenizer.load(tmp_path), threading.Event(), []
    thread = threading.Thread(target=lambda: started.wait() and events.append("other"))
    thread.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that this thread keeps the GIL unless it gives it up
    try:
        started.set()
        tokenizer.encode("the lever " * 50_000, add_special_tokens=False)
        events.append("encoded")
    finally:
        sys.setswitchinterval(interval)
    thread.join()
    assert events == ["other", "encoded"]
