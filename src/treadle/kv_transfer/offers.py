"""Holds a prefill request's reply back until its KV blocks have been copied and leased."""

import logging
import math
import threading
from dataclasses import dataclass, field

import numpy as np

from treadle.backends.base import KVBlocks
from treadle.engine.core import KVCacheView, OutputCallback
from treadle.engine.messages import EngineOutput, KVExport, KVTransferParams, Request
from treadle.errors import TreadleError
from treadle.kv_transfer.leases import LeaseServer

log = logging.getLogger(__name__)


@dataclass
class _Offer:
    """Holds what one request has so far. Its first output and its copy come in either order."""

    outputs: list[EngineOutput] = field(default_factory=list)
    is_copied: bool = False
    params: KVTransferParams | None = None
    error: TreadleError | None = None


class Offers:
    """Gives each request's first output the lease of its blocks, and then calls `pass_on`.

    Blocks that exceed the memory limit get no lease, so the decode instance computes them. Any
    other failure of the copy is the request's error.
    """

    def __init__(
        self, lease_server: LeaseServer, cache: KVCacheView, pass_on: OutputCallback
    ) -> None:
        self._lease_server, self._cache, self._pass_on = lease_server, cache, pass_on
        self._offers: dict[int, _Offer] = {}  # by request id
        self._lock = threading.Lock()  # keeps each request's outputs in order

    def add(self, request: Request) -> KVExport:
        """Start to hold back a request's outputs, and return the export that it must carry."""
        self._offers[request.id] = _Offer()
        prompt_hash, num_bytes = request.prompt_hash(), 0

        def allocate(num_blocks: int) -> KVBlocks:
            nonlocal num_bytes
            self._lease_server.reserve(wanted := num_blocks * math.prod(self._cache.block_shape))
            num_bytes = wanted
            return np.empty((num_blocks, *self._cache.block_shape), np.uint8)

        def finish(result: KVBlocks | Exception) -> None:
            self._lease_server.release(num_bytes)
            self._finish(request.id, prompt_hash, result)

        end_block = request.num_transferable_blocks(self._cache.block_size)
        return KVExport(0, allocate, finish, [end_block] if end_block else [])

    def withdraw(self, request_ids: list[int]) -> None:
        """Forget requests that have been aborted, so that they get no lease."""
        for request_id in request_ids:
            self._offers.pop(request_id, None)

    def hold_back(self, outputs: list[EngineOutput]) -> list[EngineOutput]:
        """Keep those of an engine's outputs that must wait for a copy, and return the others."""
        ready = []
        with self._lock:
            for output in outputs:
                if not (offer := self._offers.get(output.request_id)):
                    ready.append(output)
                    continue
                offer.outputs.append(output)
                offer.error = offer.error or output.error  # then no copy may ever come
                self._pass_on_if_ready(output.request_id, offer)
        return ready

    def _finish(self, request_id: int, prompt_hash: bytes, result: KVBlocks | Exception) -> None:
        """Lease a request's blocks, or record why they were not copied."""
        with self._lock:
            if not (offer := self._offers.get(request_id)):
                return
            if isinstance(result, MemoryError):
                log.warning("A prompt's KV blocks are not offered: %s", result)
            elif isinstance(result, Exception):
                offer.error = TreadleError(f"The prompt's KV blocks were not copied: {result!r}")
                log.error("%s", offer.error)
            elif len(result):
                offer.params = self._lease_server.add_lease(prompt_hash, result)
            offer.is_copied = True
            self._pass_on_if_ready(request_id, offer)

    def _pass_on_if_ready(self, request_id: int, offer: _Offer) -> None:
        """Pass on a request's outputs, or its error, if nothing more is awaited."""
        if not (offer.outputs and (offer.is_copied or offer.error)):
            return
        self._offers.pop(request_id, None)
        offer.outputs[0].kv_transfer_params = offer.params
        failure = EngineOutput(request_id, error=offer.error)
        self._pass_on([failure] if offer.error else offer.outputs)
