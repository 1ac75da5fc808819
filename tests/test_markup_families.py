"""Checks the markup whose calls are not one JSON object: its parsers, grammars and round trips."""

import json
import random
import time
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from chat_templates import template_path
from serving import serve
from test_grammars import accepts, compile
from test_parsers import parse
from tiny_models import save_tiny, save_tokenizer

from treadle import RequestError
from treadle.frontend import Frontend
from treadle.text import markup
from treadle.text.chat_template import ChatTemplate
from treadle.text.grammar_compiler import GrammarCompiler
from treadle.text.markup import Markup, OutputSpec, Tool
from treadle.text.tokenizer import Tokenizer
from treadle.text.tool_calls import ToolCallParser

PARAMETERS = {
    "properties": {
        "a": {"type": "string"},
        "b": {"type": "array"},
        "n": {"anyOf": [{"$ref": "#/$defs/count"}, {"type": "null"}]},
        "ok": {"type": "boolean"},
        "s": {"type": ["string", "null"]},
    },
    "$defs": {"count": {"type": "integer"}},
}
TOOLS = (Tool("f", PARAMETERS), Tool("g", None))
QWEN = OutputSpec(Markup(True, False, markup.QWEN_XML), True, TOOLS)
GLM_47 = OutputSpec(Markup(True, False, markup.GLM_47), True, TOOLS)
GLM_45 = OutputSpec(Markup(True, False, markup.GLM_45), None, TOOLS)
GEMMA = OutputSpec(Markup(True, False, markup.GEMMA, markup.THOUGHT_CHANNEL), None, TOOLS)
GPT = OutputSpec(Markup(True, False, markup.HARMONY, markup.CHANNELS), None, TOOLS)
LFM = OutputSpec(Markup(True, False, markup.LFM), None, TOOLS)
MISTRAL = OutputSpec(Markup(True, False, markup.MISTRAL_ARGS, markup.THINK_BRACKETS), None, TOOLS)
PHI = OutputSpec(Markup(tool_call_format=markup.PHI), None, TOOLS)
DEEPSEEK = OutputSpec(Markup(True, False, markup.DEEPSEEK_31), True, TOOLS)
DSML = OutputSpec(Markup(True, False, markup.DEEPSEEK_32), True, TOOLS)
PYTHONIC = OutputSpec(Markup(tool_call_format=markup.PYTHONIC), None, TOOLS)

ARGUMENTS = '{"a": "12", "b": ["雪, }", {"c": null}], "n": 3}'
CALLS = [("f", ARGUMENTS), ("g", "{}")]
LIST = '["雪, }", {"c": null}]'
XML_G = "<tool_call>\n<function=g>\n</function>\n</tool_call>"
NEXT = "<|end|><|start|>assistant"
ANALYSIS = f"<|channel|>analysis<|message|>Hm.{NEXT}"


def xml(**values):
    """Return a call to `f` as Qwen3.5 writes it, with these texts as its values."""
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


# What each family writes for the reasoning "Hm.", the content "On it." and CALLS.
TURNS = {
    QWEN.markup: f"Hm.\n</think>\n\nOn it.\n\n{xml(a=12, b=LIST, n=3)}\n{XML_G}",
    GLM_47.markup: "Hm.</think>On it.<tool_call>f<arg_key>a</arg_key><arg_value>12</arg_value>"
    f"<arg_key>b</arg_key><arg_value>{LIST}</arg_value><arg_key>n</arg_key><arg_value>3"
    "</arg_value></tool_call><tool_call>g</tool_call>",
    GEMMA.markup: '<|channel>thought\nHm.\n<channel|>On it.<|tool_call>call:f{a:<|"|>12<|"|>,'
    'b:[<|"|>雪, }<|"|>,{c:null}],n:3}<tool_call|><|tool_call>call:g{}<tool_call|>',
    GPT.markup: f"{ANALYSIS}<|channel|>commentary<|message|>On it.{NEXT} to=functions.f"
    f"<|channel|>commentary json<|message|>{ARGUMENTS}",
    LFM.markup: "<think>Hm.</think>On it.<|tool_call_start|>"
    "[f(a='12', b=['雪, }', {\"c\": null}], n=3), g()]<|tool_call_end|>",
    MISTRAL.markup: f"[THINK]Hm.[/THINK]On it.[TOOL_CALLS]f[ARGS]{ARGUMENTS}"
    "[TOOL_CALLS]g[ARGS]{}",
    PHI.markup: f'On it.<|tool_call|>[{{"name": "f", "arguments": {ARGUMENTS}}}, '
    '{"name": "g", "arguments": {}}]<|/tool_call|>',
}


