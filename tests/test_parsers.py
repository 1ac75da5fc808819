"""Checks that reasoning and tool calls are parsed from each family's markup."""

import json
from itertools import pairwise

import pytest
from chat_templates import template_path
from helpers import GRANITE, SMOLLM
from hypothesis import example, given, settings
from hypothesis import strategies as st

from treadle.checkpoint.hub import Repository
from treadle.text import markup
from treadle.text.chat_template import ChatTemplate
from treadle.text.choice import Delta
from treadle.text.markup import Markup, OutputSpec, Tool
from treadle.text.messages import normalize_messages
from treadle.text.reasoning import ReasoningParser
from treadle.text.tool_calls import ToolCallParser

TOOLS = (Tool("f", None), Tool("g", None))
ERNIE = OutputSpec(Markup(True, True, markup.HERMES), True, TOOLS)
R1 = OutputSpec(Markup(True, False, markup.DEEPSEEK), True, TOOLS)
QWEN = OutputSpec(Markup(True, False, markup.HERMES), None, TOOLS)
MISTRAL = OutputSpec(Markup(tool_call_format=markup.MISTRAL), None, TOOLS)
GRANITE_SPEC = OutputSpec(Markup(tool_call_format=markup.GRANITE), None, TOOLS)
LLAMA = OutputSpec(Markup(tool_call_format=markup.LLAMA), None, TOOLS)

ARGUMENTS = r'{"a": "}\"]</tool_call> 雪", "b": [1, {"c": null}]}'
CALL_F = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
CALL_G = '{"name": "g", "arguments": {}}'
BOTH_CALLS = [("f", ARGUMENTS), ("g", "{}")]
TAGGED = f"<tool_call>\n{CALL_F}\n</tool_call>\n<tool_call>\n{CALL_G}\n</tool_call>"
# DeepSeek's markup, with square brackets standing for the ends of its tokens.
FENCED = (
    "[calls begin][call begin]function[sep]f\n```json\n@\n```[call end]\n"
    "[call begin]function[sep]g\n```json\n{}\n```[call end][calls end]"
).translate(
    {ord("["): "<\uff5ctool\u2581", ord("]"): "\uff5c>", ord(" "): "\u2581", ord("@"): ARGUMENTS}
)

# Each case is an output spec, what the model writes, and the expected reasoning, content and calls.
# A content of None means all that the model wrote.
CASES = [
    (ERNIE, "Hm.\n</think>\n\n<response>\nYes.\n\nNo.\n</response>\n", "Hm.", "Yes.\n\nNo.", []),
    (ERNIE, "Hm.\n</think>\n\nYes.", "Hm.", "Yes.", []),
    (ERNIE, f"Hm.\n</think>\n\n{TAGGED}\n", "Hm.", "", BOTH_CALLS),
    (ERNIE, f"</think><response>\nOn it.\n</response>\n{TAGGED}", "", "On it.", BOTH_CALLS),
    (ERNIE, f"</think>{TAGGED}\n<response>\nOn it.\n</response>", "", "On it.", BOTH_CALLS),
    (ERNIE, "</think>Yes.\n</response>", "", "Yes.", []),
    (ERNIE, '</think>["<response>", "</response>"]', "", '["<response>", "</response>"]', []),
    (ERNIE, "Cut off at </thi", "Cut off at </thi", "", []),
    (R1, "Hm.</think>Yes.", "Hm.", "Yes.", []),
    (R1, f"<think>\nHm.</think>On it.{FENCED}", "Hm.", "On it.", BOTH_CALLS),
    (QWEN, f"<think>\nMaybe {TAGGED}\n</think>\n\nNo.\n", f"Maybe {TAGGED}", "No.\n", []),
    (QWEN, f"<think>\n\n</think>\n\nOn it.\n{TAGGED}\nDone.", "", "On it.Done.", BOTH_CALLS),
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
    (QWEN, TAGGED.replace(CALL_F, CALL_F[:-1]), "", "", BOTH_CALLS),
    (GRANITE_SPEC, f"<tool_call>[{CALL_F}]</tool_call>", "", "", BOTH_CALLS[:1]),
    (MISTRAL, f'[TOOL_CALLS] [{CALL_F[:-1]}, "id": "abcdefghi"}}, {CALL_G}]', "", "", BOTH_CALLS),
    (MISTRAL, "[TOOL_CALLS] []", "", None, []),
    (GRANITE_SPEC, f"<|tool_call|>[\n  {CALL_F},\n  {CALL_G}\n]", "", "", BOTH_CALLS),
    (GRANITE_SPEC, f"<tool_call>[{CALL_F}]", "", "", BOTH_CALLS[:1]),
    (LLAMA, CALL_F.replace("arguments", "parameters"), "", "", BOTH_CALLS[:1]),
    (LLAMA, f"<|python_tag|>{CALL_F}; {CALL_G}", "", "", BOTH_CALLS),
    (LLAMA, '{"name": "Quill", "parameters": {"age": 3}}', "", None, []),
    (LLAMA, f"Like so: {CALL_F}", "", None, []),
]


def parse(output_spec, text, cuts=(), is_cut=False):
    """Return the reasoning, content and calls of a text that is fed in pieces, cut at `cuts`.

    With `is_cut`, a limit ended the text.
    """
    reasoning_parser = ReasoningParser(output_spec)
    call_parser = ToolCallParser(output_spec)
    whole = Delta()
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])]
    for index, piece in enumerate(pieces, 1):
        ending = {"is_last": True, "is_cut": is_cut} if index == len(pieces) else {}
        reasoning, answer = reasoning_parser.add(piece, **ending)
        content, calls = call_parser.add(answer, **ending)
        whole.extend(Delta(content, reasoning=reasoning, tool_calls=calls))
    return whole.reasoning, whole.text, [(call.name, call.arguments) for call in whole.tool_calls]


