"""Checks tokenizers, stop strings and chat templates."""

import copy

import pytest
import tokenizers
import transformers
from chat_templates import template_path
from helpers import GRANITE, SMOLLM
from hypothesis import given
from hypothesis import strategies as st

from treadle import RequestError
from treadle.checkpoint.hub import Repository
from treadle.text.chat_template import ChatTemplate
from treadle.text.detokenizer import Detokenizer, StopStringMatcher
from treadle.text.messages import normalize_messages
from treadle.text.tokenizer import Tokenizer
from treadle.text.tokenizer_json import JsonVocabulary

# Granite's vocabulary lacks the bytes that start the unassigned planes.
CHARACTERS = st.characters(codec="utf-8", max_codepoint=0x3FFFF, exclude_characters="▁")


def sentencepiece_tokenizer():
    """Return a tokenizer built like Mistral's: a word marker, and bytes for whatever it lacks."""
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True)
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="never")
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.enable_truncation(4)  # which must be ignored
    return Tokenizer(JsonVocabulary(backend), {})


@pytest.fixture(scope="module", params=[GRANITE, "sentencepiece", "bytes"])
def tokenizer(request):
    """Return a real byte-level tokenizer, a SentencePiece-style one, and the bytewise one."""
    builders = {"sentencepiece": sentencepiece_tokenizer, "bytes": Tokenizer.bytewise}
    if request.param in builders:
        return builders[request.param]()
    return Tokenizer.load(Repository(request.param).folder)


@given(st.text(st.one_of(st.sampled_from(" ab\n🦊𠮷é"), CHARACTERS)))
def test_detokenizing_token_by_token_restores_the_text(tokenizer, text):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=False)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert "".join(map(detokenizer.add, tokens)) == text


@pytest.mark.parametrize("model", [SMOLLM, GRANITE])
def test_every_token_is_spelt_as_transformers_spells_it(model):
    ours = Tokenizer.load(Repository(model).folder)
    theirs = transformers.AutoTokenizer.from_pretrained(model)
    assert ours.vocab_size == len(theirs)
    ids = range(ours.vocab_size)
    spelt = [ours.token_bytes(id).decode(errors="replace") for id in ids]
    assert spelt == theirs.backend_tokenizer.decode_batch([[id] for id in ids], False)


@given(
    st.lists(st.text("abc", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    st.booleans(),
)
def test_stop_strings_cut_at_the_same_place_however_the_text_is_split(pieces, stops, include):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if include else end - max(map(len, matches))]
            break
    matcher = StopStringMatcher(stops, include_stop=include)
    sent = ""
    for piece in pieces:
        safe_text, stop = matcher.add(piece)
        sent += safe_text
        if stop:
            break
    assert sent + matcher.flush() == expected


CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"é": "<1>"}}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Call f."},
]
TOOL_TURNS = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "3", "tool_call_id": "abcdefghi"},
]


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "hermes",
        "hermes_reasoning",
        "response_tags",
        "llama_json",
        "mistral",
        "deepseek_reasoning",
        "granite",
        "Qwen3",
        "Qwen2.5",
        "Llama-3.1",
        "Mistral-7B-Instruct-v0.3",
        "ERNIE-4.5",
        "DeepSeek-R1",
    ],
)
def test_a_template_renders_as_in_transformers(name):
    source = template_path(name).read_text()
    theirs = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    ours = ChatTemplate(source, {"bos_token": theirs.bos_token, "eos_token": theirs.eos_token})
    # For these templates Treadle rewrites earlier calls, which transformers does not.
    rewrites_calls = name in ("plain", "deepseek_reasoning", "granite", "DeepSeek-R1", "ERNIE-4.5")
    messages = CONVERSATION + ([] if rewrites_calls else TOOL_TURNS)
    expected = theirs.apply_chat_template(
        messages, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    as_sent = copy.deepcopy(messages)
    for call in as_sent[-2].get("tool_calls", []):
        call["function"]["arguments"] = '{"é": "<1>"}'
    assert ours.render(normalize_messages(as_sent)) == expected


def test_a_template_cannot_reach_python():
    template = ChatTemplate("{{ messages.__class__.__mro__[1].__subclasses__() }}", {})
    with pytest.raises(RequestError, match="unsafe"):
        template.render(normalize_messages(CONVERSATION))
