"""Runs the prefill side of a hand-over: it holds prompts' KV blocks, and sends each prompt's once.

The blocks are copies, outside the KV cache. So a slow or absent peer never starves the scheduler,
and a transfer never waits for a step.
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
from treadle.ipc.channel import Channel
from treadle.ipc.messages import Failure
from treadle.kv_transfer.messages import MAX_MESSAGE_BYTES, PROTOCOL_VERSION, Claim, Granted
from treadle.network import address_family

MAX_CONNECTIONS = 1024
SOCKET_TIMEOUT_SECONDS = 10.0
SEND_CHUNK_BYTES = 1 << 20  # the timeout applies to each chunk


class Lease(NamedTuple):
    """Holds one prompt's KV blocks until a decode instance claims them, or they expire."""

    prompt_hash: bytes
    blocks: KVBlocks
    expiry_time: float  # by time.monotonic


class LeaseServer(socketserver.ThreadingTCPServer):
    """A TCP server that holds leases of KV blocks, and sends each to the first peer that claims it.

    It calls `on_counters_changed` after a claim, and after leases expire.
    """

    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 1024

    def __init__(
        self,
        address: tuple[str, int],
        fingerprint: dict[str, str],
        lease_seconds: float,
        max_bytes: int,
        on_counters_changed: Callable[[], object],
    ) -> None:
        host, port = address
        self.address_family = address_family(host)
        try:
            super().__init__(address, socketserver.BaseRequestHandler)
        except (OSError, OverflowError) as error:
            raise LoadError(f"Cannot offer KV blocks on {host}, port {port}: {error}.") from None
        self.host, self.port = host, self.server_address[1]
        self._fingerprint = fingerprint
        self._lease_seconds = lease_seconds
        self._max_bytes = max_bytes
        self._on_counters_changed = on_counters_changed
        self._leases: dict[str, Lease] = {}  # by secret, oldest first
        self._counters = Counter[str]()
        self._reserved_bytes = 0  # for blocks that are still being copied
        self._lock = threading.Lock()
        self._connection_slots = threading.Semaphore(MAX_CONNECTIONS)

    def reserve(self, num_bytes: int) -> None:
        """Make room for blocks that are about to be copied, by dropping the oldest leases.

        Raises MemoryError, and drops none, if that would not be enough. `release` undoes it.
        """
        with self._lock:
            if self._reserved_bytes + num_bytes > self._max_bytes:
                raise MemoryError("too many blocks are waiting")
            self._reserved_bytes += num_bytes
        self._expire_leases()

    def release(self, num_bytes: int) -> None:
        """Give back reserved room, once its blocks are about to be leased or never will be."""
        with self._lock:
            self._reserved_bytes -= num_bytes

    def add_lease(self, prompt_hash: bytes, blocks: KVBlocks) -> KVTransferParams:
        """Hold a prompt's blocks, and return what a decode instance needs to claim them."""
        secret = secrets.token_hex(16)
        with self._lock:
            expiry_time = time.monotonic() + self._lease_seconds
            self._leases[secret] = Lease(prompt_hash, blocks, expiry_time)
            self._counters["handover_held_bytes"] += blocks.nbytes
        self._expire_leases()
        return KVTransferParams(self.host, self.port, secret, len(blocks))

    def counters(self) -> dict[str, int]:
        """Return the bytes held and the numbers of claimed and expired leases, by metric name."""
        with self._lock:
            return dict(self._counters)

    def service_actions(self) -> None:
        """Drop the leases that have expired. `serve_forever` calls it at least twice a second."""
        self._expire_leases()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Take a slot for a new connection, or return False to refuse it if none is free."""
        return self._connection_slots.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        """Answer a connection's claim, on that connection's thread, and then free its slot."""
        try:
            with suppress(OSError):
                request.settimeout(SOCKET_TIMEOUT_SECONDS)
                self._answer_claim(Channel(request))
        finally:
            self._connection_slots.release()

    def _answer_claim(self, channel: Channel) -> None:
        """Read a Claim, and send either the lease's blocks or a Failure that says why not.

        The right secret and prompt end the lease, even if the claim is then refused.
        """
        claim: Claim = channel.receive(Claim, MAX_MESSAGE_BYTES)
        with self._lock:
            lease = self._leases.get(claim.secret)
            if lease and secrets.compare_digest(lease.prompt_hash, claim.prompt_hash):
                self._remove_lease(claim.secret, "handover_leases_claimed")
            else:
                lease = None
        self._on_counters_changed()
        differing_keys = [
            key for key, value in self._fingerprint.items() if claim.fingerprint.get(key) != value
        ]
        if claim.protocol_version != PROTOCOL_VERSION:
            channel.send(Failure(f"it speaks version {PROTOCOL_VERSION} of the hand-over"))
        elif not lease:
            channel.send(Failure("the ticket is spent, expired, or for another prompt"))
        elif differing_keys:
            channel.send(Failure(f"the instances differ in {' and '.join(differing_keys)}"))
        else:
            data = lease.blocks[max(claim.first_block, 0) :].reshape(-1).data
            channel.send(Granted(len(data)))
            for start in range(0, len(data), SEND_CHUNK_BYTES):
                channel.socket.sendall(data[start : start + SEND_CHUNK_BYTES])

    def _expire_leases(self) -> None:
        """Drop the leases whose time is up, and the oldest ones while too many bytes are held."""
        with self._lock:
            num_leases = len(self._leases)
            while self._leases:
                secret, oldest = next(iter(self._leases.items()))
                num_bytes = self._counters["handover_held_bytes"] + self._reserved_bytes
                if num_bytes <= self._max_bytes and oldest.expiry_time > time.monotonic():
                    break
                self._remove_lease(secret, "handover_leases_expired")
            any_expired = len(self._leases) < num_leases
        if any_expired:
            self._on_counters_changed()

    def _remove_lease(self, secret: str, counter_name: str) -> None:
        """Drop a lease, and add one to the named counter. The caller holds the lock."""
        self._counters["handover_held_bytes"] -= self._leases.pop(secret).blocks.nbytes
        self._counters[counter_name] += 1
