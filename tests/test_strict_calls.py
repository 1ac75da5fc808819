"""Checks that a strict tool's arguments are enforced in an answer that is otherwise free."""

import json
import random
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from test_grammars import accepts, compile
from test_markup_families import parse
from test_speculation import load_always_drafting

from treadle import SamplingParams
from treadle.text import markup
from treadle.text.grammar_compiler import GrammarCompiler, LLGuidanceMatcher
from treadle.text.markup import Markup, OutputSpec, Tool, ToolCallFormat
from treadle.text.tokenizer import Tokenizer

WEATHER = {
    "properties": {"unit": {"enum": ["c", "f"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
TOOLS = (Tool("get", WEATHER, strict=True), Tool("get_more", WEATHER))
FORMATS = {k: v for k, v in vars(markup).items() if isinstance(v, ToolCallFormat)}
GOOD, BAD = ("get", '{"unit": "c"}'), ("get", '{"unit": "kelvin"}')
FREE = ("get_more", json.dumps({"unit": "}) '\"", "steps": [{}, {"name": "get", "arguments": {}}]}))


class WordTokenizer:
    """Has each byte as a token, and then a few that reach from a name into the arguments."""

    words = (*(bytes([byte]) for byte in range(256)), b"(unit", b"(x", b"t()", b"')] Done", b"<s>")
    vocab_size = len(words)
    special_ids = frozenset([vocab_size - 1])
    token_bytes = words.__getitem__

    def token_ids(self, pieces):
        return set()

    def encode(self, text, add_special_tokens):
        return list(text.encode())


@pytest.fixture(scope="module")
def compiler():
    return GrammarCompiler(Tokenizer.bytewise(), (), ())


def spec_of(call_format):
    reasoning = markup.CHANNELS if call_format is markup.HARMONY else markup.THINK_TAGS
    return OutputSpec(Markup(True, False, call_format, reasoning), None, TOOLS)


def after(matcher, text):
    """Return the matcher of a new answer that starts with this text."""
    matcher = matcher.copy()
    for byte in text.encode():
        matcher.accept_token(byte)
    return matcher


@pytest.mark.parametrize("name", FORMATS)
def test_only_the_calls_to_a_strict_tool_are_enforced(compiler, name):
    call_format = FORMATS[name]
    matcher = compile(compiler, spec_of(call_format))
    lists = [[GOOD], [BAD], [FREE]]
    if call_format.has_parallel_calls:
        lists += [[FREE, GOOD, FREE], [FREE, BAD], [GOOD, BAD]]
    for calls in lists:
        text = call_format.format_calls(calls)
        assert accepts(matcher, text + " get { (a) get(x)") == (BAD not in calls), text
    if call_format.markers[0] in call_format.opening:
        first, second = (call_format.format_calls([call]) for call in (GOOD, BAD))
        assert accepts(matcher, f"<think>get(</think>Hi {first} and {first}")
        assert not accepts(matcher, f"<think>get(</think>Hi {first} and {second}")


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_follows_a_strict_name_parses_as_a_call_that_fits(compiler, name):
    spec, rng = spec_of(FORMATS[name]), random.Random(0)
    text = FORMATS[name].format_calls([GOOD])
    text = text[: text.index("get") + 4]
    matcher = after(compile(compiler, spec), text)
    raw = bytearray(text.encode())
    while not (mask := matcher.allowed_tokens())[1]:
        byte = int(rng.choice(np.flatnonzero(mask[0][:256])))
        matcher.accept_token(byte)
        raw.append(byte)
    [(called, arguments)] = parse(spec, raw.decode() + FORMATS[name].closing)[2]
    assert called == "get"
    jsonschema.validate(json.loads(arguments), WEATHER)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("GRANITE", 'Sure. <tool_call>\n [ { "name" :"get", "arguments": {"unit": "U"}}]'),
        ("GRANITE", '<|tool_call|>{"name":"get", "arguments": {"unit": "U"}}'),
        (
            "HERMES",
            '<tool_call>{"name": "x", "arguments": {"a": "}}'
            '<tool_call>{"name": "get", "arguments": {"unit": "U"}}',
        ),
        ("PHI", 'functools[{"name": "get", "arguments": {"unit": "U"}}]'),
        ("PHI", ' [{"name": "get", "arguments": {"unit": "U"}}]'),
        ("LLAMA", '{"type": "function", "name": "get", "parameters": {"unit": "U"}}'),
        ("LLAMA", '<think>a</think>\n{"name": "get", "parameters": {"unit": "U"}}'),
        ("LLAMA", 'So <|python_tag|>{"name": "get", "parameters": {"unit": "U"}}'),
        ("PYTHONIC", "get (unit='U')"),
        ("MISTRAL_ARGS", '[TOOL_CALLS] get[CALL_ID]abcdefghi[ARGS]{"unit": "U"}'),
        ("HARMONY", ' to=functions.get<|channel|>commentary json<|message|>{"unit": "U"}'),
        ("HARMONY", '<|channel|>analysis to=getjson<|message|>{"unit": "U"}'),
    ],
)
def test_a_models_own_spelling_of_the_opening_is_caught(compiler, name, text):
    matcher = compile(compiler, spec_of(FORMATS[name]))
    assert [accepts(matcher, text.replace("U", unit)) for unit in "ck"] == [True, False]


def test_arguments_cannot_come_before_the_name(compiler):
    matcher = compile(compiler, spec_of(markup.GRANITE))
    call = '{"arguments": {"unit": "k"}, "name": "get"}'
    assert not accepts(matcher, f"<tool_call>[{call}]")
    assert accepts(matcher, f"It would be {call}")


@pytest.mark.parametrize("name", ["LLAMA", "PYTHONIC", "QWEN_XML", "HARMONY", "GLM_47"])
def test_free_text_allows_every_token_without_asking_the_grammar(compiler, name, monkeypatch):
    matcher = compile(compiler, spec_of(FORMATS[name])).copy()
    monkeypatch.delattr(LLGuidanceMatcher, "accept_token")
    text = 'Hi (a), get(x) {"name": "get", <function=get> to=functions.get <tool_call> no'
    for token in (*text.encode(), 0xFF, 5000):
        mask, may_end = matcher.allowed_tokens()
        assert mask.all() and may_end and len(mask) > 5000
        matcher.accept_token(token)
        assert not matcher.is_complete()


def test_tokens_may_straddle_either_end_of_a_call():
    compiler = GrammarCompiler(WordTokenizer(), (), ())
    matcher = compile(compiler, spec_of(markup.PYTHONIC))
    unit, x, empty, done, special = range(256, 261)
    assert not after(matcher, "[ge").allowed_tokens()[0][empty]
    named = after(matcher, "[get")
    assert named.allowed_tokens()[0][[x, ord("_"), special]].tolist() == [False, True, True]
    named.accept_token(special)  # which the parser does not see either
    named.accept_token(unit)
    assert not named.allowed_tokens()[0][special]
    for token in (*b"='c", done):
        named.accept_token(token)
    assert named.allowed_tokens()[0].all()


def test_a_replica_compiles_the_same_matcher_from_its_source(compiler):
    spec = replace(spec_of(markup.DEEPSEEK), thinking=True)
    original = compile(compiler, spec)
    other = GrammarCompiler(Tokenizer.bytewise(), (), ())
    matcher = other.compile(original.grammar, is_json=original.is_json, trusted=True)
    texts = [markup.DEEPSEEK.format_calls([call]) for call in (GOOD, BAD)]
    assert [accepts(matcher, text) for text in texts] == [True, False]


@pytest.mark.parametrize(
    "options", [{}, {"min_tokens": 40}, {"ignore_eos": True}, {"allowed_token_ids": [5, 9]}]
)
def test_an_answer_without_a_call_has_the_tokens_that_it_would_have_had(tiny, options):
    llm = load_always_drafting(tiny, speculative_model=str(tiny), num_speculative_tokens=3)
    frontend = llm._frontend
    bias = dict.fromkeys(frontend.eos_ids, 4)
    params = SamplingParams(n=4, seed=0, max_tokens=40, logit_bias=bias, **options)
    choices = frontend.create_choices([frontend.text_prompt("Hi")], params)
    frontend.constrain(choices, spec_of(markup.LLAMA), None, "tools")
    assert choices[0].request.grammar_matcher
    list(llm._stepper.stream(choices))
    expected = [list(output.token_ids) for output in llm.generate("Hi", params)[0].outputs]
    assert [[token.id for token in choice.answer.tokens] for choice in choices] == expected
