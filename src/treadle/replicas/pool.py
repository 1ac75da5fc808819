"""Several engines behind one server. One that dies is restarted, and its requests move on."""

import logging
import queue
import select
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec

from treadle.engine.core import OutputCallback
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.messages import AbortRequests, AddRequests, EngineOutput, EngineStats, Request
from treadle.engine.options import EngineOptions
from treadle.engine.resources import WorkerResources
from treadle.errors import LoadError, TreadleError
from treadle.frontend import Frontend, load_frontend
from treadle.ipc.channel import Failure, Message
from treadle.ipc.child import ChildProcess
from treadle.kv_transfer.options import KVTransferOptions
from treadle.replicas.affinity import SeenPrefixes, prefix_keys
from treadle.replicas.process import Begin, Cancel, Order, Ready, Report, Stop, serve_orders

log = logging.getLogger(__name__)

LOAD_TOKENS = 128  # a running request weighs as much as reading this many tokens of a prompt
SUSPECT_SECONDS = 5.0  # of silence, after which the others are preferred
MOST_MOVES = 2  # a request that kills its replica must not kill them all
LONGEST_PAUSE = 60.0  # between restarts that fail
NONE_RUNNING = "No replica is running. They are being restarted."


@dataclass
class Job:
    request: Request
    unread: int  # tokens of its prompt
    tokens: list[int] = field(default_factory=list)
    moves: int = 0


class Replica:
    """One life of a process."""

    def __init__(self, begin: Begin) -> None:
        level = logging.getLogger("treadle").getEffectiveLevel()
        self.begin, self.child = begin, ChildProcess(serve_orders, f"Replica {begin.index}", level)
        self.jobs: dict[int, Job] = {}
        self.awaited_since: float | None = None
        self.outbox = queue.SimpleQueue[Message | None]()  # a stuck process must block no caller
        self.outbox.put(begin)
        threading.Thread(target=self._send_all, daemon=True).start()

    def wait_until_ready(self) -> None:
        try:
            message = self.child.link.receive(Ready | Failure)
        except OSError:
            message = Failure(f"Replica {self.begin.index} stopped while it was loading.")
        if isinstance(message, Failure):
            raise LoadError(message.reason)
        self.max_model_len: int = message.max_model_len
        self.stats: EngineStats = message.stats
        options = self.begin.options
        cached = self.stats.num_blocks * options.block_size * options.enable_prefix_caching
        self.seen = SeenPrefixes(cached)

    def silent_seconds(self) -> float:
        """Only a report ends a silence, so clients that give up cannot hide one."""
        since = self.awaited_since
        return 0.0 if since is None else time.monotonic() - since

    def cost(self, keys: list[int]) -> tuple[bool, bool, int]:
        """Of taking a prompt, to be compared with the other replicas'."""
        load = sum(job.unread + LOAD_TOKENS for job in self.jobs.values())
        is_full = len(self.jobs) >= self.begin.options.max_num_seqs
        return (
            self.silent_seconds() > SUSPECT_SECONDS,
            is_full,
            load - self.seen.cached_tokens(keys),
        )

    def end(self) -> None:
        self.outbox.put(None)
        self.child.end()

    def _send_all(self) -> None:
        with suppress(OSError):
            while message := self.outbox.get():
                self.child.link.send(message)


