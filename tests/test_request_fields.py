"""Checks that each field of OpenAI, vLLM, llama.cpp and FastDeploy is obeyed or refused by name."""

import json
import typing

import jsonschema
import pytest
from helpers import wait_until
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from serving import StepGate, serve

from treadle import LLM, LoadError, RequestError, SamplingParams
from treadle.server.foreign_fields import FIELDS
from treadle.server.openai.body import StreamOptions
from treadle.server.openai.chat import ChatBody
from treadle.server.openai.completions import CompletionBody

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Hi"}]
GREEDY = {"prompt": "Hello", "temperature": 0, "max_tokens": 12, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2]}},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny) as server:
        yield server


def token_ids(server, **fields):
    return server.choices(**GREEDY | fields, return_token_ids=True)[0]["token_ids"]


def refusal(server, path, body):
    """Return the error object of a request that must get a 400."""
    status, reply = server.fetch(path, body)
    assert status == 400, body
    return json.loads(reply)["error"]


def nested(name, value):
    """Return the body fields that give a dotted name this value."""
    parent, _, key = name.rpartition(".")
    context = {"regex": "(?s:.*)"} if parent == "structured_outputs" else {}
    return {parent: context | {key: value}} if parent else {name: value}


def test_the_table_has_each_of_openais_fields_and_of_ours_once():
    listed = [*FIELDS.obeyed, *FIELDS.harmless, *FIELDS.aliases, *FIELDS.refused]
    assert len(listed) == len(set(listed))
    for module in (completion_create_params, chat_create_params):
        assert typing.get_type_hints(module.CompletionCreateParamsBase).keys() <= set(listed)
    declared = {*ChatBody.__struct_fields__, *CompletionBody.__struct_fields__}
    declared |= {f"stream_options.{name}" for name in StreamOptions.__struct_fields__}
    assert declared - FIELDS.refused.keys() == set(FIELDS.obeyed)


def test_a_refused_field_is_named_unless_its_value_changes_nothing(server):
    expected = token_ids(server)
    for name, rule in FIELDS.refused.items():
        body = GREEDY | {"presence_penalty": 1} | nested(name, 7)
        for path, extra in [(COMPLETIONS, {}), (CHAT, {"messages": MESSAGES})]:
            assert refusal(server, path, body | extra)["param"] == name
        for value in (None, *rule.neutral):
            tokens = token_ids(server, **nested(name, value))
            assert tokens == expected or name.startswith("structured_outputs")
    assert token_ids(server, repeat_last_n=64, repeat_penalty=1.0) == expected


def test_harmless_and_unknown_fields_are_accepted(server):
    fields = {name: 7 for name in (*FIELDS.harmless, "nobody_knows_this") if "." not in name}
    assert token_ids(server, **fields) == token_ids(server)


def test_llama_cpps_names_are_obeyed(server):
    assert len(server.choices(prompt="Hi", n_cmpl=3)) == 3
    assert len(token_ids(server, max_tokens=None, n_predict=5)) == 5
    penalised = token_ids(server, repetition_penalty=0.2)
    assert token_ids(server, repeat_penalty=0.2) == penalised != token_ids(server)
    assert refusal(server, COMPLETIONS, GREEDY | {"n_predict": 5})["param"] == "n_predict"


def test_allowed_token_ids_and_bad_words_bind_the_answer(server):
    letters = server.post(**GREEDY | {"prompt": "ab"}, return_token_ids=True)["choices"][0]
    a, b = letters["prompt_token_ids"][-2:]
    fields = GREEDY | {"allowed_token_ids": [a, b], "logit_bias": {a: 100}}
    assert server.choices(**fields)[0]["text"] == "a" * 12
    assert server.choices(**fields, bad_words=["aaa"])[0]["text"] == "aab" * 4
    assert server.choices(**fields, bad_words=["a"])[0]["text"] == "b" * 12


