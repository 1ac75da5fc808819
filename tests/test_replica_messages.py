"""Checks what crosses the channel to a replica, and how a replica compiles grammars again."""

import queue
import socket
import threading
from dataclasses import replace
from types import SimpleNamespace

import msgspec

from treadle.engine.messages import AddRequests, EngineOutput, EngineSamplingParams, Request
from treadle.errors import RequestError, TreadleError
from treadle.ipc.channel import Channel
from treadle.replicas.grammar_queue import MAX_CONCURRENT_COMPILES, GrammarQueue
from treadle.replicas.messages import AddChoices, ReplicaOutputs
from treadle.replicas.pool import ZERO_STATS

PARAMS = EngineSamplingParams(allowed_token_ids=(1, 2), bad_words_token_ids=((3,), (4, 5)))


def through_a_channel(message):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        Channel(ours).send(message)
        return Channel(theirs).receive(type(message))


def make_requests(prompts, n, params=PARAMS):
    """Return n choices of each prompt, of which only the first asks for prompt logprobs."""
    first, stop_ids = replace(params, prompt_logprobs=1), frozenset([7])
    return [
        Request(
            n * i + j, prompt, params if j else first, 9, stop_ids, i, j, priority=-3, group_id=8
        )
        for i, prompt in enumerate(prompts)
        for j in range(n)
    ]


def test_requests_arrive_with_every_field_and_still_share_their_prompts():
    requests = make_requests([[1, 2], [1, 2], [3]], 2)
    requests[1] = replace(requests[1], resumed_tokens=(5, 6))
    arrived = through_a_channel(AddChoices.pack(requests)).unpack()
    assert arrived == requests
    assert list(map(len, AddRequests(arrived).group_by_prompt())) == [2, 2, 2]


def test_what_requests_share_is_sent_once():
    large = replace(PARAMS, allowed_token_ids=(1,) * 100_000)
    matcher = SimpleNamespace(grammar="a" * 100_000, is_json=False)
    requests = make_requests([[1] * 100_000, [2] * 100_000], 64, large)
    message = AddChoices.pack([replace(request, grammar_matcher=matcher) for request in requests])
    num_large_parts = len(msgspec.msgpack.encode(message)) // 100_000
    assert num_large_parts == 2 + 2 + 1  # prompts, params and the grammar


def test_an_error_arrives_with_its_kind_field_and_code():
    errors = RequestError("a", "prompt", "too_long"), RequestError("b"), TreadleError("c")
    message = ReplicaOutputs([EngineOutput(0, error=error) for error in errors], ZERO_STATS)
    for output, error in zip(through_a_channel(message).outputs, errors, strict=True):
        assert (repr(output.error), vars(output.error)) == (repr(error), vars(error))


def test_a_slow_compile_holds_up_no_other_and_ends_with_its_last_request():
    started, sent, failed = queue.SimpleQueue(), queue.SimpleQueue(), queue.SimpleQueue()

    def compile(grammar, *, is_json, cancelled, trusted):
        assert trusted
        if grammar == "slow":
            started.put(cancelled)
            cancelled.wait(60)
            raise RequestError("It was cancelled.")
        return grammar

    def next_added():
        while not (isinstance(message := sent.get(timeout=60), AddRequests) and message.requests):
            pass
        return [(request.id, request.grammar_matcher) for request in message.requests]

    grammars = GrammarQueue(SimpleNamespace(compile=compile), sent.put, failed.put)
    requests, num_threads = make_requests([[1]], 100), threading.active_count()
    grammars.add(requests[:2], "slow", False)
    cancelled = started.get(timeout=60)
    for request in requests[2:]:
        grammars.add([request], "quick", False)
    assert threading.active_count() <= num_threads + MAX_CONCURRENT_COMPILES
    assert sorted(next_added() for _ in requests[2:]) == [[(id, "quick")] for id in range(2, 100)]
    grammars.abort([0])
    assert not cancelled.is_set()
    grammars.abort([1])
    assert cancelled.is_set()
    assert not grammars._compiles
