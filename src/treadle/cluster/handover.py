"""An engine that offers its prompts' KV blocks to other instances, or fetches theirs."""

import logging
import socket
import threading
import time
from collections import Counter
from dataclasses import replace
from functools import partial

from treadle.cluster.courier import Courier
from treadle.cluster.leases import PROTOCOL, Claim, Granted, Leases
from treadle.cluster.link import Failure, Link
from treadle.cluster.options import ClusterOptions
from treadle.cluster.peers import Peers
from treadle.engine.engine import Engine
from treadle.engine.messages import (
    Add,
    Deliver,
    Output,
    Prefix,
    Request,
    Service,
    Stats,
    Ticket,
)

log = logging.getLogger(__name__)

MOST_PULLS = 256  # at a time
LEAST_SPEED = 20e6  # bytes a second, below which a transfer counts as too slow


class Handover(Courier):
    gauge = "handover_held_bytes"

    def __init__(
        self,
        inner: Service,
        engine: Engine,
        most_bytes: int,
        cluster: ClusterOptions,
        peers: Peers,
        fingerprint: dict[str, str],
    ) -> None:
        super().__init__(inner, engine, most_bytes)
        self._peers, self._fingerprint = peers, fingerprint
        self._pulls, self._timeout = cluster.kv_role != "prefill", cluster.kv_timeout
        self._room = threading.Semaphore(MOST_PULLS)
        self._digests: dict[int, bytes] = {}  # of the requests that will hand over
        self._leases = None
        if cluster.kv_role != "decode":
            address, changed = (peers.host, peers.port), lambda: self._deliver([])
            self._leases = Leases(address, fingerprint, cluster.kv_lease, most_bytes, changed)
            log.info("Offering KV blocks on %s, port %d", peers.host, self._leases.port)

    def start(self, deliver: Deliver) -> None:
        super().start(deliver)
        if self._leases:
            threading.Thread(target=self._leases.serve_forever, daemon=True).start()

    def stop(self, seconds: float) -> None:
        super().stop(seconds)
        if self._leases:
            self._leases.shutdown()
            self._leases.server_close()

    def stats(self) -> Stats:
        stats = super().stats()
        counts = Counter(stats.counts)
        counts.update(self._leases.counts() if self._leases else {})
        return replace(stats, counts=counts)

    def _add(self, message: Add) -> None:
        first, *others = message.requests
        if first.hands_over and self._leases:
            self._digests[first.id], first = first.digest(), replace(first, copies_from=0)
        requests, ticket = [first, *others], first.ticket
        # Scores for a prompt need its tokens to be computed.
        if not (ticket and self._pulls and first.params.prompt_logprobs is None):
            self._inner.send(Add(requests))
        elif self._room.acquire(blocking=False):
            self._detour.add(requests, partial(self._pull, requests, ticket))
        else:
            self._inner.send(self._without_pull(requests, ticket, "too many pulls are waiting"))

    def _forget(self, request_id: int) -> None:
        self._digests.pop(request_id, None)

    def _take(self, output: Output) -> None:
        prefix, output.prefix = output.prefix, None
        digest = self._digests.pop(output.request_id, None)
        if prefix and digest and self._leases:
            output.ticket = self._leases.hold(digest, prefix.contents)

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
        first = scheduler.count_cached(scheduler.prompt_keys(request))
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