def call(**arguments):
    """Return the parsed form of one call to `f`."""
    return [("f", json.dumps(arguments, ensure_ascii=False))]


# Each case is as in test_parsers.py.
CASES = [
    (QWEN, "</think>" + xml(ok=True, n="None", s=7), "", "", call(ok=True, n=None, s="7")),
    (QWEN, "</think>" + xml(a='\n "x"\\\n', s="null"), "", "", call(a='\n "x"\\\n', s=None)),
    (QWEN, "</think>" + xml(n="NaN", x=[1], y='"q"'), "", "", call(n="NaN", x=[1], y='"q"')),
    (QWEN, "</think>" + xml(a=1, n=2).replace("\n</parameter>", ""), "", "", call(a="1", n=2)),
    (QWEN, "</think><tool_call><function=f><parameter=a>cut", "", "", [("f", '{"a": "cut')]),
    (QWEN, f"Hm.\n\n{XML_G}\n{XML_G}\n", "Hm.", "", CALLS[1:] * 2),
    (QWEN, f"Use <tool_call>, so:\n{XML_G}", "Use <tool_call>, so:", "", CALLS[1:]),
    (QWEN, f"Say {XML_G}\n</think>\n\nNo.", f"Say {XML_G}", "No.", []),
    (QWEN, f"Say {XML_G} and so", f"Say {XML_G} and so", "", []),
    (replace(QWEN, must_call=True), XML_G, XML_G, "", []),
    (GLM_45, "Write <tool_call> tags\nlike this, or <tool_call>g", "", None, []),
    (
        GLM_45,
        "\n<think>Hm.</think>\n<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>\n1\n</arg_value>\n"
        "</tool_call>\n<tool_call>g\n</tool_call>",
        "Hm.",
        "",
        [*call(a="\n1\n"), *CALLS[1:]],
    ),
    (replace(GEMMA, thinking=False), "<|channel>thought\n<channel|>Yes.", "", "Yes.", []),
    (GEMMA, '<|tool_call>call:f{a:<|"|>\\n"\n<|"|>}<tool_call|>', "", "", call(a='\\n"\n')),
    (GEMMA, '<|tool_call>call:f{ "a": Oslo, b:[1<tool_call|>', "", "", call(a="Oslo", b=[1])),
    (LFM, r"<|tool_call_start|>[f(a='it's\n\'\d')]", "", "", call(a="it's\n'\\d")),
    (LFM, '<|tool_call_start|>[f(a="\\xe9")]', "", "", [("f", '{"a": "\\u00e9"}')]),
    (LFM, "<|tool_call_start|>[f(b=(True, {'k': None},))]", "", "", call(b=[True, {"k": None}])),
    (PYTHONIC, "[f(n=1), g()]", "", "", [*call(n=1), *CALLS[1:]]),
    (PYTHONIC, "[for(x)] is no call", "", None, []),
    (MISTRAL, "[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}", "", "", CALLS[1:]),
    (PHI, 'import functools\nfunctools[{"name": "g"}]', "", "import functools", CALLS[1:]),
    (GPT, f"{ANALYSIS}<|channel|>final<|message|>\nYes.\n<|end|>", "Hm.", "\nYes.\n", []),
    (GPT, f"{ANALYSIS}{ANALYSIS}<|channel|>final Yes, so.", "Hm.\nHm.", "Yes, so.", []),
    (GPT, "<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>Yes.", "Hm.", "Yes.", []),
    (GPT, f"{ANALYSIS}<|channel|>commentary", "Hm.", "", []),
    (GPT, "to be sure", "", None, []),
    (GPT, "<|channel|>analysis to=python code<|message|>1 + 1", "1 + 1", "", []),
    *(
        (GPT, f"{ANALYSIS}{header}{ARGUMENTS}", "Hm.", "", CALLS[:1])
        for header in (
            "<|channel|>commentary to=functions.f <|constrain|>json<|message|>",
            "<|channel|>analysis to=functions.f<|channel|>commentary?<|message|>\n",
            "<|channel|>commentary to=functions.fjson<|message|>",
            "<|channel|>commentary to=f <|constrain|>json",
        )
    ),
]


