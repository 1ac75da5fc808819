"""Hands prompts' KV blocks over from a prefill instance to a decode instance."""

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
from treadle.ipc.channel import Channel
from treadle.ipc.messages import Failure
from treadle.kv_transfer.connector import KVConnector
from treadle.kv_transfer.leases import LeaseServer
from treadle.kv_transfer.messages import MAX_MESSAGE_BYTES, PROTOCOL_VERSION, Claim, Granted
from treadle.kv_transfer.options import KVTransferOptions
from treadle.kv_transfer.peers import PeerConfig

log = logging.getLogger(__name__)

MAX_CONCURRENT_LOADS = 256
MIN_BYTES_PER_SECOND = 20e6  # a transfer that is slower than this times out


class RemoteKVConnector(KVConnector):
    """Offers an engine's prompts' KV blocks to other instances, loads theirs, or does both.

    The engine's thread copies the offered blocks out of the KV cache, and other threads send them.
    If blocks cannot be loaded, the engine computes the prompt itself.
    """

    held_bytes_gauge = "handover_held_bytes"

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
        self._load_slots = threading.Semaphore(MAX_CONCURRENT_LOADS)
        self._prompt_hashes: dict[int, bytes] = {}  # of the requests that will get a lease, by id
        self._lease_server = None
        if kv_options.kv_role != "decode":
            self._lease_server = LeaseServer(
                (peers.host, peers.port),
                fingerprint,
                kv_options.kv_lease,
                max_bytes,
                on_counters_changed=lambda: self._forward_outputs([]),
            )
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

    def _add_requests(self, message: AddRequests) -> None:
        request, *other_choices = message.requests
        if request.do_remote_decode and self._lease_server:
            self._prompt_hashes[request.id] = request.prompt_hash()
            request = replace(request, export_from_block=0)
        requests, params = [request, *other_choices], request.kv_transfer_params
        # A prompt's logprobs need its tokens to be computed here.
        if not (params and self._is_consumer and request.params.prompt_logprobs is None):
            self._inner.send(AddRequests(requests))
        elif self._load_slots.acquire(blocking=False):
            self._deferred.add(requests, partial(self._load_blocks, requests, params))
        else:
            self._inner.send(self._fall_back(requests, params, "too many pulls are waiting"))

    def _on_abort(self, request_id: int) -> None:
        self._prompt_hashes.pop(request_id, None)

    def _on_output(self, output: EngineOutput) -> None:
        exported, output.exported_blocks = output.exported_blocks, None
        prompt_hash = self._prompt_hashes.pop(output.request_id, None)
        if exported and prompt_hash and self._lease_server:
            output.kv_transfer_params = self._lease_server.add_lease(prompt_hash, exported.data)

    def _load_blocks(self, requests: list[Request], params: KVTransferParams) -> AddRequests:
        """Return one prompt's requests with the prefill instance's blocks, or without on any error.

        It frees the load slot that its caller took.
        """
        try:
            imported = self._fetch_blocks(requests[0], params)
        except Exception as error:  # whatever it is, the prompt can be computed here
            return self._fall_back(requests, params, str(error))
        finally:
            self._load_slots.release()
        self._add_to_counter("handover_blocks_pulled", len(imported.data))
        return AddRequests(requests, imported)

    def _fall_back(
        self, requests: list[Request], params: KVTransferParams, reason: str
    ) -> AddRequests:
        """Log and count why a prompt's blocks were not loaded, and return its bare requests."""
        source = f"{params.host[:64]!r}, port {params.port}"
        log.warning("Computing a prompt in place of %s: %r", source, reason[:200])
        self._add_to_counter("handover_fallbacks", 1)
        return AddRequests(requests)

    def _fetch_blocks(self, request: Request, params: KVTransferParams) -> PrefixBlocks:
        """Claim a lease from a prefill instance, and receive the blocks that are not cached here.

        Raises OSError if the peer is not allowed, refuses or is too slow, and MemoryError if too
        many blocks are waiting already.
        """
        if not self._peers.allows(params.host):
            raise PermissionError("it is not among --kv-peers, nor in the rank table")
        cache = self._cache
        num_cached = cache.num_cached_blocks(cache.prompt_block_hashes(request))
        num_missing = request.num_transferable_blocks(cache.block_size) - num_cached
        blocks = self._allocate_blocks(num_missing)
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
        return PrefixBlocks(num_cached, blocks)
