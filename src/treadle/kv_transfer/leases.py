"""The prefill side of a hand-over: holds prompts' KV blocks, and sends each once.

The blocks are copies, outside the cache. So a slow or absent peer never starves the scheduler, and
a transfer never waits for a step.
"""

import secrets
import socketserver
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from treadle.backends.base import KVBlocks
from treadle.engine.messages import KVTransferParams
from treadle.errors import LoadError
from treadle.ipc.channel import Channel, Failure, Message
from treadle.network import address_family

PROTOCOL = 1
MOST_CONNECTIONS = 1024
SOCKET_SECONDS = 10.0
PIECE_BYTES = 1 << 20


class Claim(Message):
    protocol: int
    secret: str
    fingerprint: dict[str, str]
    digest: bytes  # of the prompt: a ticket alone opens nothing
    first: int  # block


class Granted(Message):
    """The blocks' bytes follow."""

    num_bytes: int


class Lease(NamedTuple):
    digest: bytes
    blocks: KVBlocks
    ends: float


class Leases(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 1024

    def __init__(
        self,
        address: tuple[str, int],
        fingerprint: dict[str, str],
        seconds: float,
        most_bytes: int,
        changed: Callable[[], object],
    ) -> None:
        self.address_family = address_family(address[0])
        try:
            super().__init__(address, socketserver.BaseRequestHandler)
        except (OSError, OverflowError) as error:
            raise LoadError(
                f"Cannot offer KV blocks on {address[0]}, port {address[1]}: {error}."
            ) from None
        self.host, self.port = address[0], self.server_address[1]
        self._fingerprint, self._changed = fingerprint, changed
        self._seconds, self._most_bytes = seconds, most_bytes
        self._held: dict[str, Lease] = {}  # oldest first
        self._counts = Counter[str]()
        self._lock, self._room = threading.Lock(), threading.Semaphore(MOST_CONNECTIONS)

    def hold(self, digest: bytes, blocks: KVBlocks) -> KVTransferParams:
        secret = secrets.token_hex(16)
        with self._lock:
            self._held[secret] = Lease(digest, blocks, time.monotonic() + self._seconds)
            self._counts["handover_held_bytes"] += blocks.nbytes
        self.service_actions()
        return KVTransferParams(self.host, self.port, secret, len(blocks))

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)

    def service_actions(self) -> None:
        """Drops the leases that have ended, and the oldest if there are too many bytes."""
        with self._lock:
            before = len(self._held)
            while self._held:
                secret, lease = next(iter(self._held.items()))
                fits = self._counts["handover_held_bytes"] <= self._most_bytes
                if fits and lease.ends > time.monotonic():
                    break
                self._drop(secret, "handover_leases_expired")
            dropped = len(self._held) < before
        if dropped:
            self._changed()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with suppress(OSError):
                request.settimeout(SOCKET_SECONDS)
                self._answer(Channel(request))
        finally:
            self._room.release()

    def _answer(self, link: Channel) -> None:
        claim: Claim = link.receive(Claim, most=4096)
        with self._lock:
            lease = self._held.get(claim.secret)
            if not (lease and secrets.compare_digest(lease.digest, claim.digest)):
                lease = None
            else:
                self._drop(claim.secret, "handover_leases_claimed")
        self._changed()
        differing = [
            key for key, own in self._fingerprint.items() if claim.fingerprint.get(key) != own
        ]
        if claim.protocol != PROTOCOL:
            link.send(Failure(f"it speaks version {PROTOCOL} of the hand-over"))
        elif not lease:
            link.send(Failure("the ticket is spent, expired, or for another prompt"))
        elif differing:
            link.send(Failure(f"the instances differ in {' and '.join(differing)}"))
        else:
            data = lease.blocks[max(claim.first, 0) :].reshape(-1).data
            link.send(Granted(len(data)))
            for start in range(0, len(data), PIECE_BYTES):  # the timeout is for each
                link.socket.sendall(data[start : start + PIECE_BYTES])

    def _drop(self, secret: str, counter: str) -> None:
        self._counts["handover_held_bytes"] -= self._held.pop(secret).blocks.nbytes
        self._counts[counter] += 1
