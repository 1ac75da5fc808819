"""The first rank: it schedules and samples, and tells the others what to run."""

import logging
import queue
import signal
import socket
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.backends.base import Backend, Batch, KVBlocks, ProcessGroupInfo
from treadle.distributed.mp_executor import on_this_machine
from treadle.distributed.ray_executor import on_ray
from treadle.distributed.worker import Contents, Join, Number, Read, Step
from treadle.engine.engine import Engine
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.loading.loader import load_engine
from treadle.engine.options import EngineOptions
from treadle.engine.process_group import ProcessGroup
from treadle.engine.resources import WorkerResources
from treadle.errors import LoadError, TreadleError
from treadle.ipc.channel import Channel, Failure, Message
from treadle.layers.shard import ShardSpec

log = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 0.5  # for the rank that broke an exchange to be named


class Driver(ProcessGroup):
    """If any rank fails, all stop."""

    def __init__(
        self, model: str, options: EngineOptions, vocab_size: int, within: WorkerResources | None
    ) -> None:
        self._size, self._closing = options.tensor_parallel_size, threading.Lock()
        self._stopped, self._loaded = threading.Event(), False
        self._links: dict[int, Channel] = {}
        self._replies = {rank: queue.SimpleQueue[Any]() for rank in range(1, self._size)}
        with ExitStack() as cleanup:
            self._leaving = cleanup.enter_context(ExitStack())  # after the others have ended
            local = options.distributed_executor_backend == "mp"
            hosts = on_this_machine(self._size, cleanup) if local else on_ray(options, cleanup)
            first, within = hosts.ranks[0], within or WorkerResources.of_machine()
            listener = cleanup.enter_context(socket.create_server((first.address, 0)))
            self._team = ProcessGroupInfo(
                0,
                self._size,
                first.address,
                listener.getsockname(),
                listener.fileno(),
                hosts.memory,
            )
            self.resources: WorkerResources = within.partition(*first.place)
            if hosts.first_card is not None:
                self.resources = replace(self.resources, first_device=hosts.first_card)
            for rank, (link, address, place) in enumerate(hosts.ranks):
                if link:
                    team = self._team._replace(rank=rank, host=address, listener_fd=None)
                    resources, own_card = within if local else None, hosts.first_card is not None
                    link.send(Join(model, options, vocab_size, team, resources, place, own_card))
                    self._links[rank] = link
            self._cleanup = cleanup.pop_all()
        for rank in self._links:
            threading.Thread(target=self._listen, args=[rank], daemon=True).start()

    def all_reduce_min(self, number: int) -> int:
        least = min(number, *(int(self._reply(rank).value) for rank in self._links))
        self._tell_all(Number(least))
        return least

    def init_backend(self, backend: Backend) -> None:
        self._leaving.callback(backend.init_process_group(self._team))

    @contextmanager
    def lockstep(self) -> Iterator[None]:
        with _interrupts_deferred():
            try:
                yield
            except Exception as error:
                self._stopped.wait(LAST_WORDS_SECONDS)
                self._fail(f"The ranks have stopped: {error!r}")
                raise self._error() from error

    def broadcast_batch(self, batch: Batch) -> None:
        self._tell_all(Step(replace(batch, embeddings=[])))

    def gather_kv_heads(self, blocks: list[int], own: KVBlocks, kv_heads: int) -> KVBlocks:
        step = max(self._size // kv_heads, 1)  # passes over the copies
        for rank in (holders := range(step, self._size, step)):
            self._tell(rank, Read(blocks))
        return np.concatenate([own, *(self._reply(rank).contents for rank in holders)], 1)

    def scatter_kv_heads(self, blocks: list[int], contents: KVBlocks) -> KVBlocks:
        def part(rank: int) -> KVBlocks:
            heads = ShardSpec(rank, self._size).kv_heads(contents.shape[1])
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
            if self.failure_reason:
                return False
            self.failure_reason = reason
        self._stopped.set()
        for replies in self._replies.values():
            replies.put(None)
        self._cleanup.close()
        return True

    def _fail(self, reason: str) -> None:
        if self.close(reason) and self._loaded:
            log.error("%s", reason)

    def _error(self) -> TreadleError:
        return (TreadleError if self._loaded else LoadError)(self.failure_reason)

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
        if self.failure_reason or (reply := self._replies[rank].get()) is None:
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


def load_distributed_engine(
    checkpoint: Checkpoint,
    options: EngineOptions,
    vocab_size: int,
    resources: WorkerResources | None,
) -> tuple[Engine, int]:
    """Start the other ranks, and load the first rank's engine as `load_engine` does.

    The other ranks end when the engine is garbage-collected.
    """
    checkpoint.model_shard(0, options)  # a split that cannot work is refused before any rank starts
    name = checkpoint.repository.name
    name = str(folder.absolute()) if (folder := Path(name).expanduser()).is_dir() else name
    driver = Driver(name, options, vocab_size, resources)
    log.info("%d ranks share the model. The first has:", options.tensor_parallel_size)
    try:
        with driver.resources.pinned():
            engine, max_model_len = load_engine(checkpoint, options, vocab_size, driver)
    except BaseException:
        driver.close()
        raise
    driver.ready()
    weakref.finalize(engine, driver.close)
    return engine, max_model_len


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