def test_prompt_logprobs_equal_the_echoed_ones_in_every_form(server):
    body = GREEDY | {"max_tokens": 1, "n": 2, "return_token_ids": True}
    echoed = server.choices(**body, echo=True, logprobs=1)[0]["logprobs"]
    whole = server.choices(**body, prompt_logprobs=3)
    streamed = [event["choices"][0] for event in server.events(**body, prompt_logprobs=3)]
    both = server.choices(**body, prompt_logprobs=3, echo=True, logprobs=1)
    assert both[0]["logprobs"] == echoed
    for choice in (*whole, *streamed, *both):
        first, *entries = choice["prompt_logprobs"]
        pairs = zip(choice["prompt_token_ids"][1:], entries, strict=True)
        assert [first, *(entry[str(id)]["logprob"] for id, entry in pairs)] == (
            echoed["token_logprobs"][:-1]
        )
        assert all({1, 2, 3} <= {e["rank"] for e in entry.values()} for entry in entries)
    chat = server.post(messages=MESSAGES, max_tokens=1, prompt_logprobs=0, return_token_ids=True)
    assert len(chat["prompt_logprobs"]) == len(chat["prompt_token_ids"])
    assert len(chat["prompt_token_ids"]) == chat["usage"]["prompt_tokens"]


def test_streamed_token_ids_and_usage_add_up(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *events, last = server.events(**GREEDY, return_token_ids=True, stream_options=options)
    tokens = [id for event in events for id in event["choices"][0]["token_ids"]]
    assert tokens == token_ids(server)
    assert ["prompt_token_ids" in event["choices"][0] for event in events[:2]] == [True, False]
    assert events[-1]["usage"]["total_tokens"] == last["usage"]["total_tokens"]
    chunks = server.chat("Hi", stream=True, extra_body={"return_token_ids": True})
    whole = server.chat("Hi", extra_body={"return_token_ids": True})
    assert [id for chunk in chunks for id in chunk.choices[0].token_ids] == (
        whole.choices[0].token_ids
    )
    named = server.choices(**GREEDY, logprobs=0, return_tokens_as_token_ids=True)[0]
    assert named["logprobs"]["tokens"] == [f"token_id:{id}" for id in tokens]


def test_a_prompt_is_truncated_only_on_request(server):
    body = {"prompt": "a" * 3000 + "xyz", "max_tokens": 8, "echo": True}
    for fields in ({}, {"prompt": "a" * 2044}, {"prompt": [1] * 3000}, {"prompt": "a" * 10**6}):
        assert refusal(server, COMPLETIONS, body | fields)["code"] == "context_length_exceeded"
    assert server.choices(**body, truncate_prompt_tokens=4)[0]["text"].startswith("axyz")
    kept = server.choices(**body, truncate_prompt_tokens=4, truncation_side="right")
    assert kept[0]["text"].startswith("aaaa")
    assert server.post(**body, truncate_prompt_tokens=-1)["usage"]["prompt_tokens"] == 2040
    chat = {"messages": [{"role": "user", "content": "a" * 3000}], "max_completion_tokens": 1}
    assert refusal(server, CHAT, chat)["code"] == "context_length_exceeded"
    assert server.post(**chat, truncate_prompt_tokens=9)["usage"]["prompt_tokens"] == 9


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", **SCHEMA}}},
        {"response_format": {"type": "json_object"}, "guided_json": SCHEMA},
        {"json_schema": SCHEMA, "grammar": ""},
        {"json_schema": {"name": "n", "schema": SCHEMA}},
        {"grammar": 'root ::= "{\\"a\\": " [12] "}"  # GBNF'},
        {"guided_grammar": 'start: "{\\"a\\": " /[12]/ "}"'},
    ],
)
def test_every_spelling_of_a_schema_or_grammar_is_enforced(server, fields):
    for choice in server.choices(messages=MESSAGES, max_tokens=20, n=3, **fields):
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)


@pytest.mark.parametrize("empty", [{"schema": {}}, {"json_schema": {}}, {"json_schema": None}])
def test_an_empty_schema_beside_json_object_still_asks_for_an_object(server, empty):
    response_format = {"type": "json_object"} | empty
    choices = server.choices(prompt="Hi", max_tokens=1, n=16, response_format=response_format)
    assert {choice["text"] for choice in choices} == {"{"}


@pytest.mark.parametrize("request_id", [7, "雪", "a\r\nb"])
def test_a_request_id_that_no_header_can_hold_is_replaced(server, request_id):
    assert len(server.post(**GREEDY, request_id=request_id)["id"]) == len("cmpl-") + 24


