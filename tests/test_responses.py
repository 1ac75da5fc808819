"""Checks the Responses API, mostly through the `openai` client."""

import openai
import pydantic
import pytest
from dialects import (
    FULL_ANSWER,
    HI,
    RESPONSES,
    RESPONSES_TOOL,
    call,
    named_events,
    post,
    prompt_of,
    response_headers,
    serve_agent,
)

from treadle.server.openai_responses import body as body_module
from treadle.server.openai_responses import store

GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
PATCH = {"type": "custom", "name": "patch", "format": GRAMMAR}
NAMESPACE = {"type": "namespace", "name": "sky", "description": "Up.", "tools": [RESPONSES_TOOL]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_agent(tmp_path_factory.mktemp("agent")) as server:
        yield server


def create(server, text, **options):
    """Return the response in which the model writes this text."""
    with server.scripted_text(text):
        return server.client.responses.create(**{"model": "test", "input": "Hi"} | options)


def dump(items):
    return [item.model_dump(exclude_none=True) for item in items]


def summarize(response):
    """Return a response's status and output, without random ids or the client's additions."""
    hidden = {"id": True, "call_id": True, "parsed_arguments": True}
    output = [item.model_dump(exclude=hidden, exclude_none=True) for item in response.output]
    return response.status, output, response.usage.output_tokens_details


@pytest.mark.parametrize("limit", [1, 4, 12, 66, 500])
@pytest.mark.parametrize("reasoning", [{}, {"summary": "auto"}])
def test_a_stream_adds_up_to_the_whole_response(server, limit, reasoning):
    options = {"tools": [RESPONSES_TOOL], "max_output_tokens": limit, "reasoning": reasoning}
    whole = create(server, FULL_ANSWER, **options)
    assert whole.status == ("completed" if limit == 500 else "incomplete")
    with (
        server.scripted_text(FULL_ANSWER),
        server.client.responses.stream(model="test", input="Hi", **options) as stream,
    ):
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    assert summarize(final) == summarize(whole)
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in final.output]
    for item in final.output:
        deltas = [e for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        is_call = item.type == "function_call"
        text = item.arguments if is_call else (item.content or item.summary)[0].text
        assert "".join(event.delta for event in deltas) == text
        assert not deltas or getattr(deltas[-1], "snapshot", text) == text


def test_items_come_in_the_order_that_the_model_wrote_them(server):
    response = create(server, f"{FULL_ANSWER}Done.", tools=[RESPONSES_TOOL])
    types = ["reasoning", "message", "function_call", "function_call", "message"]
    assert [item.type for item in response.output] == types
    assert response.output[0].content[0].text == "Hm, é."
    assert response.output_text == "One moment.Done."
    assert response.output[2].arguments == '{"city": "Oslo"}'
    assert response.usage.output_tokens_details.reasoning_tokens == 1 + len("Hm, é.".encode())


def test_every_way_to_continue_gives_the_prompt_that_the_model_wrote(server):
    options = {"include": ["reasoning.encrypted_content"], "instructions": "Only once."}
    first = create(server, FULL_ANSWER, tools=[RESPONSES_TOOL], **options)
    items, id = dump(first.output), first.output[2].call_id
    result = {"type": "function_call_output", "call_id": id, "output": "Rain"}
    for body in [
        {"previous_response_id": first.id, "input": [result]},
        {"input": [*HI, *items, result]},
        {"input": [*HI, items[0] | {"content": None}, *items[1:], result]},
        {"input": [*HI, {"type": "reasoning", "id": items[0]["id"]}, *items[1:], result]},
        {"input": [*HI, *({"type": "item_reference", "id": i["id"]} for i in items), result]},
        {"input": [*HI, *({"id": item["id"]} for item in items), result]},
    ]:
        expected = f"[user]Hi[assistant]{FULL_ANSWER}[tool{id}]Rain[assistant]"
        assert prompt_of(server, RESPONSES, body) == expected


def test_a_stored_response_can_be_read_listed_continued_and_deleted(server):
    responses = server.client.responses
    first = create(server, "A", metadata={"k": "v"})
    second = create(server, "B", input="So?", previous_response_id=first.id)
    assert responses.retrieve(first.id) == first
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)
    assert post(server, RESPONSES, {"input": [{"id": first.output[0].id}]})[0] == 404
    for order, texts in [("asc", ["Hi", "A", "So?"]), ("desc", ["So?", "A", "Hi"])]:
        pages = responses.input_items.list(second.id, limit=2, order=order)
        assert [item.content[0].text for item in pages] == texts
    prompt = prompt_of(server, RESPONSES, {"previous_response_id": second.id})
    assert prompt == "[user]Hi[assistant]A[user]So?[assistant]B[user]Hi[assistant]"
    for query in ("/input_items?limit=0", "/input_items?after=x", "?stream=true"):
        assert server.fetch(f"{RESPONSES}/{second.id}{query}")[0] == 400


