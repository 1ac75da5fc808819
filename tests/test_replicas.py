"""Several engines behind one port."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import PASSAGE, assert_clean_error, children, run, wait_until
from serving import launch, serve

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes in /proc")

LONG = {"max_tokens": 1200, "ignore_eos": True, "logprobs": 1, "seed": 3}
BODIES = [
    {"prompt": "A", "frequency_penalty": 0.1, "repetition_penalty": 1.3, "min_tokens": 9},
    {"prompt": "B", "guided_regex": "(ab|[c-f]{3}g){900}"},
    {"prompt": PASSAGE, "echo": True, "temperature": 0},
    {"prompt": "D", "n": 2, "logit_bias": {"7": 2}, "stop": "never"},
]


@pytest.fixture(scope="module")
def pair(tiny):
    with launch("serve", tiny, "--port", 0, "-dp", 2, "--step-timeout", 4) as (process, server, _):
        yield process, server


@pytest.fixture(scope="module")
def single(tiny):
    with serve(tiny) as server:
        yield server


def wait_for_both(server):
    wait_until(lambda: server.metrics()["treadle:replicas_running"] == 2)


def test_a_prompt_goes_where_it_is_cached(pair):
    def cached(prompt):
        usage = pair[1].post(prompt=prompt, max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached("1" * 321) == 0
    with pair[1].open_completion(prompt="1" * 321, **LONG, n=8):  # so the other takes the next
        wait_until(lambda: pair[1].metrics()["vllm:num_requests_running"])
        assert (cached("2" * 321), cached("1" * 321)) == (0, 0)
    wait_until(pair[1].is_idle)
    assert cached("2" * 321) == 320


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_requests_go_on_elsewhere_with_the_same_text(pair, single, fate):
    process, server = pair
    wait_for_both(server)
    before = server.metrics()
    with ThreadPoolExecutor(8) as threads:
        coming = [threads.submit(server.choices, **own, **LONG) for own in BODIES for _ in "ab"]
        generated = "vllm:generation_tokens_total"
        wait_until(lambda: server.metrics()[generated] > before[generated] + 300)
        os.kill(children(process.pid)[0], fate)
        expected = [single.choices(**own, **LONG) for own in BODIES]
        assert [own.result() for own in coming] == [own for own in expected for _ in "ab"]
    wait_for_both(server)
    wait_until(server.is_idle)
    restarts = "treadle:replica_restarts_total"
    assert server.metrics()[restarts] == before[restarts] + 1


def test_a_stuck_replica_is_found_though_its_clients_give_up(pair):
    process, server = pair
    wait_for_both(server)
    restarts = server.metrics()["treadle:replica_restarts_total"]
    os.kill(children(process.pid)[0], signal.SIGSTOP)
    with (
        server.open_completion(prompt="A", **LONG, stream=True) as first,
        server.open_completion(prompt="B", **LONG, stream=True) as second,
    ):
        assert first.recv(1) and second.recv(1)
    wait_until(lambda: server.metrics()["treadle:replica_restarts_total"] > restarts)


def test_with_no_replica_left_clients_get_an_error_until_one_is_back(pair):
    process, server = pair
    wait_for_both(server)
    next(stream := server.events(prompt="Hi", **LONG))
    for replica in children(process.pid):
        os.kill(replica, signal.SIGKILL)
    assert "No replica is running" in list(stream)[-1]["error"]["message"]
    wait_until(lambda: server.fetch("/health")[0] == 200)
    assert server.choices(prompt="Hi")


def test_a_replica_that_cannot_load_is_one_message(tiny):
    result = run("serve", tiny, "--port", 0, "-dp", 2, "--block-size", 17)
    assert_clean_error(result, "--block-size must be a multiple")