def test_documents_and_reasoning_effort_reach_a_template_that_reads_them(tiny, server):
    body = {"messages": MESSAGES, "documents": [{"text": "Doc"}], "reasoning_effort": "low"}
    assert refusal(server, CHAT, body)["param"] == "documents"
    with serve(tiny, chat_template="{{ documents[0].text }} {{ reasoning_effort }}") as reader:
        tokens = reader.post(**body, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
        assert json.loads(reader.fetch("/tokenize", body)[1])["tokens"] == tokens
        assert json.loads(reader.fetch("/detokenize", {"tokens": tokens})[1])["prompt"] == "Doc low"


def test_tools_reach_the_model_though_its_template_has_no_place_for_them(tiny, server):
    tools = [{"type": "function", "function": {"name": "spin_the_wheel"}}]
    body = {"messages": MESSAGES, "tools": tools, "max_tokens": 1}
    shown, forced, hidden, absent = (
        server.post(**body | fields)["usage"]["prompt_tokens"]
        for fields in ({}, {"tool_choice": "required"}, {"tool_choice": "none"}, {"tools": []})
    )
    assert shown == forced > hidden == absent
    assert "spin_the_wheel" in LLM(tiny).chat(MESSAGES, tools=tools)[0].prompt


def test_reasoning_can_be_left_out(tiny):
    with serve(tiny, chat_template="{{ '<think>' }}") as server:
        tokens = json.loads(server.fetch("/tokenize", {"prompt": "Hm</think>Yes"})[1])["tokens"]
        for include, expected in [(True, "Hm"), (False, None)]:
            with server.scripted_output(tokens):
                message = server.choices(messages=MESSAGES, include_reasoning=include)[0]["message"]
            assert (message.get("reasoning_content"), message["content"]) == (expected, "Yes")


def test_a_priority_reaches_the_engine_from_the_body_or_a_header(server):
    with StepGate(server.engine.runner) as gate:
        gate.allow(100)
        server.fetch(COMPLETIONS, {"prompt": "a", "max_tokens": 1, "priority": -3})
        server.fetch(COMPLETIONS, {"prompt": "a", "max_tokens": 1}, **{"X-Vllm-Priority": "5"})
        wait_until(lambda: not server.engine.has_unfinished_requests)
    assert [request.priority for request in gate.requests] == [-3, 5]
    assert server.fetch(COMPLETIONS, GREEDY, **{"X-Vllm-Priority": "high"})[0] == 400


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_is_named(server, encoding):
    body = json.dumps(GREEDY).encode(encoding)
    assert "byte order mark" in refusal(server, COMPLETIONS, body)["message"]


def test_max_new_tokens_caps_every_answer(tiny):
    with serve(tiny, override_generation_config={"max_new_tokens": 4}) as server:
        assert [len(token_ids(server, max_tokens=n)) for n in (None, 2, 13, 10**6)] == [4, 2, 4, 4]
        assert server.post(messages=MESSAGES, ignore_eos=True)["usage"]["completion_tokens"] == 4
        assert refusal(server, COMPLETIONS, GREEDY | {"min_tokens": 5})["param"] == "min_tokens"


def test_other_generation_overrides_are_obeyed_or_refused(tiny):
    overrides = {"do_sample": False, "presence_penalty": 1, "eos_token_id": 7, "num_beams": 1}
    frontend = LLM(tiny, override_generation_config=overrides)._frontend
    assert frontend.sampling_defaults == {"temperature": 0, "presence_penalty": 1}
    assert 7 in frontend.eos_ids
    with pytest.raises(LoadError, match="num_beams is not supported"):
        LLM(tiny, override_generation_config={"num_beams": 4})


def test_python_refuses_multi_modal_data_and_obeys_cache_salt(tiny):
    llm, params = LLM(tiny), SamplingParams(max_tokens=1)
    with pytest.raises(RequestError, match="multi_modal_data"):
        llm.generate({"prompt": "Hi", "multi_modal_data": {"image": object()}})
    prompts = [{"prompt": "a" * 40, "cache_salt": salt, "multi_modal_data": {}} for salt in "xyx"]
    cached = [llm.generate(prompt, params)[0].num_cached_tokens for prompt in prompts]
    assert cached == [0, 0, 32]