@pytest.mark.parametrize(
    ("output_spec", "text", "reasoning", "content", "calls"), CASES, ids=range(len(CASES))
)
def test_an_output_parses_as_expected_whole_and_letter_by_letter(
    output_spec, text, reasoning, content, calls
):
    expected = reasoning, text if content is None else content, calls
    assert parse(output_spec, text) == expected
    assert parse(output_spec, text, range(len(text))) == expected


FRAGMENTS = sorted(
    {CALL_F, CALL_G, TAGGED, FENCED, *'{}[]",; \n\\x', *ERNIE.markup.markers}
    | {marker for output_spec, *_ in CASES for marker in output_spec.markup.markers}
    | {text[:end] for _, text, *_ in CASES for end in (5, 25, 60, None)}
)


@settings(max_examples=600)
@example(R1, [FENCED[:40]], [])
@given(
    st.sampled_from([ERNIE, R1, QWEN, MISTRAL, GRANITE_SPEC, LLAMA]),
    st.lists(st.sampled_from(FRAGMENTS), max_size=8),
    st.lists(st.integers(0, 400), max_size=30),
)
def test_any_split_of_any_output_parses_alike(output_spec, fragments, cuts):
    text = "".join(fragments)
    if len(fragments) % 2:  # so that half of the cases get past the reasoning
        text = "</think>" + text
    whole = parse(output_spec, text)
    assert parse(output_spec, text, cuts) == whole == parse(output_spec, text, range(len(text)))
    if not whole[2] and not output_spec.markup.has_reasoning:
        assert whole[1] == text


def test_arguments_stream_before_the_call_ends():
    parser = ToolCallParser(QWEN)
    [first] = parser.add('<tool_call>\n{"name": "f", "arguments": {"a": "lo')[1]
    [second] = parser.add("ng")[1]
    assert (first.name, first.arguments, len(first.id)) == ("f", '{"a": "lo', 9)
    assert (second.name, second.arguments, second.index) == (None, "ng", 0)


def template_source(name):
    """Return the text of a chat template, by its name or by that of a model on the hub."""
    if "/" in name:
        path = Repository(name).folder / "tokenizer_config.json"
        return json.loads(path.read_text())["chat_template"]
    return template_path(name).read_text()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", Markup(tool_call_format=markup.HERMES)),
        ("hermes", Markup(tool_call_format=markup.HERMES)),
        ("hermes_reasoning", Markup(has_reasoning=True, tool_call_format=markup.HERMES)),
        (
            "response_tags",
            Markup(has_reasoning=True, has_response_tags=True, tool_call_format=markup.HERMES),
        ),
        ("deepseek_reasoning", Markup(has_reasoning=True, tool_call_format=markup.DEEPSEEK)),
        ("llama_json", Markup(tool_call_format=markup.LLAMA)),
        ("mistral", Markup(tool_call_format=markup.MISTRAL)),
        ("granite", Markup(tool_call_format=markup.GRANITE)),
        ("deepseek_bare", Markup(tool_call_format=markup.DEEPSEEK_31)),
        ("typed_tags", Markup(True, False, markup.DEEPSEEK_32)),
        ("DeepSeek-V3.1", Markup(True, False, markup.DEEPSEEK_31)),
        ("DeepSeek-V3.2", Markup(True, False, markup.DEEPSEEK_32)),
        ("Devstral-Small-2507", Markup(tool_call_format=markup.MISTRAL_ARGS)),
        ("Qwen3-Coder", Markup(tool_call_format=markup.QWEN_XML)),
        ("GLM-4.6", Markup(True, False, markup.GLM_45)),
        ("granite-3.3-2B-Instruct", Markup(True, True, markup.GRANITE)),
        ("DeepSeek-R1", Markup(has_reasoning=True, tool_call_format=markup.DEEPSEEK)),
        ("ERNIE-4.5", Markup(tool_call_format=markup.HERMES)),
        ("Llama-3.1", Markup(tool_call_format=markup.LLAMA)),
        ("Mistral-7B-Instruct-v0.3", Markup(tool_call_format=markup.MISTRAL)),
        ("Qwen2.5", Markup(tool_call_format=markup.HERMES)),
        ("Qwen2.5-VL", Markup(tool_call_format=markup.HERMES)),
        ("Qwen3", Markup(has_reasoning=True, tool_call_format=markup.HERMES)),
        (GRANITE, Markup(tool_call_format=markup.GRANITE)),
        (SMOLLM, Markup(tool_call_format=markup.HERMES)),
    ],
)
def test_the_parser_detected_from_a_template_reads_the_calls_that_it_renders(name, expected):
    template = ChatTemplate(template_source(name), {})
    assert template.markup == expected
    call = {"id": "call_from_elsewhere", "function": {"name": "f", "arguments": ARGUMENTS}}
    messages = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "RESULT", "tool_call_id": call["id"]},
    ]
    rendered = template.render(normalize_messages(messages)).partition("QUESTION")[2]
    if expected.tool_call_format.marker_is_optional:
        rendered = rendered[rendered.index("{") :]
    spec = OutputSpec(Markup(tool_call_format=expected.tool_call_format), False, TOOLS)
    assert parse(spec, rendered)[2] == BOTH_CALLS[:1]
