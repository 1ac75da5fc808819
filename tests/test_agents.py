"""Reasoning, tools and structured answers through the `openai` client."""

import json
import re
import threading

import jsonschema
import openai
import pydantic
import pytest
from helpers import GRANITE, SMOLLM, shared_file, wait_until
from serving import serve
from tiny_models import save_tiny, save_tokenizer

from treadle import LLM, RequestError, SamplingParams, StructuredOutputsParams
from treadle.text import markup
from treadle.text.grammar_compiler import MAX_DIGITS, GrammarCompiler
from treadle.text.tokenizer import Tokenizer

MARKERS = ["<think>", "</think>", "<response>", "</response>"] + [
    marker for own in dict.fromkeys(markup.CALL_PARSERS.values()) if own for marker in own.markers
]
# After the published description of ERNIE-4.5 Thinking's template.
ERNIE = (
    "think_mode=True{% if tools %}Use <tool_call>{% endif %}"
    "{% for m in messages %}{{ m.content }}{% endfor %}<|im_start|>assistant\n<think>\n\n"
)
UNIT = {"enum": ["C", "F"]}
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 9}, "unit": {"$ref": "#/$defs/unit"}},
    "required": ["city", "unit"],
    "additionalProperties": False,
    "$defs": {"unit": UNIT},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Random, with every family's markers as special tokens."""
    return save_tokenizer(save_tiny(tmp_path_factory.mktemp("agent")), *MARKERS)


def serve_as(model, name, **options):
    template = ERNIE if name == "ERNIE" else str(shared_file(f"data/templates/{name}.jinja"))
    return serve(model, chat_template=template, **options)


@pytest.fixture(scope="module")
def qwen(model):
    with serve_as(model, "Qwen3") as server:
        yield server


def tokens(model, text):
    return Tokenizer.load(model).encode(text, add_special_tokens=False)


def favouring(model, **biases):
    return {tokens(model, text)[0]: bias for text, bias in biases.items()}


