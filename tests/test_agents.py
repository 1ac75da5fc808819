"""Checks reasoning, tool calls and structured outputs, through the `openai` client."""

import json
import re
import threading

import jsonschema
import openai
import pydantic
import pytest
from chat_templates import template_path
from helpers import GRANITE, SMOLLM, wait_until
from serving import serve
from tiny_models import save_tiny, save_tokenizer

from treadle import LLM, RequestError, SamplingParams, StructuredOutputsParams
from treadle.text import markup
from treadle.text.grammar_compiler import MAX_DIGITS, GrammarCompiler
from treadle.text.tokenizer import Tokenizer

CALL_FORMATS = dict.fromkeys(filter(None, markup.TOOL_CALL_PARSERS.values()))
MARKERS = ["<think>", "</think>", "<response>", "</response>"] + [
    marker for call_format in CALL_FORMATS for marker in call_format.markers
]
# It opens the reasoning, and renders neither tools nor calls.
THINK_MODE_TEMPLATE = (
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


def json_schema_format(schema):
    """Return the `response_format` that asks for JSON with this schema."""
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Return the folder of a random model that has every family's markers as special tokens."""
    return save_tokenizer(save_tiny(tmp_path_factory.mktemp("agent")), *MARKERS)


def serve_with_template(model, name, **options):
    """Return a context that serves the model with the chat template of this name."""
    template = THINK_MODE_TEMPLATE if name == "think_mode" else str(template_path(name))
    return serve(model, chat_template=template, **options)


@pytest.fixture(scope="module")
def server(model):
    """Serve the model with a template that has Hermes's tool calls and optional reasoning."""
    with serve_with_template(model, "hermes_reasoning") as server:
        yield server


@pytest.fixture(scope="module", params=["hermes_reasoning", "Qwen3"])
def reasoning_server(model, request):
    """Serve the model with our template for optional reasoning, and then with Qwen3's."""
    with serve_with_template(model, request.param) as server:
        yield server


def encode(model, text):
    """Return a text's token ids, without special tokens added."""
    return Tokenizer.load(model).encode(text, add_special_tokens=False)


def logit_bias(model, biases):
    """Return a `logit_bias` field from biases that are keyed by each token's text."""
    return {encode(model, text)[0]: bias for text, bias in biases.items()}


def chat_whole_and_streamed(server, content="Hi", **options):
    """Return each choice's reasoning, text, calls and finish reason; assert streaming agrees."""
    options = {"max_tokens": 400, "temperature": 0} | options
    messages = [{"role": "user", "content": content}]
    whole = server.chat(messages, **options)
    with server.client.chat.completions.stream(
        model="test", messages=messages, **options
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot

    def summarize(choice):
        message = choice.message
        calls = [(c.function.name, c.function.arguments) for c in message.tool_calls or ()]
        return (
            getattr(message, "reasoning_content", ""),
            message.content or "",
            calls,
            choice.finish_reason,
        )

    assert list(map(summarize, streamed.choices)) == list(map(summarize, whole.choices))
    return list(map(summarize, whole.choices))


@pytest.mark.parametrize("stop", [None, ["</s>!", "<tool>", "\n\nUser", "Hm", "time"]])
def test_stop_strings_do_not_match_in_reasoning_or_tool_calls(reasoning_server, model, stop):
    script = encode(
        model,
        "<think>\nHm.\n</think>\n\nOn it.\n"
        '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>',
    )
    with reasoning_server.scripted_output([*script, 256, *script]):
        answers = chat_whole_and_streamed(reasoning_server, tools=TOOLS, stop=stop)
    assert answers == [("Hm.", "On it.", [("time", "{}")], "tool_calls")]


@pytest.mark.parametrize("name", ["deepseek_reasoning", "DeepSeek-R1"])
def test_an_answer_starts_as_reasoning_if_the_template_opens_the_block(model, name):
    with serve_with_template(model, name) as server:
        for script, options, expected in [
            ("Hm.</think>Yes.", {}, ("Hm.", "Yes.")),
            ("Hm, and so on", {"max_tokens": 3}, ("Hm,", "")),
            ("Yes.", {"reasoning_effort": "none"}, (None, "Yes.")),
        ]:
            with server.scripted_output(encode(model, script)):
                message = server.chat("What is </think>?", **options).choices[0].message
            assert (getattr(message, "reasoning_content", None), message.content) == expected
    with (
        serve_with_template(model, name, reasoning_parser="none") as server,
        server.scripted_output(encode(model, "Hm.")),
    ):
        assert server.chat("Hi").choices[0].message.content == "Hm."


@pytest.mark.parametrize("format", [{"type": "text"}, json_schema_format(UNIT)])
def test_with_thinking_off_the_answer_is_content(reasoning_server, model, format):
    thinking_off = {"chat_template_kwargs": {"enable_thinking": False}}
    options = {"response_format": format, "logit_bias": logit_bias(model, {"<think>": 100})}
    [(reasoning, content, _, _)] = chat_whole_and_streamed(
        reasoning_server, "<think>", extra_body=thinking_off, max_tokens=5, **options
    )
    assert not reasoning
    assert content in ('"C"', '"F"', "<think>" * 5)


@pytest.mark.parametrize(
    ("name", "has_reasoning"),
    [
        ("think_mode", True),
        ("response_tags", True),
        ("deepseek_reasoning", True),
        ("hermes_reasoning", True),
        ("hermes", False),
        ("llama_json", False),
        ("mistral", False),
        ("granite", False),
        ("plain", False),
        ("DeepSeek-R1", True),
        ("Qwen3", True),
        ("Qwen2.5", False),
        ("Llama-3.1", False),
        ("Mistral-7B-Instruct-v0.3", False),
        ("ERNIE-4.5", False),
    ],
)
def test_each_choice_reasons_freely_and_then_makes_the_required_call(model, name, has_reasoning):
    tools = [{**tool, "function": {**tool["function"], "description": ""}} for tool in TOOLS]
    bias = logit_bias(model, {"<think>": 12, "</think>": 2, '"': 2}) | {256: 8}
    options = {
        "tools": tools,
        "temperature": 1,
        "seed": 1,
        "logit_bias": bias,
        "frequency_penalty": 2,
    }
    with serve_with_template(model, name, max_model_len=2048) as server:
        required = chat_whole_and_streamed(
            server, n=2, tool_choice="required", parallel_tool_calls=False, **options
        )
        named = {"type": "function", "function": {"name": "weather"}}
        [chosen] = chat_whole_and_streamed(server, tool_choice=named, **options)
    assert chosen[2][0][0] == "weather"
    for reasoning, content, [(called, arguments)], finish_reason in (*required, chosen):
        assert bool(reasoning) == has_reasoning
        assert (content, finish_reason) == ("", "tool_calls")
        jsonschema.validate(
            json.loads(arguments), WEATHER if called == "weather" else {"const": {}}
        )
    assert not required[0][0] or required[0][0] != required[1][0]


def test_a_random_model_keeps_to_each_kind_of_structure(server):
    def answers(**constraint):
        """Return eight sampled completions under this constraint, each of which must finish."""
        reply = server.complete(
            "Hi", n=8, temperature=1, seed=0, max_tokens=200, extra_body=constraint
        )
        assert {choice.finish_reason for choice in reply.choices} == {"stop"}
        return [choice.text for choice in reply.choices]

    for field in (
        {"guided_json": json.dumps(WEATHER)},
        {"response_format": json_schema_format(WEATHER)},
    ):
        for text in answers(**field):
            jsonschema.validate(json.loads(text), WEATHER)
    pattern = r'\d{2}/[é"]{1,3}\.'
    assert all(re.fullmatch(pattern, text) for text in answers(guided_regex=pattern))
    choices = ['a "b"\n', "雪", "</s>\x7f"]
    assert set(answers(structured_outputs={"choice": choices})) == set(choices)
    assert set(answers(guided_choice=["a", "ab"], min_tokens=9)) == {"ab"}


@pytest.mark.parametrize("schema", [{}, {"type": "number"}, {"type": "array", "maxItems": 2}])
def test_json_cannot_run_on_with_spaces_or_digits(server, model, schema):
    bias = logit_bias(model, {" ": 100, "\n": 100, "7": 90, "[": -50, "e": -50, "E": -50})
    constraint = {"response_format": json_schema_format(schema)}
    [choice] = server.complete("Hi", max_tokens=300, logit_bias=bias, extra_body=constraint).choices
    assert choice.finish_reason == "stop"
    assert max(map(len, re.findall("7+", choice.text))) == MAX_DIGITS
    json.loads(choice.text)


def test_digits_in_a_string_are_not_cut_short(server, model):
    for schema in ({"type": "string", "maxLength": 50}, {"type": "string", "pattern": "^7{50}$"}):
        options = {
            "logit_bias": logit_bias(model, {"7": 90}),
            "extra_body": {"guided_json": schema},
        }
        assert (
            json.loads(server.complete("Hi", max_tokens=99, **options).choices[0].text) == "7" * 50
        )


def test_an_invalid_tool_schema_is_refused_only_if_a_grammar_needs_it(server):
    unsupported = {"type": "object", "properties": {"a": {"type": "text"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": unsupported}}]
    assert server.chat("Hi", tools=tools).choices
    with pytest.raises(openai.BadRequestError, match=r"tools cannot be enforced.*type"):
        server.chat("Hi", tools=tools, tool_choice="required")
    with pytest.raises(openai.BadRequestError, match="tools cannot be enforced"):
        server.chat("Hi", tools=tools, response_format=json_schema_format(WEATHER))


@pytest.mark.parametrize("length", [3000, 15000, 50000])
@pytest.mark.parametrize("link", [dict, lambda ref: {"anyOf": [ref, {"type": "null"}]}])
def test_no_chain_of_references_overflows_the_stack(server, link, length):
    links = {str(n): link({"$ref": f"#/d/{n + 1}"}) for n in range(length)}
    schema = {"$ref": "#/d/0", "d": {**links, str(length): UNIT}}
    body = {"prompt": "Hi", "max_tokens": 2, "guided_json": schema}
    assert server.fetch("/v1/completions", body)[0] in (200, 400)


def test_compiling_grammars_does_not_delay_a_plain_request(server, monkeypatch):
    release = threading.Event()
    compile = GrammarCompiler.compile

    def compile_when_released(*arguments, **options):
        assert release.wait(300)
        return compile(*arguments, **options)

    monkeypatch.setattr(GrammarCompiler, "compile", compile_when_released)
    connections = [server.open_completion(prompt="Hi", guided_regex="a") for _ in range(40)]
    wait_until(lambda: server.app.state.request_handler.choice_limit.num_reserved == 40)
    assert server.complete("Hi").choices
    release.set()
    for connection in connections:
        with connection:
            assert b"200 OK" in connection.recv(100)


def test_the_python_api_takes_structured_outputs(tiny):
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
