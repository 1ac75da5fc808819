"""An engine that offers its prompts' KV blocks to other instances, or fetches theirs."""

import logging
import socket
import threading
import time
from collections import Counter
from dataclasses import replace
from functools import partial

from treadle.engine.core import EngineCore, KVCacheView, OutputCallback
from treadle.engine.messages import (
    AddRequests,
    EngineOutput,
    EngineStats,
    KVTransferParams,
    PrefixBlocks,
    Request,
)
from treadle.ipc.channel import Channel, Failure
from treadle.kv_transfer.connector import KVConnector
from treadle.kv_transfer.leases import PROTOCOL, Claim, Granted, Leases
from treadle.kv_transfer.options import KVTransferOptions
from treadle.kv_transfer.peers import Peers

log = logging.getLogger(__name__)

MOST_PULLS = 256  # at a time
LEAST_SPEED = 20e6  # bytes a second, below which a transfer counts as too slow


class RemoteKVConnector(KVConnector):
    gauge = "handover_held_bytes"

    def __init__(
        self,
        inner: EngineCore,
        cache: KVCacheView,
        most_bytes: int,
        kv_options: KVTransferOptions,
        peers: Peers,
        fingerprint: dict[str, str],
    ) -> None:
        super().__init__(inner, cache, most_bytes)
        self._peers, self._fingerprint = peers, fingerprint
        self._pulls, self._timeout = kv_options.kv_role != "prefill", kv_options.kv_timeout
        self._room = threading.Semaphore(MOST_PULLS)
        self._digests: dict[int, bytes] = {}  # of the requests that will hand over
        self._leases = None
        if kv_options.kv_role != "decode":
            address, changed = (peers.host, peers.port), lambda: self._on_outputs([])
            self._leases = Leases(address, fingerprint, kv_options.kv_lease, most_bytes, changed)
            log.info("Offering KV blocks on %s, port %d", peers.host, self._leases.port)

    def start(self, on_outputs: OutputCallback) -> None:
        super().start(on_outputs)
        if self._leases:
            threading.Thread(target=self._leases.serve_forever, daemon=True).start()

    def stop(self, seconds: float) -> None:
        super().stop(seconds)
        if self._leases:
            self._leases.shutdown()
            self._leases.server_close()

    def stats(self) -> EngineStats:
        stats = super().stats()
        counts = Counter(stats.counters)
        counts.update(self._leases.counts() if self._leases else {})
        return replace(stats, counters=counts)

    def _add(self, message: AddRequests) -> None:
        first, *others = message.requests
        if first.do_remote_decode and self._leases:
            self._digests[first.id], first = (
                first.prompt_hash(),
                replace(first, export_from_block=0),
            )
        requests, ticket = [first, *others], first.kv_transfer_params
        # Scores for a prompt need its tokens to be computed.
        if not (ticket and self._pulls and first.params.prompt_logprobs is None):
            self._inner.send(AddRequests(requests))
        elif self._room.acquire(blocking=False):
            self._detour.add(requests, partial(self._pull, requests, ticket))
        else:
            self._inner.send(self._without_pull(requests, ticket, "too many pulls are waiting"))

    def _forget(self, request_id: int) -> None:
        self._digests.pop(request_id, None)

    def _take(self, output: EngineOutput) -> None:
        prefix, output.exported_blocks = output.exported_blocks, None
        digest = self._digests.pop(output.request_id, None)
        if prefix and digest and self._leases:
            output.kv_transfer_params = self._leases.hold(digest, prefix.data)

    def _pull(self, requests: list[Request], ticket: KVTransferParams) -> AddRequests:
        try:
            pulled = self._fetch(requests[0], ticket)
        except Exception as error:  # whatever it is, the prompt can be computed here
            return self._without_pull(requests, ticket, str(error))
        finally:
            self._room.release()
        self._count("handover_blocks_pulled", len(pulled.data))
        return AddRequests(requests, pulled)

    def _without_pull(
        self, requests: list[Request], ticket: KVTransferParams, reason: str
    ) -> AddRequests:
        source = f"{ticket.host[:64]!r}, port {ticket.port}"
        log.warning("Computing a prompt in place of %s: %r", source, reason[:200])
        self._count("handover_fallbacks", 1)
        return AddRequests(requests)

    def _fetch(self, request: Request, ticket: KVTransferParams) -> PrefixBlocks:
        if not self._peers.allows(ticket.host):
            raise PermissionError("it is not among --kv-peers, nor in the rank table")
        first = self._cache.num_cached_blocks(self._cache.prompt_block_hashes(request))
        contents = self._reserve(request.num_transferable_blocks(self._cache.block_size) - first)
        data, began = contents.reshape(-1).data, time.monotonic()

        def patience(done: int = 0) -> float:
            if (left := began + self._timeout + done / LEAST_SPEED - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            return min(left, self._timeout)

        with socket.create_connection((ticket.host, ticket.port), patience()) as connection:
            link = Channel(connection)
            link.send(
                Claim(PROTOCOL, ticket.secret, self._fingerprint, request.prompt_hash(), first)
            )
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
        return PrefixBlocks(first, contents)
