"""Our replies against OpenAI's specification, and schemathesis against our own."""

import json
import subprocess
import sys

import jsonschema
import pytest
import yaml
from helpers import shared_file
from serving import serve

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"}


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny, max_model_len=128) as server:
        yield server


def with_nulls(schema):
    """The file is OpenAPI 3.1, yet still marks some fields with 3.0's `nullable`."""
    if isinstance(schema, list):
        return list(map(with_nulls, schema))
    if not isinstance(schema, dict):
        return schema
    own = {key: with_nulls(value) for key, value in schema.items()}
    return {"anyOf": [own, {"type": "null"}]} if own.get("nullable") is True else own


@pytest.fixture(scope="module")
def faults():
    text = shared_file("data/openai/openapi.yaml").read_text()
    components = with_nulls(
        yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))["components"]
    )

    def faults(name, reply):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        return [own.json_path for own in jsonschema.Draft202012Validator(schema).iter_errors(reply)]

    return faults


def chunks(server, path, body):
    raw = server.fetch(path, body | {"stream": True, "stream_options": {"include_usage": True}})[1]
    return [json.loads(line[6:]) for line in raw.splitlines() if line.startswith(b"data: {")]


@pytest.mark.parametrize(
    "more",
    [{}, {"n": 2, "logprobs": True, "top_logprobs": 2}, TOOLS | {"parallel_tool_calls": False}],
)
def test_chat(server, faults, more):
    path, body = "/v1/chat/completions", CHAT | {"max_tokens": 40} | more
    assert not faults("CreateChatCompletionResponse", json.loads(server.fetch(path, body)[1]))
    streamed = chunks(server, path, body)
    assert not [f for own in streamed for f in faults("CreateChatCompletionStreamResponse", own)]
    assert faults("CreateChatCompletionResponse", streamed[0])  # the check can fail


@pytest.mark.parametrize("more", [{}, {"n": 2, "logprobs": 2}])
def test_completions(server, faults, more):
    path, body = "/v1/completions", {"prompt": "Hi", "ignore_eos": True} | more
    assert not faults("CreateCompletionResponse", json.loads(server.fetch(path, body)[1]))
    # One schema serves replies and chunks, and lacks the nulls that OpenAI's own streams carry.
    for chunk in chunks(server, path, body):
        nulls = {"$.usage"} if chunk["usage"] is None else set()
        nulls |= {
            "$.choices[0].finish_reason" for own in chunk["choices"] if not own["finish_reason"]
        }
        assert set(faults("CreateCompletionResponse", chunk)) <= nulls


def test_models_and_errors(server, faults):
    for name, path in [
        ("ListModelsResponse", "/v1/models"),
        ("Model", "/v1/models/test"),
        ("ErrorResponse", "/v1/models/other"),
    ]:
        assert not faults(name, json.loads(server.fetch(path)[1]))


def test_schemathesis_finds_no_server_error(server, tmp_path):
    flags = "--checks not_a_server_error --phases fuzzing --max-examples 30 --seed 0"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    result = subprocess.run(
        [*command, *flags.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Tested: 9" in result.stdout
