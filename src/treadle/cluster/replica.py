"""One of several engines behind a server, in a process of its own."""

import threading
import time
from dataclasses import replace
from functools import partial

from treadle.cluster.detour import Detour
from treadle.cluster.link import Failure, Link, Message
from treadle.cluster.options import ClusterOptions
from treadle.cluster.start import load_service
from treadle.engine.messages import Abort, Add, Output, Request, Stats
from treadle.engine.options import EngineOptions
from treadle.engine.seat import Seat
from treadle.errors import TreadleError


class Begin(Message):
    model: str
    options: EngineOptions
    chat_template: str | None
    cluster: ClusterOptions
    index: int
    seat: Seat


class Ready(Message):
    max_model_len: int
    stats: Stats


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
    outputs: list[Output]
    stats: Stats


def serve_orders(link: Link) -> None:
    begin: Begin = link.receive(Begin)
    begin.seat.take()
    frontend, service = load_service(
        begin.model, begin.options, begin.chat_template, begin.cluster, begin.index, begin.seat
    )
    reporting = threading.Lock()  # so that no stats overtake newer ones
    compilers, stopping = threading.Semaphore(2), threading.Event()

    def report(outputs: list[Output]) -> None:
        if stopping.is_set():  # nobody may be reading, and a full socket would hold up the saving
            return
        with reporting:
            if fault := service.fault(float("inf")):
                link.send(Failure(fault))  # in place of errors: the requests can go on elsewhere
            else:
                link.send(Report(outputs, service.stats()))

    def watch() -> None:
        """For what happens between steps."""
        counts = service.stats().counts
        while not service.fault(float("inf")):
            time.sleep(1)
            if counts != (counts := service.stats().counts):
                report([])
        report([])

    def guided(requests: list[Request], grammar: str, is_json: bool) -> Add:
        try:
            with compilers:
                guide = frontend.grammar_compiler().compile(grammar, json=is_json)
        except Exception as error:
            report([Output(own.id, error=TreadleError(str(error))) for own in requests])
            return Add([])
        return Add([replace(own, guide=guide) for own in requests])

    frontend.grammar_compiler()  # before there are streams to hold up
    link.send(Ready(frontend.max_model_len, service.stats()))
    service.start(report)
    threading.Thread(target=watch, daemon=True).start()
    compiling = Detour(service.send)
    while True:
        match link.receive(Order | Cancel | Stop):
            case Stop(seconds):
                stopping.set()
                service.stop(seconds)
                return
            case Cancel(request_ids):
                compiling.abort(Abort(request_ids))
            case Order(request, choices, grammar):
                hands_over = request.hands_over
                requests = [
                    replace(request, id=id, choice=choice, hands_over=hands_over and not choice)
                    for id, choice in choices
                ]
                if grammar:
                    compiling.add(requests, partial(guided, requests, *grammar))
                else:
                    service.send(Add(requests))
