"""Reasoning and tool calls, from each family's own markup."""

import json
from itertools import pairwise

import pytest
from helpers import GRANITE, SMOLLM, shared_file
from hypothesis import example, given, settings
from hypothesis import strategies as st

from treadle.checkpoint.hub import Repository
from treadle.text import markup
from treadle.text.chat_template import ChatTemplate
from treadle.text.choice import Delta
from treadle.text.markup import Markup, OutputSpec, Tool
from treadle.text.messages import normalise
from treadle.text.reasoning import ReasoningParser
from treadle.text.tool_calls import ToolCallParser

TOOLS = (Tool("f", None), Tool("g", None))
ERNIE = OutputSpec(Markup(True, True, markup.HERMES), True, TOOLS)
R1 = OutputSpec(Markup(True, False, markup.DEEPSEEK), True, TOOLS)
QWEN = OutputSpec(Markup(True, False, markup.HERMES), None, TOOLS)
MISTRAL, GRANITE_TURN, LLAMA = (
    OutputSpec(Markup(calls=own), None, TOOLS)
    for own in (markup.MISTRAL, markup.GRANITE, markup.LLAMA)
)

ARGUMENTS = r'{"a": "}\"]</tool_call> 雪", "b": [1, {"c": null}]}'
F, G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", ARGUMENTS), ("g", "{}")]
TAGGED = f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>"
FENCED = (
    "[calls begin][call begin]function[sep]f\n```json\n@\n```[call end]\n"
    "[call begin]function[sep]g\n```json\n{}\n```[call end][calls end]"
).translate(
    {ord("["): "<\uff5ctool\u2581", ord("]"): "\uff5c>", ord(" "): "\u2581", ord("@"): ARGUMENTS}
)

# What the model writes; its reasoning, its text and its calls. None means all of it.
CASES = [
    (ERNIE, "Hm.\n</think>\n\n<response>\nYes.\n\nNo.\n</response>\n", "Hm.", "Yes.\n\nNo.", []),
    (ERNIE, "Hm.\n</think>\n\nYes.", "Hm.", "Yes.", []),
    (ERNIE, f"Hm.\n</think>\n\n{TAGGED}\n", "Hm.", "", BOTH),
    (ERNIE, f"</think><response>\nOn it.\n</response>\n{TAGGED}", "", "On it.", BOTH),
    (ERNIE, f"</think>{TAGGED}\n<response>\nOn it.\n</response>", "", "On it.", BOTH),
    (ERNIE, "</think>Yes.\n</response>", "", "Yes.", []),
    (ERNIE, '</think>["<response>", "</response>"]', "", '["<response>", "</response>"]', []),
    (ERNIE, "Cut off at </thi", "Cut off at </thi", "", []),
    (R1, "Hm.</think>Yes.", "Hm.", "Yes.", []),
    (R1, f"<think>\nHm.</think>On it.{FENCED}", "Hm.", "On it.", BOTH),
    (QWEN, f"<think>\nMaybe {TAGGED}\n</think>\n\nNo.\n", f"Maybe {TAGGED}", "No.\n", []),
    (QWEN, f"<think>\n\n</think>\n\nOn it.\n{TAGGED}\nDone.", "", "On it.Done.", BOTH),
    (QWEN, " A <think> tag, and a </think>.", "", None, []),
    (QWEN, "Write\n<tool_call> and {then} <tool_call>{]", "", None, []),
    (
        QWEN,
        '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>',
        "",
        "",
        [("f", '{"a": 1}')],
    ),
    (QWEN, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", "", [("f", '{"a": 1}')]),
    (QWEN, '<tool_call>{"name": "g"}</tool_call>', "", "", [("g", "{}")]),
    (QWEN, '<tool_call>{"name": "\\ud800"}</tool_call>', "", None, []),
    (QWEN, '<tool_call>{"name": "f", "arguments": {"a": "cut', "", "", [("f", '{"a": "cut')]),
    (QWEN, TAGGED.replace(F, F[:-1]), "", "", BOTH),
    (GRANITE_TURN, f"<tool_call>[{F}]</tool_call>", "", "", BOTH[:1]),
    (MISTRAL, f'[TOOL_CALLS] [{F[:-1]}, "id": "abcdefghi"}}, {G}]', "", "", BOTH),
    (MISTRAL, "[TOOL_CALLS] []", "", None, []),
    (GRANITE_TURN, f"<|tool_call|>[\n  {F},\n  {G}\n]", "", "", BOTH),
    (GRANITE_TURN, f"<tool_call>[{F}]", "", "", BOTH[:1]),
    (LLAMA, F.replace("arguments", "parameters"), "", "", BOTH[:1]),
    (LLAMA, f"<|python_tag|>{F}; {G}", "", "", BOTH),
    (LLAMA, '{"name": "Quill", "parameters": {"age": 3}}', "", None, []),
    (LLAMA, f"Like so: {F}", "", None, []),
]


def parse(turn, text, cuts=()):
    reasoning, calls, whole = ReasoningParser(turn), ToolCallParser(turn), Delta()
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])]
    for index, piece in enumerate(pieces, 1):
        delta, last = Delta(), index == len(pieces)
        delta.reasoning, answer = reasoning.add(piece, last=last)
        delta.text, delta.calls = calls.add(answer, last=last)
        whole.extend(delta)
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.calls]