class ReplicaPool:
    """Implements Service."""

    def __init__(self, begins: list[Begin], step_timeout: float) -> None:
        self._step_timeout = step_timeout
        self._lock, self._stopping = threading.RLock(), threading.Event()
        self._all = [Replica(begin) for begin in begins]  # by index, also while they load
        self._running: list[Replica] = []
        try:
            for replica in self._all:
                replica.wait_until_ready()
        except BaseException:
            self.stop(0)
            raise
        self._running = list(self._all)
        self.max_model_len = min(replica.max_model_len for replica in self._all)
        self._past = EngineStats(0, 0, 0, 0, 0, 0, {})  # counters of the replicas that have died

    def start(self, on_outputs: OutputCallback) -> None:
        self._on_outputs = on_outputs
        for replica in self._all:
            threading.Thread(target=self._supervise, args=[replica], daemon=True).start()

    def stop(self, seconds: float) -> None:
        """Those that keep prompts on disk get this long to finish saving them."""
        deadline = time.monotonic() + seconds
        with self._lock:
            self._stopping.set()
            saving = [own for own in self._running if own.begin.kv_options.prompt_cache_dir]
        for replica in saving:
            replica.outbox.put(Stop(seconds))
        for replica in saving:
            replica.child.wait(deadline - time.monotonic())
        with self._lock:
            for replica in self._all:
                replica.end()

    def failure_reason(self, step_timeout: float) -> str:
        return "" if self._running else NONE_RUNNING

    def stats(self) -> EngineStats:
        with self._lock:
            running = EngineStats(0, 0, 0, 0, 0, 0, {"replicas_running": len(self._running)})
            return _total([self._past, running, *(replica.stats for replica in self._running)])

    def send(self, message: AddRequests | AbortRequests) -> None:
        with self._lock:
            if isinstance(message, AddRequests):
                for group in message.group_by_prompt():
                    self._place([Job(request, 0) for request in group])
                return
            for replica in self._running:
                if ids := [id for id in message.request_ids if replica.jobs.pop(id, None)]:
                    replica.outbox.put(Cancel(ids))

    def _place(self, jobs: list[Job]) -> None:
        """Choices of one prompt go where the least work stands before their first token."""
        request = jobs[0].request
        if not self._running:
            self._fail(jobs, NONE_RUNNING)
            return
        keys = prefix_keys(request)
        chosen = min(self._running, key=lambda own: own.cost(keys))
        jobs[0].unread = len(request.prompt) - chosen.seen.cached_tokens(keys)
        chosen.seen.add(keys)
        chosen.awaited_since = chosen.awaited_since or time.monotonic()
        chosen.jobs |= {job.request.id: job for job in jobs}
        plain = replace(request, grammar_matcher=None, resumed_tokens=tuple(jobs[0].tokens))
        grammar = (
            (request.grammar_matcher.grammar, request.grammar_matcher.is_json)
            if request.grammar_matcher
            else None
        )
        chosen.outbox.put(
            Order(plain, [(j.request.id, j.request.choice_index) for j in jobs], grammar)
        )

    def _supervise(self, replica: Replica) -> None:
        while True:
            reason = self._relay(replica)
            if self._stopping.is_set():
                return
            log.error("Replica %d is being restarted: %s", replica.begin.index, reason)
            self._retire(replica)
            if not (successor := self._restart(replica.begin)):
                return
            replica = successor

    def _relay(self, replica: Replica) -> str:
        """Returns why the replica is of no more use."""
        link, incoming = replica.child.link, select.poll()
        with suppress(OSError, ValueError):
            incoming.register(link.socket, select.POLLIN)
            while True:
                if not incoming.poll(1000):
                    if replica.silent_seconds() > self._step_timeout:
                        return "It is stuck."
                    continue
                match link.receive(Report | Failure):
                    case Failure(reason):
                        return str(reason)
                    case Report(outputs, stats):
                        with self._lock:
                            replica.stats = stats
                            self._on_outputs([own for own in outputs if _record(replica.jobs, own)])
                            replica.awaited_since = time.monotonic() if replica.jobs else None
        return "It has stopped."

    def _retire(self, replica: Replica) -> None:
        with self._lock:
            self._running.remove(replica)
            counts = Counter(replica.stats.counters) + Counter(replica_restarts=1)
            del counts["handover_held_bytes"], counts["prompt_cache_held_bytes"]
            counted = replica.stats.num_preemptions, replica.stats.num_computed_tokens
            self._past = _total([self._past, EngineStats(0, 0, 0, 0, *counted, counts)])
            for job in replica.jobs.values():
                job.moves += 1
                if job.moves > MOST_MOVES:
                    self._fail([job], f"{job.moves} replicas died while they ran this request.")
                else:
                    self._place([job])
        replica.end()

    def _restart(self, begin: Begin) -> Replica | None:
        """It must take every request that the server has promised to."""
        options = replace(begin.options, max_model_len=self.max_model_len)
        begin = msgspec.structs.replace(begin, options=options)
        pause = 0.0
        while not self._stopping.wait(pause):
            try:
                with self._lock:
                    replica = self._all[begin.index] = Replica(begin)
                replica.wait_until_ready()
            except (LoadError, OSError) as error:
                self._all[begin.index].end()
                pause = min(2 * pause + 1, LONGEST_PAUSE)
                if not self._stopping.is_set():
                    log.error("Replica %d will be tried in %.0f s: %s", begin.index, pause, error)
            else:
                with self._lock:
                    self._running.append(replica)
                log.info("Replica %d is back", begin.index)
                return replica
        return None

    def _fail(self, jobs: list[Job], reason: str) -> None:
        self._on_outputs([EngineOutput(job.request.id, error=TreadleError(reason)) for job in jobs])


def _record(jobs: dict[int, Job], output: EngineOutput) -> bool:
    """Returns whether its request is still wanted."""
    if job := jobs.get(output.request_id):
        job.unread = 0
        job.tokens += output.tokens
        if output.finish_reason or output.error:
            del jobs[output.request_id]
    return bool(job)


def _total(each: list[EngineStats]) -> EngineStats:
    counts = Counter[str]()
    for own in each:
        counts.update(own.counters)
    numbers = {
        name: sum(vars(own)[name] for own in each) for name in vars(each[0]) if name != "counters"
    }
    return EngineStats(**numbers, counters=counts)


def load_replicas(
    model: str,
    options: EngineOptions,
    chat_template: str | None,
    kv_options: KVTransferOptions,
    num_replicas: int,
    step_timeout: float,
) -> tuple[Frontend, ReplicaPool]:
    checkpoint = Checkpoint.read(model, options)
    frontend = load_frontend(checkpoint, options, chat_template)
    checkpoint.model_shard(0, options)  # a split that cannot work is refused before the download
    checkpoint.tensor_source(options)
    count, machine = num_replicas, WorkerResources.of_machine()
    seats = [
        machine.partition(index, count, options.tensor_parallel_size) for index in range(count)
    ]
    begins = [Begin(model, options, chat_template, kv_options, *own) for own in enumerate(seats)]
    replicas = ReplicaPool(begins, step_timeout)
    return replace(frontend, max_model_len=replicas.max_model_len), replicas
