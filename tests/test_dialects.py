"""Checks what chat completions, the Responses API and the Messages API have in common."""

import json
import logging

import pytest
from dialects import (
    CHAT,
    CHAT_TOOL,
    FULL_ANSWER,
    FUNCTION,
    HI,
    MESSAGES,
    MESSAGES_TOOL,
    RESPONSES,
    RESPONSES_TOOL,
    SCHEMA,
    named_events,
    post,
    prompt_of,
    response_headers,
    serve_agent,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.frontend import Frontend
from treadle.server import omissions
from treadle.server.blocks import BlockBuilder
from treadle.server.options import ServerOptions
from treadle.text.choice import Delta
from treadle.text.tool_calls import ToolCall

ORIGIN = "http://page.test"
BILLING = "x-anthropic-billing-header: cc_version=2.1.0.abc; cc_entrypoint=cli; cch=1f2e3;"
OSLO = {"city": "Oslo"}
CONVERSATIONS = {
    CHAT: {
        "tools": [CHAT_TOOL],
        "reasoning_effort": "low",
        "max_tokens": 20,
        "messages": [
            {"role": "system", "content": "Be brief."},
            *HI,
            {
                "role": "assistant",
                "reasoning": "Hm.",
                "content": "Wait.",
                "tool_calls": [
                    {"id": id, "function": {"name": "weather", "arguments": json.dumps(OSLO)}}
                    for id in "ab"
                ],
            },
            *({"role": "tool", "tool_call_id": id, "content": "Rain"} for id in "ab"),
            {"role": "user", "content": "So?"},
        ],
    },
    RESPONSES: {
        "tools": [RESPONSES_TOOL | {"strict": False}],
        "reasoning": {"effort": "low"},
        "max_output_tokens": 20,
        "instructions": "Be brief.",
        "input": [
            *HI,
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            *(
                {"type": "function_call", "call_id": id, "name": "weather"}
                | {"arguments": json.dumps(OSLO)}
                for id in "ab"
            ),
            *({"type": "function_call_output", "call_id": id, "output": "Rain"} for id in "ab"),
            {"role": "user", "content": [{"type": "input_text", "text": "So?"}]},
        ],
    },
    MESSAGES: {
        "tools": [MESSAGES_TOOL],
        "output_config": {"effort": "low"},
        "max_tokens": 20,
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            *HI,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "another server's"},
                    {"type": "text", "text": "Wait."},
                    *(
                        {"type": "tool_use", "id": id, "name": "weather", "input": OSLO}
                        for id in "ab"
                    ),
                ],
            },
            {
                "role": "user",
                "content": [
                    *({"type": "tool_result", "tool_use_id": id, "content": "Rain"} for id in "ab"),
                    {"type": "text", "text": "So?"},
                ],
            },
        ],
    },
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = ServerOptions(allowed_origins=[ORIGIN])
    with serve_agent(tmp_path_factory.mktemp("agent"), options) as server:
        yield server


@pytest.fixture
def constraints(monkeypatch):
    """Record the tools and strictness of each constraint, and leave two things unenforced."""
    calls = []

    def constrain(self, choices, output_spec, structure, field, *, strict):
        calls.append((output_spec.tools, strict))
        return ["tool é: a\r\nb", "100%; c"]

    monkeypatch.setattr(Frontend, "constrain", constrain)
    return calls


def logged(caplog, message):
    return [record.fields for record in caplog.records if record.msg == message]


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.9, "seed": 5}])
def test_one_conversation_gives_the_same_tokens_in_every_dialect(server, sampling):
    with server.recorded_choices() as choices:
        for path, body in CONVERSATIONS.items():
            assert post(server, path, body | sampling | {"ignore_eos": True})[0] == 200
            assert server.fetch(path, body | sampling | {"ignore_eos": True, "stream": True})[1]
    tokens = [(c.request.prompt, [token.id for token in c.answer.tokens]) for c in choices]
    assert tokens == [tokens[0]] * 6
    assert len(tokens[0][1]) == 20
    assert "<think>Hm.</think>Wait.<tool_call>" in choices[0].prompt_text
    for path, counter in [(RESPONSES, "input_tokens"), (MESSAGES, "count_tokens")]:
        reply = post(server, f"{path}/{counter}", CONVERSATIONS[path])[1]
        assert reply["input_tokens"] == len(tokens[0][0])


