"""Runs inside a replica's process: loads one engine, and serves the pool's requests with it."""

import threading
import time
from dataclasses import replace
from functools import partial

from treadle.engine.messages import AbortRequests, AddRequests, EngineOutput, Request
from treadle.errors import TreadleError
from treadle.ipc.channel import Channel
from treadle.ipc.messages import Failure
from treadle.kv_transfer.deferred import DeferredRequests
from treadle.launch import load_engine_core
from treadle.replicas.messages import (
    AbortChoices,
    AddChoices,
    InitReplica,
    ReplicaOutputs,
    ReplicaReady,
    StopReplica,
)

MAX_CONCURRENT_COMPILES = 2  # of grammars


def run_replica(channel: Channel) -> None:
    """Load the model that the pool names, and handle the pool's messages until it says to stop.

    It is the main function of a replica process.
    """
    init: InitReplica = channel.receive(InitReplica)
    init.resources.pin_thread()
    frontend, core = load_engine_core(
        init.model, init.options, init.chat_template, init.kv_options, init.index, init.resources
    )
    output_lock = threading.Lock()  # so that no stats overtake newer ones
    compile_slots = threading.Semaphore(MAX_CONCURRENT_COMPILES)
    stopping = threading.Event()

    def send_outputs(outputs: list[EngineOutput]) -> None:
        """Send the outputs and the latest stats to the pool, or a Failure if the engine failed."""
        if stopping.is_set():  # nobody may be reading, and a full socket would hold up the saving
            return
        with output_lock:
            if failure_reason := core.failure_reason(float("inf")):
                # The requests' errors are not sent, since they can go on in another replica.
                channel.send(Failure(failure_reason))
            else:
                channel.send(ReplicaOutputs(outputs, core.stats()))

    def monitor_engine() -> None:
        """Check every second for what no step reports: a changed counter, or a failed engine."""
        counters = core.stats().counters
        while not core.failure_reason(float("inf")):
            time.sleep(1)
            previous_counters, counters = counters, core.stats().counters
            if counters != previous_counters:
                send_outputs([])
        send_outputs([])

    def attach_grammar(requests: list[Request], grammar: str, is_json: bool) -> AddRequests:
        """Compile a grammar, and return the requests with it. If that fails, fail them instead."""
        try:
            with compile_slots:
                matcher = frontend.grammar_compiler().compile(grammar, is_json=is_json)
        except Exception as error:
            send_outputs(
                [EngineOutput(request.id, error=TreadleError(str(error))) for request in requests]
            )
            return AddRequests([])
        return AddRequests([replace(request, grammar_matcher=matcher) for request in requests])

    frontend.grammar_compiler()  # built now, before there are streams for it to hold up
    channel.send(ReplicaReady(frontend.max_model_len, core.stats()))
    core.start(send_outputs)
    threading.Thread(target=monitor_engine, daemon=True).start()
    deferred = DeferredRequests(core.send)
    while True:
        match channel.receive(AddChoices | AbortChoices | StopReplica):
            case StopReplica(seconds):
                stopping.set()
                core.stop(seconds)
                return
            case AbortChoices(request_ids):
                deferred.abort(AbortRequests(request_ids))
            case AddChoices(request, choices, grammar):
                requests = _expand_choices(request, choices)
                if grammar:
                    deferred.add(requests, partial(attach_grammar, requests, *grammar))
                else:
                    core.send(AddRequests(requests))


def _expand_choices(request: Request, choices: list[tuple[int, int]]) -> list[Request]:
    """Return a copy of the request for each pair of a request id and a choice index.

    Only choice 0 offers the prompt's KV blocks to a decode instance.
    """
    return [
        replace(
            request,
            id=request_id,
            choice_index=choice_index,
            do_remote_decode=request.do_remote_decode and choice_index == 0,
        )
        for request_id, choice_index in choices
    ]
