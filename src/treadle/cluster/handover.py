"""An engine that offers its prompts' KV blocks to other instances, or fetches theirs."""

import logging
import socket
import threading
import time
import weakref
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np

from treadle.backends.base import Blocks
from treadle.cluster.detour import Detour
from treadle.cluster.leases import PROTOCOL, Claim, Granted, Leases
from treadle.cluster.link import Failure, Link
from treadle.cluster.options import ClusterOptions
from treadle.cluster.peers import Peers
from treadle.engine.engine import Engine
from treadle.engine.messages import Abort, Add, Deliver, Output, Prefix, Request, Stats, Ticket
from treadle.engine.thread import EngineThread

log = logging.getLogger(__name__)

MOST_PULLS = 256  # at a time
LEAST_SPEED = 20e6  # bytes a second, below which a transfer counts as too slow


class Handover(EngineThread):
    """Implements Service. Blocks outside the cache take at most `most_bytes` on either side."""

    def __init__(
        self,
        engine: Engine,
        cluster: ClusterOptions,
        peers: Peers,
        fingerprint: dict[str, str],
        most_bytes: int,
    ) -> None:
        super().__init__(engine)
        self._peers, self._fingerprint, self._most_bytes = peers, fingerprint, most_bytes
        self._pulls, self._timeout = cluster.kv_role != "prefill", cluster.kv_timeout
        self._block_shape = engine.runner.read_blocks([0]).shape[1:]
        self._detour = Detour(super().send)
        self._room = threading.Semaphore(MOST_PULLS)
        self._digests: dict[int, bytes] = {}  # of the requests that will hand over
        self._counts, self._lock = Counter[str](), threading.RLock()
        self._leases = None
        if cluster.kv_role != "decode":
            address, changed = (peers.host, peers.port), lambda: self._deliver([])
            self._leases = Leases(address, fingerprint, cluster.kv_lease, most_bytes, changed)
            engine.hands_over = True
            log.info("Offering KV blocks on %s, port %d", peers.host, self._leases.port)

    def start(self, deliver: Deliver) -> None:
        self._deliver = deliver
        super().start(lambda outputs: deliver(list(map(self._with_ticket, outputs))))
        if self._leases:
            threading.Thread(target=self._leases.serve_forever, daemon=True).start()

    def stop(self, seconds: float) -> None:
        super().stop(seconds)
        if self._leases:
            self._leases.shutdown()
            self._leases.server_close()

    def stats(self) -> Stats:
        stats, counts = super().stats(), Counter(self._leases.counts() if self._leases else {})
        with self._lock:
            counts.update(self._counts)
        return replace(stats, counts=stats.counts | counts)

    def send(self, message: Add | Abort) -> None:
        if isinstance(message, Abort):
            for id in message.request_ids:
                self._digests.pop(id, None)
            self._detour.abort(message)
            return
        for ticket, group in groupby(message.requests, lambda request: request.ticket):
            requests = list(group)
            self._digests |= {own.id: own.digest() for own in requests if own.hands_over}
            # Scores for a prompt need all of its tokens to be computed.
            if not (ticket and self._pulls and requests[0].params.prompt_logprobs is None):
                super().send(Add(requests))
            elif self._room.acquire(blocking=False):
                self._detour.add(requests, partial(self._pull, requests, ticket))
            else:
                super().send(self._without_pull(requests, ticket, "too many pulls are waiting"))

    def _with_ticket(self, output: Output) -> Output:
        prefix, output.prefix = output.prefix, None
        digest = self._digests.pop(output.request_id, None)
        if prefix and digest and self._leases:
            output.ticket = self._leases.hold(digest, prefix.contents)
        return output

    def _pull(self, requests: list[Request], ticket: Ticket) -> Add:
        try:
            pulled = self._fetch(requests[0], ticket)
        except Exception as error:  # whatever it is, the prompt can be computed here
            return self._without_pull(requests, ticket, str(error))
        finally:
            self._room.release()
        self._count("handover_blocks_pulled", len(pulled.contents))
        return Add(requests, pulled)

    def _without_pull(self, requests: list[Request], ticket: Ticket, reason: str) -> Add:
        source = f"{ticket.host[:64]!r}, port {ticket.port}"
        log.warning("Computing a prompt in place of %s: %r", source, reason[:200])
        self._count("handover_fallbacks", 1)
        return Add(requests)

    def _fetch(self, request: Request, ticket: Ticket) -> Prefix:
        if not self._peers.allows(ticket.host):
            raise PermissionError("it is not among --kv-peers, nor in the rank table")
        scheduler = self._engine.scheduler
        first = scheduler.count_cached(request)
        contents = self._reserve(request.num_portable_blocks(scheduler.block_size) - first)
        data, began = contents.reshape(-1).data, time.monotonic()

        def patience(done: int = 0) -> float:
            if (left := began + self._timeout + done / LEAST_SPEED - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            return min(left, self._timeout)

        with socket.create_connection((ticket.host, ticket.port), patience()) as connection:
            link = Link(connection)
            link.send(Claim(PROTOCOL, ticket.secret, self._fingerprint, request.digest(), first))
            match link.receive(Granted | Failure, most=4096):
                case Failure(reason):
                    raise ConnectionRefusedError(reason)
                case Granted(size) if size != len(data):
                    raise ConnectionError(f"it offers {size} bytes, not {len(data)}")
            done = 0
            while done < len(data):
                connection.settimeout(patience(done))
                if not (count := connection.recv_into(data[done:])):
                    raise ConnectionError("the transfer was cut off")
                done += count
        return Prefix(first, contents)

    def _reserve(self, count: int) -> Blocks:
        """Pulled blocks wait with their request until it is admitted."""
        contents = np.empty((count, *self._block_shape), np.uint8)
        with self._lock:
            if self._counts["handover_held_bytes"] + contents.nbytes > self._most_bytes:
                raise MemoryError("too many pulled blocks are waiting")
            self._count("handover_held_bytes", contents.nbytes)
        weakref.finalize(contents, self._count, "handover_held_bytes", -contents.nbytes)
        return contents

    def _count(self, name: str, amount: int) -> None:
        with self._lock:
            self._counts[name] += amount