@pytest.mark.parametrize(
    "texts",
    [[f"{BILLING}\nBe"], [f"{BILLING}Be"], [BILLING, "Be"], [f"{BILLING} cc-id=1; cch=2\nBe"]],
)
def test_the_billing_line_never_reaches_the_prompt(server, texts):
    parts = [{"type": "text", "text": text} for text in texts]
    messages = [{"role": "system", "content": parts}, *HI]
    for path, body in [
        (CHAT, {"messages": messages}),
        (RESPONSES, {"instructions": "\n".join(texts)}),
        (RESPONSES, {"input": [{"role": "developer", "content": parts}, *HI]}),
        (MESSAGES, {"system": parts}),
    ]:
        assert prompt_of(server, path, body) == "[system]Be[user]Hi[assistant]"
    count = post(server, "/tokenize", {"messages": messages})[1]["count"]
    assert count == len("[system]Be[user]Hi[assistant]")


def test_a_billing_line_is_dropped_only_where_it_opens_a_system_prompt(server):
    assert prompt_of(server, MESSAGES, {"system": BILLING}) == "[user]Hi[assistant]"
    assert BILLING in prompt_of(server, MESSAGES, {"system": f"Explain {BILLING}"})
    assert BILLING in prompt_of(server, RESPONSES, {"input": BILLING})
    assert "[system]A=b c[user]" in prompt_of(server, MESSAGES, {"system": f"{BILLING}A=b c"})


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_chats_constraints_are_refused_in_the_other_dialects(server, path):
    for kind in "json", "choice", "regex", "grammar":
        status, reply = post(server, path, {f"guided_{kind}": "a"})
        assert status == 400 and f"guided_{kind}" in reply["error"]["message"]