@pytest.mark.parametrize(
    ("spec", "text", "reasoning", "content", "calls"), CASES, ids=range(len(CASES))
)
def test_odd_outputs_parse_as_expected(spec, text, reasoning, content, calls):
    assert parse(spec, text) == (reasoning, text if content is None else content, calls)


@pytest.mark.parametrize("spec", [QWEN, GLM_47, GEMMA, GPT, LFM, MISTRAL, PHI])
def test_damaged_outputs_parse_alike_however_they_are_split(spec):
    generator = random.Random(0)
    texts = [TURNS[spec.markup], *(text for other, text, *_ in CASES if other is spec)]
    for _ in range(40):
        first, second = generator.choices(texts, k=2)
        text = first[: generator.randrange(len(first))] + second[generator.randrange(len(second)) :]
        assert parse(spec, text) == parse(spec, text, range(len(text))), text


@pytest.mark.parametrize("spec", [QWEN, GEMMA, LFM])
def test_a_string_streams_before_it_ends(spec):
    text = spec.markup.tool_call_format.format_calls(call(a="long"))
    [piece] = ToolCallParser(spec).add(text[: text.index("long") + 2])[1]
    assert (piece.name, piece.arguments) == ("f", '{"a": "lo')


def test_a_model_keeps_its_own_call_id_unless_it_repeats():
    first, second = ToolCallParser(MISTRAL).add("[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}" * 2)[1]
    assert first.id == "abcdefghi" != second.id


@pytest.mark.parametrize(
    ("spec", "start", "repeated"),
    [
        (QWEN, "", "<tool_call><function=g>"),
        (GLM_45, "", "<tool_call>x"),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"a": "', "}[TOOL_CALLS]f[ARGS]{"),
        (PHI, '<|tool_call|>[{"name": "f", "arguments": {"a": "', "} "),
        (GEMMA, "<|tool_call>call:f{b:", "["),
        (GPT, "", "<|channel|>x"),
    ],
)
def test_parsing_takes_linear_time(spec, start, repeated):
    def seconds(length):
        text = start + repeated * (length // len(repeated))
        begin = time.process_time()
        parse(spec, text, range(0, len(text), 4))
        return time.process_time() - begin

    assert seconds(8000) < 50 * seconds(500) + 0.05


def frontend_of(name, edit=str):
    """Return a frontend with this chat template after any edit, and a token for each byte."""
    template = ChatTemplate(edit(template_path(name).read_text()), {})
    return Frontend(
        Tokenizer.bytewise(), template, 256, 9999, frozenset(), {}, None, template.markup, {}
    )


def render(frontend, *messages, **variables):
    """Return the prompt for a question and these further messages, with TOOLS unless told."""
    tools = [{"function": {"name": tool.name, "parameters": {}}} for tool in TOOLS]
    messages = [{"role": "user", "content": "Hi"}, *messages]
    variables = {"tools": tools} | variables
    return frontend.chat_prompt(messages, variables=variables, parse_reasoning=True)


def history(calls, **fields):
    """Return an assistant's message with these calls and fields, and then a result for each."""
    entries = [
        {"id": name, "function": {"name": name, "arguments": arguments}}
        for name, arguments in calls
    ]
    results = [{"role": "tool", "tool_call_id": name, "content": "RESULT"} for name, _ in calls]
    return [{"role": "assistant", "tool_calls": entries, **fields}, *results]


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        *((name, QWEN) for name in ("parameter_tags", "Qwen3.5-4B", "Qwen3.6", "Qwen3.8")),
        *((name, GLM_47) for name in ("arg_tags", "GLM-4.7-Flash")),
        *((name, GEMMA) for name in ("thought_channel", "gemma-4-31B-it", "gemma-4-E2B-it")),
        *((name, GPT) for name in ("harmony", "gpt-oss")),
        ("pythonic", LFM),
        ("mistral_args", MISTRAL),
        ("system_tools", PHI),
    ],
)
def test_an_answer_sent_back_renders_as_the_model_wrote_it(name, spec):
    frontend = frontend_of(name)
    assert frontend.markup == spec.markup
    prompt, written = render(frontend, enable_thinking=True), TURNS[spec.markup]
    assert prompt.output_spec.thinking == spec.thinking
    reasoning, content, calls = parse(spec, written)
    assert reasoning == "Hm." * spec.markup.has_reasoning
    assert (content, calls) == ("On it.", CALLS[:1] if spec is GPT else CALLS)

    messages = history(calls, content=content, reasoning_content=reasoning)
    resumed = render(frontend, *messages, enable_thinking=True)
    assert resumed.text.startswith(prompt.text + written)
    if spec is GEMMA:
        assert resumed.text.endswith("<tool_response|><|channel>thought\n")
        assert resumed.output_spec.thinking
    assert render(frontend, *history([("f", '{"a": "cut')])).text
    if spec.markup.has_reasoning and "E2B" not in name:  # whose prompt has no empty block
        assert render(frontend, enable_thinking=False, tools=None).output_spec.thinking is False


