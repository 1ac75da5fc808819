"""Checks the `treadle` command by running it as a user does."""

import re
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from helpers import GRANITE, SMOLLM, assert_clean_error, edit_json, run, wait_until
from serving import launch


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