def both_ways(server, content="Hi", **options):
    """Each choice's reasoning, text, calls and ending, which streaming must not change."""
    options = {"max_tokens": 400, "temperature": 0} | options
    messages = [{"role": "user", "content": content}]
    whole = server.chat(messages, **options)
    with server.client.chat.completions.stream(
        model="test", messages=messages, **options
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot

    def parts(choice):
        own = choice.message
        calls = [(c.function.name, c.function.arguments) for c in own.tool_calls or ()]
        return getattr(own, "reasoning_content", ""), own.content or "", calls, choice.finish_reason

    assert list(map(parts, streamed.choices)) == list(map(parts, whole.choices))
    return list(map(parts, whole.choices))


@pytest.mark.parametrize("stop", [None, ["</s>!", "<tool>", "\n\nUser", "Hm", "time"]])
def test_reasoning_text_and_calls_whatever_stop_strings_are_set(qwen, model, stop):
    said = tokens(
        model,
        "<think>\nHm.\n</think>\n\nOn it.\n"
        '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>',
    )
    with qwen.scripted_output([*said, 256, *said]):
        answers = both_ways(qwen, tools=TOOLS, stop=stop)
    assert answers == [("Hm.", "On it.", [("time", "{}")], "tool_calls")]


def test_a_template_that_opens_the_think_block(model):
    with serve_as(model, "DeepSeek-R1") as server:
        for said, options, expected in [
            ("Hm.</think>Yes.", {}, ("Hm.", "Yes.")),
            ("Hm, and so on", {"max_tokens": 3}, ("Hm,", "")),
            ("Yes.", {"reasoning_effort": "none"}, (None, "Yes.")),
        ]:
            with server.scripted_output(tokens(model, said)):
                message = server.chat("What is </think>?", **options).choices[0].message
            assert (getattr(message, "reasoning_content", None), message.content) == expected
    with (
        serve_as(model, "DeepSeek-R1", reasoning_parser="none") as server,
        server.scripted_output(tokens(model, "Hm.")),
    ):
        assert server.chat("Hi").choices[0].message.content == "Hm."


@pytest.mark.parametrize("format", [{"type": "text"}, schema_format(UNIT)])
def test_with_thinking_off_the_answer_is_content(qwen, model, format):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    options = {"response_format": format, "logit_bias": favouring(model, **{"<think>": 100})}
    [(reasoning, content, _, _)] = both_ways(
        qwen, "<think>", extra_body=off, max_tokens=5, **options
    )
    assert not reasoning
    assert content in ('"C"', '"F"', "<think>" * 5)


@pytest.mark.parametrize(
    "name",
    [
        "ERNIE",
        "DeepSeek-R1",
        "Qwen3",
        "Qwen2.5",
        "Llama-3.1",
        "Mistral-7B-Instruct-v0.3",
        "ERNIE-4.5",
    ],
)
def test_a_required_call_follows_each_choices_own_reasoning(model, name):
    tools = [{**tool, "function": {**tool["function"], "description": ""}} for tool in TOOLS]
    bias = favouring(model, **{"<think>": 12, "</think>": 2, '"': 2}) | {256: 8}
    options = {
        "tools": tools,
        "temperature": 1,
        "seed": 1,
        "logit_bias": bias,
        "frequency_penalty": 2,
    }
    with serve_as(model, name, max_model_len=2048) as server:
        required = both_ways(
            server, n=2, tool_choice="required", parallel_tool_calls=False, **options
        )
        named = {"type": "function", "function": {"name": "weather"}}
        [chosen] = both_ways(server, tool_choice=named, **options)
    assert chosen[2][0][0] == "weather"
    for reasoning, content, [(called, arguments)], ending in (*required, chosen):
        assert bool(reasoning) == (name in ("ERNIE", "DeepSeek-R1", "Qwen3"))
        assert (content, ending) == ("", "tool_calls")
        jsonschema.validate(
            json.loads(arguments), WEATHER if called == "weather" else {"const": {}}
        )
    assert not required[0][0] or required[0][0] != required[1][0]


def test_a_random_model_keeps_to_each_kind_of_structure(qwen):
    def answers(**constraint):
        reply = qwen.complete(
            "Hi", n=8, temperature=1, seed=0, max_tokens=200, extra_body=constraint
        )
        assert {choice.finish_reason for choice in reply.choices} == {"stop"}
        return [choice.text for choice in reply.choices]

    for field in (
        {"guided_json": json.dumps(WEATHER)},
        {"response_format": schema_format(WEATHER)},
    ):
        for text in answers(**field):
            jsonschema.validate(json.loads(text), WEATHER)
    pattern = r'\d{2}/[é"]{1,3}\.'
    assert all(re.fullmatch(pattern, text) for text in answers(guided_regex=pattern))
    choices = ['a "b"\n', "雪", "</s>\x7f"]
    assert set(answers(structured_outputs={"choice": choices})) == set(choices)
    assert set(answers(guided_choice=["a", "ab"], min_tokens=9)) == {"ab"}


@pytest.mark.parametrize("schema", [{}, {"type": "number"}, {"type": "array", "maxItems": 2}])
def test_runs_of_space_and_of_digits_end(qwen, model, schema):
    bias = favouring(model, **{" ": 100, "\n": 100, "7": 90, "[": -50, "e": -50, "E": -50})
    constraint = {"response_format": schema_format(schema)}
    [choice] = qwen.complete("Hi", max_tokens=300, logit_bias=bias, extra_body=constraint).choices
    assert choice.finish_reason == "stop"
    assert max(map(len, re.findall("7+", choice.text))) == MAX_DIGITS
    json.loads(choice.text)


def test_digits_in_a_string_are_not_cut_short(qwen, model):
    for schema in ({"type": "string", "maxLength": 50}, {"type": "string", "pattern": "^7{50}$"}):
        options = {
            "logit_bias": favouring(model, **{"7": 90}),
            "extra_body": {"guided_json": schema},
        }
        assert json.loads(qwen.complete("Hi", max_tokens=99, **options).choices[0].text) == "7" * 50


def test_a_schema_that_cannot_be_enforced_matters_only_if_it_must_be(qwen):
    odd = {"type": "object", "properties": {"a": {"not": {}}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": odd}}]
    assert qwen.chat("Hi", tools=tools).choices
    with pytest.raises(openai.BadRequestError, match=r"tools cannot be enforced.*not"):
        qwen.chat("Hi", tools=tools, tool_choice="required")
    with pytest.raises(openai.BadRequestError, match="tools cannot be enforced"):
        qwen.chat("Hi", tools=tools, response_format=schema_format(WEATHER))


@pytest.mark.parametrize("length", [3000, 15000, 50000])
@pytest.mark.parametrize("link", [dict, lambda next: {"anyOf": [next, {"type": "null"}]}])
def test_no_chain_of_references_overflows_the_stack(qwen, link, length):
    links = {str(n): link({"$ref": f"#/d/{n + 1}"}) for n in range(length)}
    schema = {"$ref": "#/d/0", "d": {**links, str(length): UNIT}}
    body = {"prompt": "Hi", "max_tokens": 2, "guided_json": schema}
    assert qwen.fetch("/v1/completions", body)[0] in (200, 400)


def test_compiling_holds_up_no_other_request(qwen, monkeypatch):
    release, compile = threading.Event(), GrammarCompiler.compile

    def slowly(*arguments, **options):
        assert release.wait(60)
        return compile(*arguments, **options)

    monkeypatch.setattr(GrammarCompiler, "compile", slowly)
    held = [qwen.open_completion(prompt="Hi", guided_regex="a") for _ in range(40)]
    wait_until(lambda: qwen.app.state.intake.choices.used == 40)
    assert qwen.complete("Hi").choices
    release.set()
    for connection in held:
        with connection:
            assert b"200 OK" in connection.recv(100)


def test_the_python_api(tiny):
    llm = LLM(tiny)
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    assert llm.generate("Hi", params)[0].outputs[0].text in ("yes", "no")
    with pytest.raises(RequestError, match="structured_outputs"):
        llm.generate("Hi", SamplingParams(structured_outputs=StructuredOutputsParams(regex="(")))


def test_a_real_model_fills_a_pydantic_class():
    class City(pydantic.BaseModel):
        name: str
        country: str

    with serve(SMOLLM) as server:
        messages = [{"role": "user", "content": "Give the name and country of France's capital."}]
        reply = server.client.chat.completions.parse(
            model="test", messages=messages, response_format=City, temperature=0, max_tokens=40
        )
        free = server.chat(messages, response_format={"type": "json_object"}, max_tokens=99)
    assert reply.choices[0].message.parsed == City(name="Paris", country="France")
    assert isinstance(json.loads(free.choices[0].message.content), dict)


@pytest.mark.slow
def test_a_real_model_calls_a_tool_and_uses_its_result():
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "The weather now.", "parameters": city}
    tools = [{"type": "function", "function": function}]
    messages = [{"role": "user", "content": "What is the weather in Oslo now?"}]
    with serve(GRANITE, quantization="int8") as server:
        message = server.chat(messages, tools=tools, max_tokens=60).choices[0].message
        [call] = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (
            "get_weather",
            {"city": "Oslo"},
        )
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "-17 degrees"}]
        assert "17" in server.chat(messages, tools=tools, max_tokens=40).choices[0].message.content
