"""One of several engines behind a server, in a process of its own."""

import threading
import time
from dataclasses import replace
from functools import partial

from treadle.engine.messages import AbortRequests, AddRequests, EngineOutput, EngineStats, Request
from treadle.engine.options import EngineOptions
from treadle.engine.resources import WorkerResources
from treadle.errors import TreadleError
from treadle.ipc.channel import Channel, Failure, Message
from treadle.kv_transfer.deferred import DeferredRequests
from treadle.kv_transfer.options import KVTransferOptions
from treadle.launch import load_engine_core


class Begin(Message):
    model: str
    options: EngineOptions
    chat_template: str | None
    kv_options: KVTransferOptions
    index: int
    resources: WorkerResources


class Ready(Message):
    max_model_len: int
    stats: EngineStats


class Order(Message):
    """Choices of one prompt, which is sent once."""

    request: Request  # without its guide
    choices: list[tuple[int, int]]  # each one's id and `choice`
    grammar: tuple[str, bool] | None


class Cancel(Message):
    request_ids: list[int]


class Stop(Message):
    seconds: float


class Report(Message):
    outputs: list[EngineOutput]
    stats: EngineStats


def serve_orders(link: Channel) -> None:
    begin: Begin = link.receive(Begin)
    begin.resources.pin_thread()
    frontend, core = load_engine_core(
        begin.model,
        begin.options,
        begin.chat_template,
        begin.kv_options,
        begin.index,
        begin.resources,
    )
    reporting = threading.Lock()  # so that no stats overtake newer ones
    compilers, stopping = threading.Semaphore(2), threading.Event()

    def report(outputs: list[EngineOutput]) -> None:
        if stopping.is_set():  # nobody may be reading, and a full socket would hold up the saving
            return
        with reporting:
            if failure_reason := core.failure_reason(float("inf")):
                link.send(
                    Failure(failure_reason)
                )  # in place of errors: the requests can go on elsewhere
            else:
                link.send(Report(outputs, core.stats()))

    def watch() -> None:
        """For what happens between steps."""
        counts = core.stats().counters
        while not core.failure_reason(float("inf")):
            time.sleep(1)
            if counts != (counts := core.stats().counters):
                report([])
        report([])

    def guided(requests: list[Request], grammar: str, is_json: bool) -> AddRequests:
        try:
            with compilers:
                guide = frontend.grammar_compiler().compile(grammar, json=is_json)
        except Exception as error:
            report([EngineOutput(own.id, error=TreadleError(str(error))) for own in requests])
            return AddRequests([])
        return AddRequests([replace(own, grammar_matcher=guide) for own in requests])

    frontend.grammar_compiler()  # before there are streams to hold up
    link.send(Ready(frontend.max_model_len, core.stats()))
    core.start(report)
    threading.Thread(target=watch, daemon=True).start()
    compiling = DeferredRequests(core.send)
    while True:
        match link.receive(Order | Cancel | Stop):
            case Stop(seconds):
                stopping.set()
                core.stop(seconds)
                return
            case Cancel(request_ids):
                compiling.abort(AbortRequests(request_ids))
            case Order(request, choices, grammar):
                do_remote_decode = request.do_remote_decode
                requests = [
                    replace(
                        request,
                        id=id,
                        choice_index=choice,
                        do_remote_decode=do_remote_decode and not choice,
                    )
                    for id, choice in choices
                ]
                if grammar:
                    compiling.add(requests, partial(guided, requests, *grammar))
                else:
                    core.send(AddRequests(requests))
