"""Checks the `treadle` command by running it as a user does."""

import io
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import GRANITE, SMOLLM, TREADLE, assert_clean_error, edit_json, run, wait_until
from serving import StepGate, launch, serve

from treadle import TreadleError
from treadle.cli import app
from treadle.measure.client import Client
from treadle.server.options import ServerOptions
from treadle.text.tokenizer import Tokenizer


def cpu_ticks(pid):
    """Return the clock ticks of CPU time that a process has used, in user and kernel mode."""
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:15]))


def ticks_in_a_second(pid):
    """Sleep for a second, and return the ticks of CPU time that a process used meanwhile."""
    before = cpu_ticks(pid)
    time.sleep(1)
    return cpu_ticks(pid) - before


def test_version_prints_the_name_and_number():
    assert re.fullmatch(r"treadle \d\S+\n", run("--version").stdout)


@pytest.mark.parametrize("model", [SMOLLM, pytest.param(GRANITE, marks=pytest.mark.slow)])
def test_serve_answers_then_idles_then_stops(model):
    with launch("serve", model, "--port", 0) as (process, server, log):
        assert re.search(r"kernels, \d+ thread.*in bfloat16\n.*KV cache: [\d,]+ tokens", log, re.S)
        reply = server.client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=20,
        )
        assert "Paris" in reply.choices[0].message.content
        if sys.platform == "linux":
            wait_until(lambda: ticks_in_a_second(process.pid) <= 2)  # spinning would take 100
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=300)[1]


def test_chat_remembers_the_conversation_until_it_is_cleared():
    lines = "My name is Quill.\nWhat is my name?\n/clear\nWhat is my name?\n"
    result = run("chat", SMOLLM, "--temperature", 0, "--max-tokens", 12, input=lines)
    _, remembered, forgotten = result.stdout.splitlines()
    assert "Quill" in remembered
    assert "Quill" not in forgotten


def test_a_busy_port_is_a_clean_error(tiny):
    with socket.create_server(("127.0.0.1", 0)) as busy_socket:
        result = run("serve", "--model", tiny, "--port", busy_socket.getsockname()[1])
    assert_clean_error(result, "already in use")


def test_a_missing_or_oversized_model_is_a_clean_error(tiny_copy):
    assert_clean_error(run("serve", tiny_copy / "absent", "--port", 0), "no folder")
    edit_json(tiny_copy / "config.json", hidden_size=6 << 16, intermediate_size=1 << 22)
    result = run("serve", tiny_copy, "--port", 0, "--load-format", "dummy")
    assert_clean_error(result, "too large for memory")


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny, ServerOptions(api_keys=["key"]), reasoning_parser="qwen3") as server:
        yield server


@pytest.fixture
def chat(monkeypatch, capsys):
    """Return a function that pipes lines to `treadle chat`, and gives its status and output."""

    def chat(*flags, lines="Hi\n"):
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
        status = app(["chat", *map(str, flags)], standalone_mode=False)
        return status or 0, *capsys.readouterr()

    return chat


def test_chat_with_a_server_is_the_same_as_with_its_model(server, tiny, chat, monkeypatch):
    flags = "--temperature", 0, "--max-tokens", 8, "--system-prompt", "Be brief."
    lines = "One\nTwo\n/clear\nTwo\n"
    local = chat(tiny, *flags, lines=lines)
    assert len(set(local[1].splitlines())) == 3
    assert chat("--url", server.url, "--api-key", "key", *flags, lines=lines) == local
    monkeypatch.setenv("TREADLE_API_KEY", "key other")
    monkeypatch.setenv("TREADLE_DEVICE", "cpu")  # which is no flag
    assert chat("test", "--url", server.port, *flags, lines=lines) == local


def test_chat_shows_a_servers_reasoning_and_goes_on_after_a_refusal(server, tiny, chat):
    script = Tokenizer.load(tiny).encode("<think>Hm</think>\x1b[2JYes", add_special_tokens=False)
    with server.scripted_output(script):
        status, out, err = chat("--url", server.url, "--api-key", "key", lines="x" * 3000 + "\nHi")
    assert (status, out) == (1, "Hm\n\n[2JYes\n")
    assert re.fullmatch(r"Error: .* answered 400: .*maximum context length.* afresh.\n", err)


def test_chat_reports_an_answer_that_breaks_off(server, chat, monkeypatch):
    chunks = [{"choices": [{"delta": {"content": "Half"}}]}]
    monkeypatch.setattr(Client, "stream", lambda *_: (chunk for chunk in chunks))
    status, out, err = chat("--url", server.url, "--api-key", "key")
    assert (status, out) == (1, "Half\n")
    assert err.endswith("in mid-answer.\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "401.*needs an API key"),
        ("--api-key 雪", "printable ASCII"),
        ("--api-key key --model-name other", "no model 'other', only .'test'"),
        ("--dtype auto", "--dtype is for loading a model"),
        ("--chat-template x", "--chat-template is for loading a model"),
    ],
)
def test_chat_with_a_server_refuses_at_once(server, chat, flags, message):
    with pytest.raises(TreadleError, match=message):
        chat("--url", server.url, *flags.split())


def test_ctrl_c_stops_a_servers_answer_but_not_the_chat(server):
    command = [*TREADLE, "chat", "--url", server.url, "--api-key", "key"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        with server.scripted_output([70] * 99), StepGate(server.engine.runner) as gate:
            os.write(process.stdin.fileno(), b"Hi\n")
            gate.allow(2)
            assert process.stdout.read(1)
            process.send_signal(signal.SIGINT)
            wait_until(lambda: server.metrics()["vllm:request_success_total abort"] == 1)
        wait_until(server.is_idle)
        with server.scripted_output([0]):
            assert process.communicate(b"Again\n")[0].endswith(b"\n!\n")
    assert process.returncode == 0
