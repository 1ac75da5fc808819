"""Creates the KV connectors that a server's flags ask for."""

import logging
from pathlib import Path

from treadle.engine.core import EngineCore
from treadle.engine.engine import Engine
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.options import EngineOptions
from treadle.engine.resources import WorkerResources
from treadle.errors import LoadError
from treadle.kv_transfer.block_files import BlockFiles
from treadle.kv_transfer.disk import DiskKVConnector
from treadle.kv_transfer.fingerprint import bitwise_fingerprint, model_fingerprint
from treadle.kv_transfer.options import KVTransferOptions
from treadle.kv_transfer.peers import PeerConfig
from treadle.kv_transfer.remote import RemoteKVConnector

log = logging.getLogger(__name__)

TRANSIT_FRACTION = 0.1  # of the memory, for blocks on their way into or out of the KV cache
PREFAULT_BYTES = 256 << 20  # The first write to fresh memory takes longer than reading a file does.


class KVConnectorFactory:
    """Checks the KV transfer flags before a model loads, and wraps its engine core afterwards."""

    def __init__(
        self,
        kv_options: KVTransferOptions,
        options: EngineOptions,
        replica_index: int,
        resources: WorkerResources | None,
    ) -> None:
        if kv_options.prompt_cache_dir and not options.enable_prefix_caching:
            raise LoadError("--prompt-cache-dir needs the prefix cache.")
        self._kv_options, self._options, self._replica_index = kv_options, options, replica_index
        self._resources = resources or WorkerResources.of_machine()
        self._peers = None
        num_ranks = options.tensor_parallel_size
        on_ray = num_ranks > 1 and options.distributed_executor_backend == "ray"
        if kv_options.kv_role and not on_ray:  # Ray chooses the devices only as the model loads
            self._peers = self._peer_config(self._resources.first_device, num_ranks)

    def wrap(self, core: EngineCore, engine: Engine, checkpoint: Checkpoint) -> EngineCore:
        """Return `core` inside the disk and remote connectors. It must not have been started."""
        kv_options, options, backend = self._kv_options, self._options, engine.runner.backend
        if kv_options.kv_role and engine.scheduler.snapshots and not options.enable_prefix_caching:
            raise LoadError("For a model with windows or states, --kv-role needs the prefix cache.")
        cache = engine.kv_cache_view()
        max_bytes = int(self._resources.memory_bytes * TRANSIT_FRACTION)
        fingerprint = model_fingerprint(checkpoint, options, backend)
        if kv_options.prompt_cache_dir:
            folder = Path(kv_options.prompt_cache_dir).expanduser()
            disk_bytes = int(kv_options.prompt_cache_size * 2**30)
            disk_fingerprint = fingerprint | bitwise_fingerprint(checkpoint, options, backend)
            files = BlockFiles(folder, disk_bytes, disk_fingerprint)
            engine.prefault_kv_cache(PREFAULT_BYTES)
            core = DiskKVConnector(core, cache, max_bytes, files)
            log.info("Prompts are kept in %s, up to %g GiB", folder, kv_options.prompt_cache_size)
        if kv_options.kv_role:
            resources = engine.runner.process_group.resources or self._resources
            peers = self._peers or self._peer_config(resources.first_device, 1)
            core = RemoteKVConnector(core, cache, max_bytes, kv_options, peers, fingerprint)
        return core

    def _peer_config(self, first_device: int, num_devices: int) -> PeerConfig:
        """Return this replica's address and its allowed peers, given the devices that it uses."""
        devices = range(first_device, first_device + num_devices)
        return PeerConfig.from_options(
            self._kv_options, self._replica_index, devices, self._options.device
        )
