"""Keeps the server's view of one replica process: its requests, its load and its cached prompts."""

import logging
import queue
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from treadle.engine.messages import EngineOutput, EngineStats, Request
from treadle.errors import LoadError
from treadle.ipc.child import ChildProcess
from treadle.ipc.messages import Failure, Message
from treadle.replicas.messages import InitReplica, ReplicaReady
from treadle.replicas.prefix_index import PrefixIndex
from treadle.replicas.replica_main import run_replica

REQUEST_LOAD_TOKENS = 128  # a running request weighs as much as a prefill of this many tokens
UNRESPONSIVE_SECONDS = 5.0  # of silence, after which the other replicas are preferred


@dataclass
class RequestState:
    """Holds an unfinished request and its progress, from which another replica can resume it."""

    request: Request
    num_prefill_tokens: int = 0  # an estimate of those that are still to be computed
    output_tokens: list[int] = field(default_factory=list)
    num_replica_failures: int = 0  # how many replicas have died while they ran it


class ReplicaHandle:
    """A handle to one replica process, which is replaced on restart. Creating it starts one."""

    def __init__(self, init: InitReplica) -> None:
        log_level = logging.getLogger("treadle").getEffectiveLevel()
        self.init = init
        self.process = ChildProcess(run_replica, f"Replica {init.index}", log_level)
        self.requests: dict[int, RequestState] = {}  # by id
        self._num_prefill_tokens = 0  # the sum over those
        self.silent_since: float | None = None  # by time.monotonic; None if no output is due
        self._outbox = queue.SimpleQueue[Message | None]()  # None ends the sending thread
        self.send(init)
        threading.Thread(target=self._send_loop, daemon=True).start()

    def send(self, message: Message) -> None:
        """Queue a message for the process. It never blocks, even if the process is stuck."""
        self._outbox.put(message)

    def wait_until_ready(self) -> None:
        """Block until the process has loaded its model, or raise LoadError if it cannot.

        It sets `max_model_len`, `stats` and `prefix_index`.
        """
        try:
            message = self.process.channel.receive(ReplicaReady | Failure)
        except OSError:
            message = Failure(f"Replica {self.init.index} stopped while it was loading.")
        if isinstance(message, Failure):
            raise LoadError(message.reason)
        self.max_model_len: int = message.max_model_len
        self.stats: EngineStats = message.stats
        options = self.init.options
        num_cache_tokens = self.stats.num_blocks * options.block_size
        self.prefix_index = PrefixIndex(num_cache_tokens if options.enable_prefix_caching else 0)

    def silent_seconds(self) -> float:
        """Return how long the pool has been waiting to hear from the process, or 0 if it is not.

        Only a message from it ends a silence, so clients that give up cannot hide one.
        """
        since = self.silent_since
        return 0.0 if since is None else time.monotonic() - since

    def routing_cost(self, prefix_hashes: list[int]) -> tuple[bool, bool, int]:
        """Return a sort key for sending a prompt here. The replica with the lowest one gets it.

        The key is whether the replica is unresponsive, whether its batch is full, and its load in
        tokens, less those of the prompt that it probably has cached.
        """
        is_unresponsive = self.silent_seconds() > UNRESPONSIVE_SECONDS
        is_full = len(self.requests) >= self.init.options.max_num_seqs
        load = self._num_prefill_tokens + REQUEST_LOAD_TOKENS * len(self.requests)
        return is_unresponsive, is_full, load - self.prefix_index.num_cached_tokens(prefix_hashes)

    def add_requests(self, choices: list[RequestState], prefix_hashes: list[int]) -> None:
        """Record that this replica is to run one prompt's choices. The first bears the prefill."""
        num_cached_tokens = self.prefix_index.num_cached_tokens(prefix_hashes)
        self.prefix_index.add(prefix_hashes)
        self.silent_since = self.silent_since or time.monotonic()
        for state in choices:
            self.requests[state.request.id] = state
            state.num_prefill_tokens = 0
        choices[0].num_prefill_tokens = len(choices[0].request.prompt) - num_cached_tokens
        self._num_prefill_tokens += choices[0].num_prefill_tokens

    def remove_request(self, request_id: int) -> bool:
        """Forget a request, and return whether this replica had it."""
        if state := self.requests.pop(request_id, None):
            self._num_prefill_tokens -= state.num_prefill_tokens
        return state is not None

    def record_output(self, output: EngineOutput) -> bool:
        """Add an output to its request's progress. Return False if that request was aborted."""
        state = self.requests.get(output.request_id)
        if state is None:
            return False
        self._num_prefill_tokens -= state.num_prefill_tokens
        state.num_prefill_tokens = 0
        state.output_tokens += output.tokens
        if output.finish_reason or output.error:
            self.remove_request(output.request_id)
        return True

    def kill(self) -> None:
        """Kill the process, and end the thread that sends to it."""
        self._outbox.put(None)
        self.process.kill()

    def _send_loop(self) -> None:
        """Write the queued messages to the process, until it is gone."""
        with suppress(OSError):
            while message := self._outbox.get():
                self.process.channel.send(message)