def test_cache_usage_survives_a_new_billing_line_but_not_a_new_salt(server):
    bodies = [{"system": BILLING.replace("1f2e3", str(n)) + "\n" + "Rule. " * 20} for n in range(3)]
    bodies[2]["cache_salt"] = "mine"
    first, second, salted = (post(server, MESSAGES, body)[1]["usage"] for body in bodies)
    assert second["cache_read_input_tokens"] > 100
    assert second["input_tokens"] + second["cache_read_input_tokens"] == first["input_tokens"]
    assert salted == first
    usage = post(server, RESPONSES, {"instructions": bodies[0]["system"]})[1]["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] == second["cache_read_input_tokens"]


def test_chat_sends_reasoning_under_both_names(server):
    with server.scripted_text(FULL_ANSWER):
        message = server.chat("Hi", max_tokens=30).choices[0].message
    assert message.reasoning == message.reasoning_content == "Hm, é."
    with server.scripted_text(FULL_ANSWER):
        deltas = [chunk.choices[0].delta for chunk in server.chat("Hi", stream=True)]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == "Hm, é."


def test_built_in_tools_are_left_out_with_a_log_line(server, caplog):
    caplog.set_level(logging.INFO, "treadle")
    expected = prompt_of(server, CHAT, {"tools": [CHAT_TOOL]})
    search = {"type": "web_search_20250305", "name": "web_search"}
    assert prompt_of(server, MESSAGES, {"tools": [search, MESSAGES_TOOL]}) == expected
    body = {"tools": [RESPONSES_TOOL, {"type": "web_search"}]}
    body["input"] = [{"type": "web_search_call", "id": "ws_1"}, *HI]
    assert prompt_of(server, RESPONSES, body) == expected
    types = [fields["types"] for fields in logged(caplog, "Left out built-in tools")]
    assert types == ["web_search_20250305", "web_search; web_search_call"]


@pytest.mark.parametrize("strict", [False, True])
def test_strictness_reaches_the_grammar(server, constraints, strict):
    flag = {"strict": strict}
    for path, tool, choice in [
        (CHAT, CHAT_TOOL | {"function": FUNCTION | flag}, "required"),
        (RESPONSES, RESPONSES_TOOL | flag, "required"),
        (MESSAGES, MESSAGES_TOOL | flag, {"type": "any"}),
    ]:
        post(server, path, {"tools": [tool], "tool_choice": choice})
        [tool], is_strict = constraints.pop()
        assert (tool.strict, is_strict) == (strict, False)
    flat = {"type": "json_schema", "schema": SCHEMA}
    post(server, CHAT, {"response_format": {"type": "json_schema", "json_schema": flat | flag}})
    post(server, RESPONSES, {"text": {"format": flat | flag}})
    post(server, MESSAGES, {"output_config": {"format": flat}})
    post(server, CHAT, {"guided_json": SCHEMA})
    assert [is_strict for _, is_strict in constraints] == [strict, strict, True, False]


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_unenforced_is_named_in_a_header_and_the_log(server, constraints, caplog, stream):
    expected = "tool %C3%A9: a%0D%0Ab; 100%25%3B c"
    for path, body in [
        (CHAT, {"guided_json": SCHEMA}),
        (RESPONSES, {"text": {"format": {"type": "json_object"}}}),
        (MESSAGES, {"output_format": {"type": "json_schema", "schema": SCHEMA}}),
    ]:
        headers = response_headers(server, path, body | {"stream": stream}, Origin=ORIGIN)
        assert headers["x-treadle-unenforced"] == expected
        assert "x-treadle-unenforced" in headers["access-control-expose-headers"]
        assert "x-treadle-unenforced" not in response_headers(server, path, {"stream": stream})
    assert [fields["parts"] for fields in logged(caplog, "Not enforced")] == [expected] * 3


def test_the_header_is_bounded_and_counts_what_it_omits():
    phrases = [f"{index} {'é' * 9000}" for index in range(50)]
    [value] = omissions.report_omissions("id", [], phrases).values()
    assert len(value) <= omissions.MAX_SUMMARY_LENGTH
    assert value.endswith(f"; and {50 - value.count(';')} more")


def test_an_unknown_route_lists_those_that_exist(server):
    status, reply = post(server, "/responses", {})
    assert status == 404
    for path, operations in json.loads(server.fetch("/openapi.json")[1])["paths"].items():
        for method in operations:
            assert f"{method.upper()} {path}" in reply["error"]["message"]


def test_text_after_a_call_is_a_block_of_its_own_even_within_one_delta():
    builder = BlockBuilder()
    deltas = [
        Delta("A", reasoning="R", tool_calls=[ToolCall(0, "{", "id", "f")]),
        Delta("B", tool_calls=[ToolCall(0, "}"), ToolCall(1, "{", "id2", "g")]),
        Delta(finish_reason="length"),
    ]
    events = [(e.block.index, e.action) for delta in deltas for e in builder.add(delta)]
    assert [block.text for block in builder.blocks] == ["R", "A", "{}", "B", "{"]
    assert [block.is_cut_short for block in builder.blocks] == [False] * 4 + [True]
    assert list(dict.fromkeys(events)) == [
        (index, action) for index in range(5) for action in ("open", "grow", "close")
    ]
    assert events == sorted(events, key=lambda event: event[0])


def test_a_failure_in_a_stream_is_an_event_of_its_dialect(server, monkeypatch):
    monkeypatch.setattr(server.engine.runner, "run", lambda scheduled: 1 / 0)
    *_, error, failed = named_events(server, RESPONSES, {})
    assert (error["type"], failed["response"]["status"]) == ("error", "failed")
    [error] = named_events(server, MESSAGES, {})
    assert error["error"]["type"] == "api_error"
    assert post(server, MESSAGES, {}) == (500, error)


def places(value, path=()):
    """Yield the path of every value inside a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
@settings(max_examples=100)
@given(data=st.data())
def test_a_wrong_value_anywhere_is_never_the_servers_error(server, path, data):
    body = json.loads(json.dumps(CONVERSATIONS[path]))
    *parents, key = data.draw(st.sampled_from(list(places(body))))
    holder = body
    for parent in parents:
        holder = holder[parent]
    holder[key] = data.draw(st.sampled_from([None, 1, True, "", "x", [], [1], [{}], {}, {"a": []}]))
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    assert post(server, path, body | {limit: 1})[0] in (200, 400)