OWN_TURN = "{{- message.content }}"
ENDED_TURN = OWN_TURN + "{{ '<turn|>[model]' if message.content }}"


def test_older_gemma_templates_get_the_content_before_a_call_as_reasoning():
    frontend = frontend_of("thought_channel", lambda source: source.replace(OWN_TURN, ENDED_TURN))
    text = render(frontend, *history(CALLS, content="On it.", reasoning="Hm.")).text
    assert "thought\nHm.\nOn it.\n<channel|><|tool_call>" in text


def test_a_template_with_no_field_for_reasoning_gets_that_of_the_last_turn_in_the_content():
    frontend = frontend_of("hermes_reasoning")
    earlier = history(CALLS, reasoning="Old.")
    later = history(CALLS, reasoning="New.", content="On it.")
    text = render(frontend, *earlier, {"role": "user", "content": "More"}, *later).text
    assert "<think>\nNew.\n</think>\nOn it." in text
    assert "Old." not in text


def test_tools_reach_a_template_that_reads_them_from_a_message():
    assert '<|tool|>[{"function": {"name": "f"' in render(frontend_of("system_tools")).text


@pytest.mark.parametrize("name", ["harmony", "gpt-oss"])
def test_harmony_shows_every_past_call_and_can_call_without_reasoning(name):
    frontend = frontend_of(name)
    text = render(frontend, *history(CALLS), enable_thinking=False).text
    assert text.index("RESULT") < text.index("to=functions.g") < text.rindex("RESULT")
    assert text.endswith(ANALYSIS.replace("Hm.", ""))


@pytest.mark.parametrize(
    ("name", "effort", "expected"),
    [
        ("parameter_tags", "high", "[effort]xhigh"),
        ("parameter_tags", "minimal", "[effort]low"),
        ("harmony", "xhigh", "[effort]high"),
        ("Qwen3.8", "high", "set to xhigh"),
        ("gpt-oss", "low", "Reasoning: low"),
    ],
)
def test_a_template_gets_the_nearest_effort_and_a_later_system_message(name, effort, expected):
    later = {"role": "developer", "content": "LATER"}
    text = render(frontend_of(name), later, reasoning_effort=effort).text
    assert expected in text
    assert "LATER" in text


def test_parser_names_choose_formats_and_keep_the_variant_of_a_template():
    assert MISTRAL.markup.with_parsers("mistral", "mistral") == MISTRAL.markup
    assert Markup().with_parsers("openai_gptoss", "openai") == GPT.markup
    assert Markup().with_parsers("gemma4", "gemma4") == GEMMA.markup
    assert GEMMA.markup.with_parsers("qwen3", "qwen3_xml") == QWEN.markup
    assert GLM_47.markup.with_parsers("glm45", "glm45") == GLM_47.markup
    assert Markup().with_parsers("ernie-x1", "ernie-x1") == Markup(True, True, markup.HERMES)
    assert Markup().with_parsers("deepseek_v3", "deepseek_v32") == DSML.markup
    assert frontend_of("granite-4.0").markup == Markup().with_parsers(None, "granite4")


STRICT = {
    "properties": {
        "text": {"type": "string", "minLength": 1, "maxLength": 3},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "Unit": {"enum": ["1", "it's", None]},
        "n": {"type": ["integer", "boolean"], "minimum": 7, "maximum": 9},
        "tree": {"$ref": "#/$defs/tree"},
    },
    "required": ["code", "tree"],
    "additionalProperties": False,
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {
                "k": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}
            },
            "additionalProperties": False,
        }
    },
}


@pytest.fixture(scope="module")
def compiler():
    """Return a compiler for which each byte is the token with that id."""
    return GrammarCompiler(Tokenizer.bytewise(), (), ())