def test_a_stream_is_stored_unless_it_asks_not_to_be(server):
    for is_stored in (True, False):
        id = named_events(server, RESPONSES, {"store": is_stored})[0]["response"]["id"]
        status, reply = post(server, RESPONSES, {"previous_response_id": id})
        assert status == (200 if is_stored else 400)
    assert reply["error"]["code"] == "previous_response_not_found"


@pytest.mark.parametrize("limit", ["MAX_STORED_RESPONSES", "MAX_STORED_BYTES"])
def test_the_store_drops_the_least_recently_used(server, monkeypatch, limit):
    first, second = create(server, "A"), create(server, "B")
    size = server.app.state.response_store.get(first.id).num_bytes  # which is a use
    monkeypatch.setattr(store, limit, 2 if limit == "MAX_STORED_RESPONSES" else 2.5 * size)
    third = create(server, "C")
    statuses = [server.fetch(f"{RESPONSES}/{r.id}")[0] for r in (first, second, third)]
    assert statuses == [200, 404, 200]


def test_references_cannot_grow_a_request_past_the_limit_on_bodies(server, monkeypatch):
    monkeypatch.setattr(body_module, "MAX_BODY_BYTES", 1000)
    reference = {"id": create(server, "A").output[0].id}
    assert post(server, RESPONSES, {"input": [reference]})[0] == 200
    assert post(server, RESPONSES, {"input": [reference] * 10})[1]["error"]["param"] == "input"


def test_custom_and_namespaced_tools_are_called_by_their_own_names(server):
    text = call("patch", '{"input": "a\\nb"}') + call("sky__weather")
    custom, function = create(server, text, tools=[PATCH, NAMESPACE]).output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")
    assert (function.namespace, function.name) == ("sky", "weather")
    result = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "ok"}
    tools = {"type": "additional_tools", "role": "developer", "tools": [PATCH, NAMESPACE]}
    body = {"input": [tools, *HI, *dump([custom, function]), result], "prompt_cache_key": "k"}
    prompt = prompt_of(server, RESPONSES, body)
    assert all(piece in prompt for piece in (text, "start: /.+/", "Up."))
    assert "patch" in response_headers(server, RESPONSES, body)["x-treadle-unenforced"]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [RESPONSES_TOOL]},
    ],
)
def test_tool_choice_forces_a_call(server, choice):
    options = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    response = server.client.responses.create(
        model="test", input="Hi", temperature=0, tools=[PATCH, RESPONSES_TOOL], **options
    )
    assert [item.name for item in response.output] == ["weather"]


def test_text_format_is_enforced(server):
    class Answer(pydantic.BaseModel):
        ok: bool

    response = server.client.responses.parse(
        model="test", input="Hi", text_format=Answer, temperature=0, reasoning={"effort": "none"}
    )
    assert isinstance(response.output_parsed, Answer)


def test_logprobs_are_those_of_chat(server):
    with server.scripted_text("Yes"):
        expected = server.chat("Hi", logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert dump(create(server, "Yes", top_logprobs=2).output[0].content[0].logprobs) == dump(
        expected
    )


def user(part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": []}, "input"),
        ({"input": "x" * 5000}, "input"),
        ({"input": [{"role": "tool", "content": "x"}]}, "input[0]"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0]"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "input[0]"),
        (user({"type": "input_file", "file_id": "f"}), "input[0].content[0]"),
        (
            user({"type": "input_image", "image_url": "data:,"}) | {"instructions": "x"},
            "input[0].content[0]",
        ),
        ({"max_output_tokens": 5000}, "max_output_tokens"),
        ({"tools": [{"type": "web_search"}, {"type": "function"}]}, "tools[1]"),
        ({"tools": [RESPONSES_TOOL] * 2}, "tools[1]"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"max_tokens": 1}, "max_tokens"),
    ],
)
def test_an_error_names_the_field_as_the_request_did(server, body, field):
    status, reply = post(server, RESPONSES, body)
    assert (status, reply["error"]["param"]) == (400, field)
    assert field in reply["error"]["message"]
