"""The first rank: it schedules and samples, and tells the others what to run."""

import logging
import queue
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from treadle.backends.base import Backend, Batch, Blocks, Team
from treadle.cluster.follower import Contents, Join, Number, Read, Step
from treadle.cluster.hosts import on_this_machine
from treadle.cluster.link import Failure, Link, Message
from treadle.cluster.ray_hosts import on_ray
from treadle.engine.options import EngineOptions
from treadle.engine.ranks import Ranks
from treadle.engine.seat import Seat
from treadle.errors import LoadError, TreadleError
from treadle.models.share import Share

log = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 0.5  # for the rank that broke an exchange to be named


class Leader(Ranks):
    """If any rank fails, all stop."""

    def __init__(
        self, model: str, options: EngineOptions, vocab_size: int, within: Seat | None
    ) -> None:
        self._size, self._closing = options.tensor_parallel_size, threading.Lock()
        self._stopped, self._loaded = threading.Event(), False
        self._links: dict[int, Link] = {}
        self._replies = {rank: queue.SimpleQueue[Any]() for rank in range(1, self._size)}
        with ExitStack() as cleanup:
            self._leaving = cleanup.enter_context(ExitStack())  # after the others have ended
            local = options.distributed_executor_backend == "mp"
            hosts = on_this_machine(self._size, cleanup) if local else on_ray(options, cleanup)
            first, within = hosts.ranks[0], within or Seat.whole()
            listener = cleanup.enter_context(socket.create_server((first.address, 0)))
            self._team = Team(
                0,
                self._size,
                first.address,
                listener.getsockname(),
                listener.fileno(),
                hosts.memory,
            )
            self.seat: Seat = within.part(*first.place)
            if hosts.first_card is not None:
                self.seat = replace(self.seat, card=hosts.first_card)
            for rank, (link, address, place) in enumerate(hosts.ranks):
                if link:
                    team = self._team._replace(rank=rank, host=address, listener=None)
                    seat, own_card = within if local else None, hosts.first_card is not None
                    link.send(Join(model, options, vocab_size, team, seat, place, own_card))
                    self._links[rank] = link
            self._cleanup = cleanup.pop_all()
        for rank in self._links:
            threading.Thread(target=self._listen, args=[rank], daemon=True).start()

    def least(self, number: int) -> int:
        least = min(number, *(int(self._reply(rank).value) for rank in self._links))
        self._tell_all(Number(least))
        return least

    def join(self, backend: Backend) -> None:
        self._leaving.callback(backend.join(self._team))

    @contextmanager
    def in_step(self) -> Iterator[None]:
        with _interrupts_deferred():
            try:
                yield
            except Exception as error:
                self._stopped.wait(LAST_WORDS_SECONDS)
                self._fail(f"The ranks have stopped: {error!r}")
                raise self._error() from error

    def announce(self, batch: Batch) -> None:
        self._tell_all(Step(replace(batch, embeddings=[])))

    def collect(self, blocks: list[int], own: Blocks, kv_heads: int) -> Blocks:
        step = max(self._size // kv_heads, 1)  # passes over the copies
        for rank in (holders := range(step, self._size, step)):
            self._tell(rank, Read(blocks))
        return np.concatenate([own, *(self._reply(rank).contents for rank in holders)], 1)

    def distribute(self, blocks: list[int], contents: Blocks) -> Blocks:
        def part(rank: int) -> Blocks:
            heads = Share(rank, self._size).kv_heads(contents.shape[1])
            return contents[:, heads.start : heads.stop]

        for rank in self._links:
            self._tell(rank, Contents(blocks, part(rank)))
        return part(0)

    def ready(self) -> None:
        """From now on a failure is logged as it happens, since nothing may be waiting for it."""
        self._loaded = True

    def close(self, reason: str = "The ranks have been shut down.") -> bool:
        """Returns whether they were still running."""
        with self._closing:
            if self.fault:
                return False
            self.fault = reason
        self._stopped.set()
        for replies in self._replies.values():
            replies.put(None)
        self._cleanup.close()
        return True

    def _fail(self, reason: str) -> None:
        if self.close(reason) and self._loaded:
            log.error("%s", reason)

    def _error(self) -> TreadleError:
        return (TreadleError if self._loaded else LoadError)(self.fault)

    def _tell_all(self, message: Message) -> None:
        for rank in self._links:
            self._tell(rank, message)

    def _tell(self, rank: int, message: Message) -> None:
        try:
            self._links[rank].send(message)
        except OSError:
            self._stopped.wait(LAST_WORDS_SECONDS)
            self._fail(f"Rank {rank} has stopped.")
            raise self._error() from None

    def _reply(self, rank: int) -> Any:
        if self.fault or (reply := self._replies[rank].get()) is None:
            raise self._error()
        return reply

    def _listen(self, rank: int) -> None:
        try:
            while True:
                reply = self._links[rank].receive(Number | Contents | Failure)
                if isinstance(reply, Failure):
                    return self._fail(f"Rank {rank} has stopped: {reply.reason}")
                self._replies[rank].put(reply)
        except OSError:
            self._fail(f"Rank {rank} has stopped.")


@contextmanager
def _interrupts_deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if caught:
        signal.raise_signal(signal.SIGINT)