def random_answer(matcher, generator):
    """Return a random text that a grammar allows, in ASCII wherever it may be."""
    matcher, text = matcher.copy(), bytearray()
    while not (mask := matcher.allowed_tokens())[1]:
        allowed = mask[0][:128] if mask[0][:128].any() else mask[0]
        text.append(byte := int(generator.choice(np.flatnonzero(allowed))))
        matcher.accept_token(byte)
    return text.decode()


@pytest.mark.parametrize("spec", [QWEN, GLM_47, GLM_45, GEMMA, GPT, LFM, MISTRAL, DEEPSEEK, DSML])
def test_whatever_the_grammar_allows_parses_as_a_call_that_fits_its_schema(compiler, spec):
    spec = replace(spec, thinking=False, tools=(Tool("f", STRICT),), must_call=True)
    matcher, generator = compile(compiler, spec), random.Random(0)
    for _ in range(3):
        text = random_answer(matcher, generator)
        _, content, calls = parse(spec, text)
        assert (content, {name for name, _ in calls}) == ("", {"f"}), text
        for _, arguments in calls:
            jsonschema.validate(json.loads(arguments), STRICT)


@pytest.mark.parametrize("spec", [QWEN, GLM_47, GEMMA, GPT, LFM, MISTRAL, DEEPSEEK, DSML])
def test_the_grammar_takes_free_reasoning_and_then_a_structure_or_native_calls(compiler, spec):
    tags, call_format = spec.markup.reasoning_format, spec.markup.tool_call_format
    thought = tags.opening * (not spec.thinking) + "<b>?" + tags.closing
    matcher = compile(compiler, spec, choice=["yes"])
    assert accepts(matcher, thought + call_format.format_calls(CALLS[:1]))
    assert not accepts(matcher, thought + call_format.format_calls(call(n="x")))
    assert accepts(matcher, answer := thought + tags.answer_opening + "yes")
    assert parse(spec, answer) == ("<b>?", "yes", [])


@pytest.mark.parametrize("spec", [QWEN, GEMMA, LFM])
def test_the_grammar_keeps_a_long_string_within_its_bounds(compiler, spec):
    schema = {"properties": {"a": {"type": "string", "minLength": 2, "maxLength": 70}}}
    spec = replace(spec, thinking=False, tools=(Tool("f", schema),))
    matcher = compile(compiler, spec)
    for length in (1, 2, 70, 71):
        text = spec.markup.tool_call_format.format_calls(call(a="<" * length))
        assert accepts(matcher, text) == (2 <= length <= 70)


@pytest.mark.parametrize(
    "parameters",
    [{"properties": []}, {"properties": {"a": {"maxLength": "1"}}}],
)
def test_invalid_parameters_are_refused_but_still_parsed(compiler, parameters):
    spec = replace(QWEN, thinking=False, tools=(Tool("f", parameters),))
    assert parse(spec, xml(a="x"))[2] == call(a="x")
    with pytest.raises(RequestError):
        compile(compiler, spec)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Return a random model with Gemma's and gpt-oss's special tokens, which lists `<|end|>`."""
    folder = save_tiny(tmp_path_factory.mktemp("markup"), eos_token_id=[256, 258])
    others = ["<|call|>", "<bos>", "<|turn>", "<|tool_response>"]
    return save_tokenizer(folder, "<|end|>", *GPT.markup.markers, *GEMMA.markup.markers, *others)


@pytest.mark.parametrize(
    ("name", "spec", "stop"),
    [("harmony", GPT, "<|call|>"), ("thought_channel", GEMMA, "<|tool_response>")],
)
def test_a_served_turn_runs_to_the_token_that_awaits_results(model, name, spec, stop):
    script = Tokenizer.load(model).encode(f"{TURNS[spec.markup]}{stop}X", add_special_tokens=False)
    tools = [{"type": "function", "function": {"name": "f"}}]
    with (
        serve(model, chat_template=str(template_path(name))) as server,
        server.scripted_output(script),
    ):
        [choice] = server.chat("Hi", tools=tools, max_tokens=300).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Hm.", "On it.")
    assert message.tool_calls[0].function.arguments == ARGUMENTS


def test_a_text_for_gemma_starts_with_one_bos(model):
    tokenizer = Tokenizer.load(model)
    expected = tokenizer.encode("<bos>Hi", add_special_tokens=False)
    for text in ("Hi", "<bos>Hi"):
        assert tokenizer.encode(text, add_special_tokens=True) == expected
    assert tokenizer.encode("Hi", add_special_tokens=False) == expected[1:]
