"""Tests a server whose one engine runs in a process of its own."""

import os
import signal
import sys

import pytest
from helpers import PASSAGE, assert_clean_error, children, is_running, run, wait_until
from serving import launch, serve

from treadle.cli.serve import _gains_from_engine_process
from treadle.engine.options import EngineOptions

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")

SETTINGS = {"max_tokens": 40, "logprobs": 1, "seed": 3}
BODIES = [
    {"prompt": "A", "n": 2, "frequency_penalty": 0.1},
    {"prompt": "B", "guided_regex": "(ab|[c-f]{3}g){5}"},
    {"prompt": PASSAGE, "echo": True, "temperature": 0},
]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"threads": 7}, False),
        ({"threads": 8}, True),
        ({"threads": 8, "backend": "cpu", "device": "auto"}, True),
        ({"threads": 8, "backend": "torch"}, False),
        ({"threads": 8, "device": "cuda"}, False),
        ({"threads": 8, "distributed_executor_backend": "ray"}, False),
    ],
    ids=str,
)
def test_only_many_threads_of_the_kernels_get_a_process_by_default(options, expected):
    assert _gains_from_engine_process(EngineOptions(**options)) == expected


@pytest.mark.parametrize(
    ("flags", "num_children"),
    [("--threads 8", 1), ("--threads 8 --no-engine-process", 0), ("--threads 2", 0)],
)
def test_the_flag_overrides_the_default(tiny, monkeypatch, flags, num_children):
    monkeypatch.delenv("TREADLE_ENGINE_PROCESS")
    with launch("serve", tiny, "--port", 0, *flags.split()) as (process, _, _):
        assert len(children(process.pid)) == num_children


def test_it_answers_as_a_thread_does_and_saves_its_prompts_at_shutdown(tiny, tmp_path):
    with serve(tiny) as server:
        expected = [server.choices(**body, **SETTINGS) for body in BODIES]
    line = ["serve", tiny, "--port", 0, "--engine-process", "--prompt-cache-dir", tmp_path]
    with launch(*line, "--profile") as (process, server, _):
        [engine_pid] = children(process.pid)
        assert [server.choices(**body, **SETTINGS) for body in BODIES] == expected
        assert server.metrics()["vllm:generation_tokens_total"] > 0
        process.terminate()
        assert "Profile of" in process.stderr.read()
        assert process.wait(60) == 0
        assert not is_running(engine_pid)
    with launch(*line) as (_, server, _):
        usage = server.post(prompt=PASSAGE, max_tokens=1)["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] > 0


def test_an_engine_that_dies_is_restarted(tiny):
    with launch("serve", tiny, "--port", 0, "--engine-process") as (process, server, _):
        expected = server.choices(prompt="A", **SETTINGS)
        os.kill(children(process.pid)[0], signal.SIGKILL)
        wait_until(lambda: server.metrics()["treadle:replica_restarts_total"])
        wait_until(lambda: server.fetch("/health")[0] == 200)
        assert server.choices(prompt="A", **SETTINGS) == expected


@pytest.mark.parametrize(
    ("name", "pattern"), [("model.safetensors", "is cut off"), ("tokenizer.json", "tokenizer.json")]
)
def test_a_fault_in_either_process_gives_one_clean_error(tiny_copy, name, pattern):
    os.truncate(tiny_copy / name, 100)
    assert_clean_error(run("serve", tiny_copy, "--port", 0, "--engine-process"), pattern)
