"""Hands prompts' KV blocks over from a prefill instance to a decode instance."""

import logging
import socket
import threading
import time
from collections import Counter
from dataclasses import replace

from treadle.engine.core import EngineCore, KVCacheView, OutputCallback
from treadle.engine.messages import (
    AbortRequests,
    AddRequests,
    EngineOutput,
    EngineStats,
    KVTransferParams,
    PrefixBlocks,
    Request,
)
from treadle.ipc.channel import Channel
from treadle.ipc.messages import Failure
from treadle.kv_transfer.connector import KVConnector
from treadle.kv_transfer.leases import LeaseServer
from treadle.kv_transfer.messages import MAX_MESSAGE_BYTES, PROTOCOL_VERSION, Claim, Granted
from treadle.kv_transfer.offers import Offers
from treadle.kv_transfer.options import KVTransferOptions
from treadle.kv_transfer.peers import PeerConfig

log = logging.getLogger(__name__)

MIN_BYTES_PER_SECOND = 20e6  # a transfer that is slower than this times out


class RemoteKVConnector(KVConnector):
    """Offers an engine's prompts' KV blocks to other instances, loads theirs, or does both.

    If blocks cannot be loaded, the engine computes the prompt itself.
    """

    held_bytes_gauge = "handover_held_bytes"
    max_concurrent_loads = 256

    def __init__(
        self,
        inner: EngineCore,
        cache: KVCacheView,
        max_bytes: int,
        kv_options: KVTransferOptions,
        peers: PeerConfig,
        fingerprint: dict[str, str],
    ) -> None:
        super().__init__(inner, cache, max_bytes)
        self._peers = peers
        self._fingerprint = fingerprint
        self._is_consumer = kv_options.kv_role != "prefill"
        self._timeout = kv_options.kv_timeout
        self._load_slots = threading.Semaphore(self.max_concurrent_loads)
        self._lease_server = None
        self._offers: Offers | None = None
        if kv_options.kv_role != "decode":
            self._lease_server = LeaseServer(
                (peers.host, peers.port),
                fingerprint,
                kv_options.kv_lease,
                max_bytes,
                on_counters_changed=lambda: self._forward_outputs([]),
            )
            self._offers = Offers(self._lease_server, cache, self._pass_on)
            log.info("Offering KV blocks on %s, port %d", peers.host, self._lease_server.port)

    def start(self, on_outputs: OutputCallback) -> None:
        super().start(on_outputs)
        if self._lease_server:
            threading.Thread(target=self._lease_server.serve_forever, daemon=True).start()

    def stop(self, seconds: float) -> None:
        super().stop(seconds)
        if self._lease_server:
            self._lease_server.shutdown()
            self._lease_server.server_close()

    def stats(self) -> EngineStats:
        stats = super().stats()
        counters = Counter(stats.counters)
        if self._lease_server:
            counters.update(self._lease_server.counters())
        return replace(stats, counters=counters)

    def send(self, message: AddRequests | AbortRequests) -> None:
        super().send(message)
        if self._offers and isinstance(message, AbortRequests):
            self._offers.withdraw(message.request_ids)

    def _add_requests(self, message: AddRequests) -> None:
        request, *other_choices = message.requests
        if request.do_remote_decode and self._offers:
            request = replace(request, kv_export=self._offers.add(request))
        message = AddRequests([request, *other_choices])
        # A prompt's logprobs need its tokens to be computed here.
        is_scored = request.params.prompt_logprobs is not None
        if is_scored or not (request.kv_transfer_params and self._is_consumer):
            self._inner.send(message)
        elif self._load_slots.acquire(blocking=False):
            loading = self._load_then_add(message, self._load_blocks)
            loading.add_done_callback(lambda _: self._load_slots.release())
        else:
            self._report_failed_load(request, "too many pulls are waiting")
            self._inner.send(message)

    def _on_outputs(self, outputs: list[EngineOutput]) -> None:
        self._forward_outputs(self._offers.hold_back(outputs) if self._offers else outputs)

    def _pass_on(self, outputs: list[EngineOutput]) -> None:
        """Forward outputs that were held back, and stop the request if its export has failed."""
        if failed_ids := [output.request_id for output in outputs if output.error]:
            self._inner.send(AbortRequests(failed_ids))
        self._forward_outputs(outputs)

    def _load_blocks(self, message: AddRequests) -> AddRequests:
        """Return one prompt's requests with the prefill instance's blocks."""
        request = message.requests[0]
        assert request.kv_transfer_params
        imported = self._fetch_blocks(request, request.kv_transfer_params)
        self._add_to_counter("handover_blocks_pulled", len(imported.data))
        return AddRequests(message.requests, imported)

    def _report_failed_load(self, request: Request, reason: str) -> None:
        params = request.kv_transfer_params
        assert params
        source = f"{params.host[:64]!r}, port {params.port}"
        log.warning("Computing a prompt in place of %s: %r", source, reason[:200])
        self._add_to_counter("handover_fallbacks", 1)

    def _fetch_blocks(self, request: Request, params: KVTransferParams) -> PrefixBlocks:
        """Claim a lease from a prefill instance, and receive the blocks that are not cached here.

        Raises OSError if the peer is not allowed, refuses or is too slow, and MemoryError if too
        many blocks are waiting already.
        """
        if not self._peers.allows(params.host):
            raise PermissionError("it is not among --kv-peers, nor in the rank table")
        cache = self._cache
        num_cached = cache.num_cached_blocks(cache.prompt_block_hashes(request))
        end_block = request.num_transferable_blocks(cache.block_size)
        num_missing = end_block - num_cached
        blocks = self._allocate_blocks(num_missing + cache.snapshot_length(end_block))
        buffer = blocks.reshape(-1).data
        start_time = time.monotonic()

        def next_timeout(num_received: int) -> float:
            """Return how long the next socket call may wait, or raise TimeoutError if time is up.

            Each byte that has been received moves the transfer's deadline later.
            """
            deadline = start_time + self._timeout + num_received / MIN_BYTES_PER_SECOND
            if (seconds_left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            return min(seconds_left, self._timeout)

        with socket.create_connection((params.host, params.port), next_timeout(0)) as connection:
            channel, prompt_hash = Channel(connection), request.prompt_hash()
            channel.send(
                Claim(PROTOCOL_VERSION, params.secret, self._fingerprint, prompt_hash, num_cached)
            )
            match channel.receive(Granted | Failure, MAX_MESSAGE_BYTES):
                case Failure(reason):
                    raise ConnectionRefusedError(reason)
                case Granted(num_bytes) if num_bytes != len(buffer):
                    raise ConnectionError(f"it offers {num_bytes} bytes, not {len(buffer)}")
            num_received = 0
            while num_received < len(buffer):
                connection.settimeout(next_timeout(num_received))
                if not (num_new := connection.recv_into(buffer[num_received:])):
                    raise ConnectionError("the transfer was cut off")
                num_received += num_new
        return PrefixBlocks(num_cached, blocks[:num_missing], blocks[num_missing:])
