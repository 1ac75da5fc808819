"""Checks calls that a model wrote carelessly or could not finish, in every format."""

import json
from dataclasses import replace

import pytest
from test_markup_families import GPT, MISTRAL, QWEN, TURNS
from test_parsers import parse

from treadle.text import markup
from treadle.text.markup import Markup, OutputSpec, Tool
from treadle.text.plain_tools import write_instructions
from treadle.text.template_probe import CALL_FORMATS

PROPERTIES = {"spot": {"type": "string"}, "depth": {"type": "integer"}}
TOOLS = (Tool("sound", {"properties": PROPERTIES}),)
FIRST, SECOND = ("sound", '{"spot": "bay"}'), ("sound", '{"depth": 3, "spot": "cove"}')
# gpt-oss's calls are messages, which have tests of their own.
FORMATS = [call_format for call_format in CALL_FORMATS if call_format is not markup.HARMONY]
each_format = pytest.mark.parametrize("call_format", FORMATS, ids=lambda format: format.name)


def spec_of(call_format):
    """Return the spec of an answer that may have calls in this format, and has no reasoning."""
    return OutputSpec(Markup(tool_call_format=call_format), False, TOOLS)


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        (
            markup.QWEN_XML,
            "<tool_call><function=sound><parameter=spot>12</parameter>"
            "<parameter=depth>12</parameter></function></tool_call>",
        ),
        (markup.MISTRAL_ARGS, '[TOOL_CALLS]sound[ARGS]{"spot": "12", "depth": 12}'),
    ],
)
def test_a_call_has_the_types_of_its_schema(call_format, text):
    assert parse(spec_of(call_format), text) == ("", "", [("sound", '{"spot": "12", "depth": 12}')])


def test_a_tag_that_names_the_type_of_a_value_outranks_the_schema():
    call = ("sound", '{"spot": 12, "depth": "12"}')
    text = markup.DEEPSEEK_32.format_calls([call])
    assert parse(spec_of(markup.DEEPSEEK_32), text) == ("", "", [call])


@each_format
@pytest.mark.parametrize("tags", [markup.THINK_TAGS, markup.THINK_BRACKETS])
def test_calls_end_reasoning_that_was_never_closed(call_format, tags):
    spec = OutputSpec(Markup(True, False, call_format, tags), True, TOOLS)
    calls = call_format.format_calls([FIRST, SECOND])
    if not calls.startswith(call_format.openers):  # reasoning may hold any JSON without a marker
        calls = call_format.openers[0] + calls
    assert parse(spec, f"Hm.\n{calls}") == ("Hm.", "", [FIRST, SECOND])
    assert parse(spec, f"Say {calls}{tags.closing}No.") == (f"Say {calls}", "No.", [])


@each_format
@pytest.mark.parametrize("damage", ['b"ay@', "@bay@", "bay@@", 'bay"@', "bay", "bay@, @"])
def test_a_stray_quote_lets_no_markup_into_arguments(call_format, damage):
    """In `damage`, an @ is the format's own quote."""
    quote = getattr(call_format.argument_syntax, "quote", '"')
    calls = [call_format.format_calls([call]) for call in (FIRST, SECOND)]
    # Between two calls of one Python list there is no marker, so each gets a list of its own.
    is_python = call_format.argument_syntax is markup.LFM.argument_syntax
    text = markup.LFM.markers[0].join(calls) if call_format is markup.PYTHONIC else "".join(calls)
    text = text if is_python else call_format.format_calls([FIRST, SECOND])
    original = "bay" + quote * ("bay" + quote in text)
    text = text.replace(original, damage.replace("@", quote))
    _, content, parsed = whole = parse(spec_of(call_format), text)
    assert whole == parse(spec_of(call_format), text, range(len(text)))
    (_, broken), second = parsed
    assert (content, second) == ("", SECOND)
    assert not any(tag in broken for tag in (*call_format.markers[:2], "sound", "`"))


@each_format
def test_a_sound_string_may_hold_any_marker(call_format):
    syntax = call_format.argument_syntax
    tags = [tag for tag in call_format.markers[:2] if tag != getattr(syntax, "quote", None)]
    call = ("sound", json.dumps({"spot": '}} {"name": ' + " ".join(tags)}, ensure_ascii=False))
    assert parse(spec_of(call_format), call_format.format_calls([call] * 2))[2] == [call] * 2


@each_format
def test_the_example_in_the_plain_form_is_no_call(call_format):
    text = write_instructions([], call_format)
    assert parse(spec_of(call_format), text) == ("", text, [])


@each_format
def test_a_limit_anywhere_in_calls_leaves_no_markup(call_format):
    words = "" if call_format.marker_is_optional else "On it."
    calls = call_format.format_calls([FIRST, SECOND])
    for end in range(len(calls)):
        _, content, parsed = parse(spec_of(call_format), words + calls[:end], is_cut=True)
        assert content == words, calls[:end]
        for (name, arguments), (_, whole) in zip(parsed, [FIRST, SECOND], strict=False):
            assert name == "sound" and whole.startswith(arguments), calls[:end]


@pytest.mark.parametrize("spec", [GPT, MISTRAL, QWEN])
def test_a_limit_after_reasoning_leaves_no_markup(spec):
    text = TURNS[spec.markup]
    for end in range(text.index("On it."), len(text)):
        _, content, calls = parse(spec, text[:end], is_cut=True)
        assert "On it.".startswith(content.strip()), text[:end]
        assert {name for name, _ in calls} <= {"f", "g"}


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        (markup.HERMES, "One line\n\n"),
        (markup.HERMES, "Write <tool_call> and then"),
        (markup.LLAMA, '{"answer": "It is de'),
        (markup.LLAMA, '{"name": "Quill", "age'),
        (markup.PYTHONIC, "[1, 2, "),
    ],
)
def test_a_limit_drops_nothing_from_text_that_is_no_call(call_format, text):
    assert parse(spec_of(call_format), text, is_cut=True) == ("", text, [])
    assert parse(replace(spec_of(call_format), tools=()), text, is_cut=True) == ("", text, [])
