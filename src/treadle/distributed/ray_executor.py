"""Starts a model's workers on an existing Ray cluster.

Ray only places them. Each then connects to the driver, and its messages bypass Ray.
"""

import logging
import secrets
import signal
import socket
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from typing import Any

from treadle.backends.visibility import visible_device_ids
from treadle.distributed.messages import RegisterWorker, WorkerLog
from treadle.distributed.placement import Placement, RankPlacement
from treadle.distributed.worker import run_worker
from treadle.engine.options import EngineOptions
from treadle.errors import LoadError
from treadle.ipc.channel import Channel
from treadle.ipc.child import run_and_report_failure

log = logging.getLogger(__name__)

RAY_RESOURCE_BY_DEVICE = {"cuda": "GPU", "xpu": "GPU", "hpu": "HPU", "npu": "NPU"}
START_TIMEOUT_SECONDS = 120
PEER_TIMEOUT_SECONDS = 5  # after which a machine that answers no keep-alive probe counts as gone


def start_ray_workers(options: EngineOptions, cleanup: ExitStack) -> Placement:
    """Start a Ray task for each rank but the first, and wait until all have connected.

    Closing `cleanup` ends them, and frees their resources. Raises LoadError if any cannot start.
    """
    if not (find_spec("ray") and find_spec("torch")):
        raise LoadError('Ranks on Ray need an extra. In Treadle\'s folder: pip install ".[ray]"')
    default_device = "auto" if options.backend == "torch" else "cpu"
    if (options.device or default_device) == "auto":
        raise LoadError("With Ray, name the --device, so that its cards can be reserved.")
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    _join_cluster(ray)
    address, world_size = ray.util.get_node_ip_address(), options.tensor_parallel_size
    accelerator = RAY_RESOURCE_BY_DEVICE.get(options.device or "")
    bundle = {"CPU": options.threads or 1} | ({accelerator: 1} if accelerator else {})
    group = _create_placement_group(ray, bundle, world_size, address, cleanup)

    def start_task(rank: int, function: Any, *arguments: Any) -> Any:
        """Run a function as a Ray task on a rank's resources, and return its object reference."""
        task = ray.remote(max_calls=1, max_retries=0)(function).options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            resources={name: 1 for name in bundle if name not in ("CPU", "GPU")},
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
        )
        return task.remote(*arguments)

    driver_device = None
    if accelerator:  # this process is no task, so it asks one which device was reserved for it
        query = start_task(0, lambda: ray.get_runtime_context().get_accelerator_ids()[accelerator])
        [device_id] = ray.get(query)
        visible_ids = visible_device_ids(options.device)
        driver_device = visible_ids.index(device_id) if device_id in visible_ids else int(device_id)

    node_by_rank = ray.util.placement_group_table(group)["bundles_to_node_id"]
    nodes = [node_by_rank[rank] for rank in range(world_size)]

    def place(rank: int, channel: Channel | None, host: str) -> RankPlacement:
        """Return a rank's placement, with its index among the ranks on the same Ray node."""
        node = nodes[rank]
        return RankPlacement(channel, host, nodes[:rank].count(node), nodes.count(node))

    secret = secrets.token_bytes(16)
    connected = {0: place(0, None, address)}
    with socket.create_server((address, 0)) as listener:
        tasks = [
            start_task(rank, _connect_and_run_worker, listener.getsockname(), secret, rank)
            for rank in range(1, world_size)
        ]
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while len(connected) < world_size:
            if accepted := _accept_worker(listener, secret):
                rank, channel = accepted
                cleanup.callback(channel.close)
                connected[rank] = place(rank, channel, channel.socket.getpeername()[0])
            try:
                finished_tasks, _ = ray.wait(tasks, timeout=0)
                ray.get(finished_tasks)
            except ray.exceptions.RayError as error:
                reason = str(error).strip().splitlines()[-1]
                raise LoadError(f"A rank could not start: {reason}") from None
            if time.monotonic() > deadline:
                raise LoadError(
                    f"Not every rank could reach {address} in {START_TIMEOUT_SECONDS} s."
                )
    ranks = [connected[rank] for rank in range(world_size)]
    log.info("Ranks on %s", ", ".join(placed.address for placed in ranks))
    return Placement(ranks, driver_device=driver_device)


def _join_cluster(ray: Any) -> None:
    """Connect this process to the running Ray cluster, without changing its SIGTERM handler."""
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init("auto", ignore_reinit_error=True, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise LoadError(f"There is no Ray cluster to join: {error}") from None
    if signal.getsignal(signal.SIGTERM) is not sigterm_handler:  # Ray's exits with an error
        signal.signal(signal.SIGTERM, sigterm_handler)


def _create_placement_group(
    ray: Any, bundle: dict[str, int], world_size: int, driver_address: str, cleanup: ExitStack
) -> Any:
    """Reserve a bundle of Ray resources for each rank, the first on the driver's machine.

    Ranks with accelerators are packed together. Those on CPUs are spread out, since each wants a
    machine's memory bandwidth.
    """
    cluster_resources = ray.cluster_resources()
    for name, per_rank in bundle.items():
        needed, available = per_rank * world_size, cluster_resources.get(name, 0)
        if available < needed:
            raise LoadError(f"The ranks need {needed} {name}s, and Ray has {available:.0f}.")
    bundles = [{**bundle, f"node:{driver_address}": 0.001}, *[bundle] * (world_size - 1)]
    group = ray.util.placement_group(bundles, "PACK" if len(bundle) > 1 else "SPREAD")
    cleanup.callback(lambda: ray.is_initialized() and ray.util.remove_placement_group(group))
    if not group.wait(START_TIMEOUT_SECONDS):
        raise LoadError(
            f"Ray found no room for {world_size} ranks of {bundle}, the first on {driver_address}."
        )
    return group


def _accept_worker(listener: socket.socket, secret: bytes) -> tuple[int, Channel] | None:
    """Wait a second for a worker to connect, and return its rank and its channel.

    Return None if nobody connects, or if whoever does lacks the secret.
    """
    listener.settimeout(1)
    with suppress(OSError), ExitStack() as close_if_refused:
        channel = Channel(close_if_refused.enter_context(listener.accept()[0]))
        channel.socket.settimeout(PEER_TIMEOUT_SECONDS)
        registration = channel.receive(RegisterWorker, max_bytes=256)
        if secrets.compare_digest(registration.secret, secret):
            close_if_refused.pop_all()
            _enable_keepalive(channel.socket)
            return registration.rank, channel
    return None


def _connect_and_run_worker(driver_address: tuple[str, int], secret: bytes, rank: int) -> None:
    """Connect to the driver from inside a Ray task, and run as its worker until it disconnects."""
    channel = Channel(socket.create_connection(driver_address, START_TIMEOUT_SECONDS))
    _enable_keepalive(channel.socket)
    channel.send(RegisterWorker(secret, rank))
    logging.getLogger("treadle").addHandler(_DriverLogHandler(channel))
    run_and_report_failure(run_worker, channel)


class _DriverLogHandler(logging.Handler):
    """Sends a worker's errors to the driver's log. Ray would forward them late, or never."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(logging.ERROR)
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            self._channel.send(WorkerLog(self.format(record)))


def _enable_keepalive(connection: socket.socket) -> None:
    """Replace a socket's timeout with TCP keep-alive, which notices a machine that is gone."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    settings = {"KEEPIDLE": 1, "KEEPINTVL": 1, "USER_TIMEOUT": PEER_TIMEOUT_SECONDS * 1000}
    for name, value in settings.items():
        if option := getattr(socket, f"TCP_{name}", None):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
