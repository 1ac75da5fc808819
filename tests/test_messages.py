"""Checks Anthropic's Messages API, mostly through the `anthropic` client."""

import json
import urllib.request

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from dialects import (
    BODIES,
    FULL_ANSWER,
    HI,
    MESSAGES,
    MESSAGES_TOOL,
    SCHEMA,
    call,
    named_events,
    post,
    prompt_of,
    serve_agent,
)
from serving import JSON, StepGate, serve

from treadle.server import generation_response
from treadle.server.options import ServerOptions

REQUEST = {"model": "test", "messages": HI, "max_tokens": 500}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_agent(tmp_path_factory.mktemp("agent"), max_model_len=1024) as server:
        yield server


def client_of(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def create(server, text, **options):
    """Return the message in which the model writes this text, and check that a stream agrees."""
    with client_of(server) as client:
        with server.scripted_text(text):
            whole = client.messages.create(**REQUEST | options)
        with server.scripted_text(text), client.messages.stream(**REQUEST | options) as stream:
            streamed = stream.get_final_message()

    def summarize(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        usage = message.usage
        counts = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
        return blocks, message.stop_reason, message.stop_sequence, counts

    assert summarize(streamed) == summarize(whole)
    return whole


def test_replies_and_events_have_the_clients_types(server):
    body = REQUEST | {"tools": [MESSAGES_TOOL]}
    with server.scripted_text(FULL_ANSWER):
        Message.model_validate(post(server, MESSAGES, body)[1])
    with server.scripted_text(FULL_ANSWER):
        events = named_events(server, MESSAGES, body)
    pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    outline = [event["type"] for event in events if event["type"] != "content_block_delta"]
    blocks = ["content_block_start", "content_block_stop"] * 4
    assert outline == ["message_start", *blocks, "message_delta", "message_stop"]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_message_sent_back_renders_as_the_model_wrote_it(server, display):
    options = {"tools": [MESSAGES_TOOL], "thinking": {"type": "adaptive", "display": display}}
    message = create(server, FULL_ANSWER, **options)
    thinking, text, first, second = message.content
    assert thinking.thinking == ("Hm, é." if display == "summarized" else "")
    assert (text.text, first.input, second.input) == ("One moment.", {"city": "Oslo"}, {})
    assert message.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Fog", "is_error": True}
    content = [block.model_dump() for block in message.content]
    history = [
        *HI,
        {"role": "assistant", "content": content},
        {"role": "user", "content": [result]},
    ]
    expected = f"[user]Hi[assistant]{FULL_ANSWER}[toola]Error:\nFog[assistant]"
    assert prompt_of(server, MESSAGES, {"messages": history}) == expected


@pytest.mark.parametrize("limit", [0, 1, 4, 12, 66])
def test_an_answer_may_be_cut_short_anywhere(server, limit):
    message = create(server, FULL_ANSWER, tools=[MESSAGES_TOOL], max_tokens=limit)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", limit)


def test_a_calls_input_streams_in_pieces_only_if_its_tool_asks(server):
    for is_eager in (False, True):
        body = REQUEST | {"tools": [MESSAGES_TOOL | {"eager_input_streaming": is_eager}]}
        with server.scripted_text(call()):
            events = named_events(server, MESSAGES, body)
        pieces = [e["delta"]["partial_json"] for e in events if e["type"] == "content_block_delta"]
        assert (json.loads("".join(pieces)), len(pieces) > 1) == ({"city": "Oslo"}, is_eager)


def test_the_clients_tool_runner_completes_a_loop(server):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks outside."""
        return f"Rain in {city}"

    with (
        client_of(server) as client,
        server.scripted_text(call()),
        server.recorded_choices() as choices,
    ):
        runner = client.beta.messages.tool_runner(**REQUEST, tools=[weather])
        assert [message.stop_reason for message in runner] == ["tool_use", "end_turn"]
    assert choices[1].prompt_text.endswith("]Rain in Oslo[assistant]")


def test_stop_reasons(server):
    assert create(server, "One").stop_reason == "end_turn"
    stopped = create(server, "One, two", stop_sequences=["x", ", "])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ", ")
    assert stopped.content[0].text == "One"
    full = create(server, "x" * 50, system="y" * 980)
    assert full.stop_reason == "model_context_window_exceeded"


def test_a_last_message_of_the_assistant_is_continued(server):
    messages = [*HI, *HI, {"role": "assistant", "content": "It is"}]
    assert prompt_of(server, MESSAGES, {"messages": messages}) == "[user]Hi\nHi[assistant]It is"
    assert create(server, " late.", messages=messages).content[0].text == " late."
    messages[-1]["content"] = []
    assert prompt_of(server, MESSAGES, {"messages": messages}) == "[user]Hi\nHi[assistant]"


def test_thinking_sets_the_templates_switch_and_effort(server):
    for thinking, expected in [
        ({"type": "disabled"}, "[user]Hi[assistant]<think></think>"),
        ({"type": "enabled", "budget_tokens": 1024}, "low[user]Hi[assistant]"),
        ({"type": "enabled", "budget_tokens": 31999}, "high[user]Hi[assistant]"),
    ]:
        assert prompt_of(server, MESSAGES, {"thinking": thinking}) == expected


def test_documents_and_search_results_are_text(server):
    source = {"type": "text", "media_type": "text/plain", "data": "B"}
    blocks = [
        {"type": "document", "title": "A", "source": source},
        {
            "type": "search_result",
            "title": "C",
            "source": "D",
            "content": [{"type": "text", "text": "E"}],
        },
    ]
    body = {"messages": [{"role": "user", "content": blocks}]}
    assert prompt_of(server, MESSAGES, body) == "[user]A\nB\nC\nD\nE[assistant]"


def test_tool_choice_and_output_format_are_enforced(server):
    body = REQUEST | {"temperature": 0, "thinking": {"type": "disabled"}}
    for choice in ({"type": "tool", "name": "weather"}, {"type": "any"}):
        tools = {
            "tools": [MESSAGES_TOOL],
            "tool_choice": choice | {"disable_parallel_tool_use": True},
        }
        [block] = post(server, MESSAGES, body | tools)[1]["content"]
        assert (block["name"], block["input"]) == ("weather", {"city": "Oslo"})
    tools["tool_choice"] = {"type": "none"}
    assert "weather" not in prompt_of(server, MESSAGES, tools)
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    [block] = post(server, MESSAGES, body | {"output_config": config})[1]["content"]
    assert json.loads(block["text"]) == {"city": "Oslo"}


def test_tokens_are_counted_beyond_the_context(server):
    with client_of(server) as client:
        count = client.messages.count_tokens(model="test", messages=HI, system="x" * 2000)
        assert count.input_tokens == 2000 + len("[system][user]Hi[assistant]")
        [model] = client.models.list()
    assert (model.display_name, model.max_input_tokens) == ("test", 1024)


def test_a_waiting_stream_carries_pings(server, monkeypatch):
    monkeypatch.setattr(generation_response, "PING_SECONDS", 0.01)
    data = json.dumps(BODIES[MESSAGES] | {"stream": True}).encode()
    request = urllib.request.Request(server.url + MESSAGES, data, JSON)
    with StepGate(server.engine.runner), urllib.request.urlopen(request, timeout=300) as reply:
        assert reply.readline() == b"event: ping\n"


def last(role, block):
    return {"messages": [*HI, {"role": role, "content": [block]}]}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages must"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"system": "x" * 2000}, "prompt is too long"),
        ({"stop_sequences": [""]}, "stop_sequences may"),
        (
            last("user", {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}),
            "messages[1].content[0].content[0] is an image",
        ),
        (
            last("user", {"type": "document", "source": {"type": "base64"}}),
            "messages[1].content[0]",
        ),
        (last("assistant", {"type": "tool_use", "id": "a", "name": "f", "input": {}}), "tool_use"),
        ({"tools": [{"name": "f"}]}, "tools[0]"),
        ({"tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
    ],
)
def test_a_bad_request_names_its_cause(server, body, words):
    status, reply = post(server, MESSAGES, body)
    error = ErrorResponse.model_validate(reply).error
    assert (status, error.type) == (400, "invalid_request_error")
    assert words in error.message


def test_keys_and_every_kind_of_error_are_in_anthropics_form(tiny):
    key, body = {"x-api-key": "key"}, BODIES[MESSAGES]
    with serve(tiny, ServerOptions(api_keys=["key"], max_num_queued_reqs=1)) as server:
        with client_of(server, "key") as client:
            assert client.messages.create(**body, model="test").role == "assistant"
        with client_of(server, "wrong") as client, pytest.raises(anthropic.AuthenticationError):
            client.messages.create(**body, model="test")
        replies = [
            server.fetch(MESSAGES, b"{", **key),
            server.fetch(f"{MESSAGES}/count_tokens", body),
            server.fetch(MESSAGES, body | {"model": "other"}, **key),
            server.fetch(f"{MESSAGES}/batches", body, **key),
            server.fetch(MESSAGES, **key),
            server.fetch(MESSAGES, b"[]" * (1 << 20), **key),
        ]
        with server.app.state.request_handler.choice_limit.reserve(1):
            replies.append(server.fetch(MESSAGES, body, **key))
    assert all(json.loads(reply)["type"] == "error" for _, reply in replies)
    assert [(status, json.loads(reply)["error"]["type"]) for status, reply in replies] == [
        (400, "invalid_request_error"),
        (401, "authentication_error"),
        (404, "not_found_error"),
        (404, "not_found_error"),
        (405, "invalid_request_error"),
        (413, "request_too_large"),
        (429, "rate_limit_error"),
    ]