@pytest.mark.parametrize(
    ("turn", "text", "reasoning", "content", "calls"), CASES, ids=range(len(CASES))
)
def test_an_answer_whole_and_letter_by_letter(turn, text, reasoning, content, calls):
    expected = reasoning, text if content is None else content, calls
    assert parse(turn, text) == expected
    assert parse(turn, text, range(len(text))) == expected


SCRAPS = sorted(
    {F, G, TAGGED, FENCED, *'{}[]",; \n\\x', *ERNIE.markup.markers}
    | {marker for turn, *_ in CASES for marker in turn.markup.markers}
    | {text[:end] for _, text, *_ in CASES for end in (5, 25, 60, None)}
)


@settings(max_examples=600)
@example(R1, [FENCED[:40]], [])
@given(
    st.sampled_from([ERNIE, R1, QWEN, MISTRAL, GRANITE_TURN, LLAMA]),
    st.lists(st.sampled_from(SCRAPS), max_size=8),
    st.lists(st.integers(0, 400), max_size=30),
)
def test_any_split_of_any_output_parses_alike(turn, scraps, cuts):
    text = "</think>" * (len(scraps) % 2) + "".join(scraps)
    whole = parse(turn, text)
    assert parse(turn, text, cuts) == whole == parse(turn, text, range(len(text)))
    if not whole[2] and not turn.markup.reasons:
        assert whole[1] == text


def test_arguments_stream_before_the_call_ends():
    parser = ToolCallParser(QWEN)
    [first] = parser.add('<tool_call>\n{"name": "f", "arguments": {"a": "lo')[1]
    [second] = parser.add("ng")[1]
    assert (first.name, first.arguments, len(first.id)) == ("f", '{"a": "lo', 9)
    assert (second.name, second.arguments, second.index) == (None, "ng", 0)


def template_source(name):
    if "/" in name:
        path = Repository(name).folder / "tokenizer_config.json"
        return json.loads(path.read_text())["chat_template"]
    return shared_file(f"data/templates/{name}.jinja").read_text()


@pytest.mark.parametrize(
    ("name", "reasons", "calls"),
    [
        ("DeepSeek-R1", True, markup.DEEPSEEK),
        ("ERNIE-4.5", False, None),
        ("Llama-3.1", False, markup.LLAMA),
        ("Mistral-7B-Instruct-v0.3", False, markup.MISTRAL),
        ("Qwen2.5", False, markup.HERMES),
        ("Qwen2.5-VL", False, None),
        ("Qwen3", True, markup.HERMES),
        (GRANITE, False, markup.GRANITE),
        (SMOLLM, False, None),
    ],
)
def test_a_template_implies_the_parser_that_reads_its_own_calls(name, reasons, calls):
    template = ChatTemplate(template_source(name), {})
    assert template.markup == Markup(reasons, False, calls)
    call = {"id": "call_from_elsewhere", "function": {"name": "f", "arguments": ARGUMENTS}}
    messages = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "RESULT", "tool_call_id": call["id"]},
    ]
    written = template.render(normalise(messages)).partition("QUESTION")[2]
    if calls:
        written = written[written.index("{") :] if calls.bare else written
        assert parse(OutputSpec(Markup(calls=calls), False, TOOLS), written)[2] == BOTH[:1]
