"""Checks the line that the log has for each request, its id, and the count by status."""

import json
import logging
import os
import urllib.request

import pytest
from helpers import wait_until
from serving import JSON, StepGate, launch, serve

from treadle.server import background_log, tokenization
from treadle.server.options import ServerOptions

COMPLETIONS = "/v1/completions"
BODY = {"prompt": "secret " * 6, "max_tokens": 3, "n": 2, "ignore_eos": True}


@pytest.fixture
def lines(caplog):
    """Return a function that waits for this many request lines, and returns their fields.

    A line is logged after its response is sent, so they are in order only if each is awaited.
    """
    caplog.set_level(logging.INFO, "treadle")

    def wait_for(count):
        def read():
            return [record.fields for record in caplog.records if record.msg == "Request"]

        wait_until(lambda: len(read()) >= count)
        return read()

    return wait_for


def post(server, body, **headers):
    """Return a completion's X-Request-Id header and its `id`."""
    request = urllib.request.Request(
        server.url + COMPLETIONS, json.dumps(body).encode(), JSON | headers
    )
    with urllib.request.urlopen(request, timeout=300) as reply:
        return reply.headers["X-Request-Id"], json.load(reply)["id"]


def test_a_request_has_one_line_with_its_counts_and_times_but_not_its_text(tiny, lines):
    with serve(tiny) as server:
        header, completion_id = post(server, BODY)
        lines(1)
        assert server.fetch("/health")[0] == 200
        assert post(server, BODY, **{"X-Request-Id": "a b"}) == ("a b", "cmpl-a b")
        lines(2)
        assert post(server, BODY | {"request_id": "c"}) == ("c", "cmpl-c")
        first, second, third = lines(3)
    assert (first["id"], second["id"], third["id"]) == (header, "a b", "c")
    assert completion_id == f"cmpl-{header}"
    expected = {"route": COMPLETIONS, "status": 200, "prompt_tokens": 42, "completion_tokens": 6}
    assert first.items() >= (expected | {"cached_tokens": 0}).items()
    assert second["cached_tokens"] == 32
    assert 0 <= first["queue_ms"] <= first["first_token_ms"] <= first["total_ms"]
    assert "secret" not in repr(first)


def test_every_kind_of_ending_is_logged_and_counted(tiny, lines, monkeypatch):
    def fail(*_):
        raise MemoryError

    with serve(tiny) as server:
        server.fetch(COMPLETIONS, BODY | {"guided_regex": "(secret"})
        lines(1)
        server.fetch("/no/such/route")
        lines(2)
        monkeypatch.setattr(tokenization, "detokenize", fail)
        server.fetch("/detokenize", {"tokens": [1]})
        lines(3)
        with monkeypatch.context() as patch:
            patch.setattr(server.engine.runner, "run", fail)
            assert server.fetch(COMPLETIONS, BODY | {"stream": True})[0] == 200
        lines(4)
        with StepGate(server.engine.runner) as gate:
            with server.open_completion(**BODY):
                gate.wait_for_step()
            logged = lines(5)
        counts = {name: n for name, n in server.metrics().items() if "http_responses" in name}
    endings = ["/v1/completions 400", "other 404", "/detokenize 500"]
    endings += ["/v1/completions 500", "/v1/completions 499"]
    assert [line["status"] for line in logged] == [400, 404, 500, 500, 499]
    assert counts == {f"treadle:http_responses_total {ending}": 1 for ending in endings}
    assert logged[0]["param"] == "guided_regex"
    assert "MemoryError" in logged[3]["error"]
    assert "secret" not in repr(logged)


def test_text_is_logged_only_on_request_and_the_log_can_be_off(tiny, lines):
    with serve(tiny, ServerOptions(log_requests=False)) as server:
        server.post(**BODY)
    with serve(tiny, ServerOptions(log_request_text=True, api_keys=["key"])) as server:
        reply = server.fetch(COMPLETIONS, BODY, Authorization="Bearer key")[1]
        lines(1)
        server.fetch(COMPLETIONS, BODY)
        answered, refused = lines(2)
    assert answered["prompts"] == [BODY["prompt"]]
    assert answered["answers"] == [choice["text"] for choice in json.loads(reply)["choices"]]
    assert refused["status"] == 401


def test_a_log_that_nobody_reads_stops_neither_requests_nor_shutdown(tiny):
    with launch("serve", tiny, "--port", 0, "--log-format", "json") as (process, server, _):
        for _ in range(300):  # several times what a pipe holds
            assert server.fetch("/" + "x" * 200, **{"X-Request-Id": "y" * 200})[0] == 404
        process.terminate()
        assert process.wait(300) == 0
        assert json.loads(process.stderr.readline())["status"] == 404


def test_records_that_a_full_log_drops_are_counted(monkeypatch, caplog):
    monkeypatch.setattr(background_log, "MAX_PENDING_BYTES", 3 << 20)
    read_end, write_end = os.pipe()
    stream = background_log.BackgroundStream(write_end)
    for letter in "abcdef":
        stream.write(letter * (1 << 20) + "\n")  # more than a pipe holds
    with os.fdopen(read_end) as reader:
        assert [reader.readline()[0] for _ in range(3)] == list("abc")
    wait_until(lambda: "3 records were dropped" in caplog.text)
    os.close(write_end)
