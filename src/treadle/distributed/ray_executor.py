"""Ranks on an existing Ray cluster. Ray only places them: each then calls the first one back."""

import logging
import secrets
import signal
import socket
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from typing import Any

from treadle.backends.visibility import visible_device_ids
from treadle.distributed.mp_executor import Host, Hosts
from treadle.distributed.worker import follow
from treadle.engine.options import EngineOptions
from treadle.errors import LoadError
from treadle.ipc.channel import Channel, Message
from treadle.ipc.child import report_failure

log = logging.getLogger(__name__)

RESOURCES = {"cuda": "GPU", "xpu": "GPU", "hpu": "HPU", "npu": "NPU"}
START_SECONDS = 120
SILENT_SECONDS = 5  # after which a machine that answers no probe counts as gone


class Hello(Message):
    secret: bytes
    rank: int


def on_ray(options: EngineOptions, cleanup: ExitStack) -> Hosts:
    if not (find_spec("ray") and find_spec("torch")):
        raise LoadError('Ranks on Ray need an extra. In Treadle\'s folder: pip install ".[ray]"')
    if (options.device or ("auto" if options.backend == "torch" else "cpu")) == "auto":
        raise LoadError("With Ray, name the --device, so that its cards can be reserved.")
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init("auto", ignore_reinit_error=True, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise LoadError(f"There is no Ray cluster to join: {error}") from None
    if signal.getsignal(signal.SIGTERM) is not on_sigterm:  # Ray's own exits with an error
        signal.signal(signal.SIGTERM, on_sigterm)
    address, card = ray.util.get_node_ip_address(), RESOURCES.get(options.device or "")
    bundle = {"CPU": options.threads or 1} | ({card: 1} if card else {})
    group = _reserve(ray, bundle, options.tensor_parallel_size, address, cleanup)

    def run(rank: int, function: Any, *arguments: Any) -> Any:
        task = ray.remote(max_calls=1, max_retries=0)(function).options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            resources={name: 1 for name in bundle if name not in ("CPU", "GPU")},
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
        )
        return task.remote(*arguments)

    first_card = None
    if card:  # this process is no task, so it asks which card was reserved for it
        [own] = ray.get(run(0, lambda: ray.get_runtime_context().get_accelerator_ids()[card]))
        visible = visible_device_ids(options.device)
        first_card = visible.index(own) if own in visible else int(own)

    table = ray.util.placement_group_table(group)["bundles_to_node_id"]
    nodes = [table[rank] for rank in range(options.tensor_parallel_size)]
    places = [(nodes[:rank].count(node), nodes.count(node)) for rank, node in enumerate(nodes)]
    secret, ranks = secrets.token_bytes(16), {0: Host(None, address, places[0])}
    with socket.create_server((address, 0)) as listener:
        here = listener.getsockname()
        tasks = [run(rank, _call_back, here, secret, rank) for rank in range(1, len(nodes))]
        deadline = time.monotonic() + START_SECONDS
        while len(ranks) < len(nodes):
            if called := _accept(listener, secret):
                rank, link = called
                cleanup.callback(link.close)
                ranks[rank] = Host(link, link.socket.getpeername()[0], places[rank])
            try:
                ray.get(ray.wait(tasks, timeout=0)[0])
            except ray.exceptions.RayError as error:
                reason = str(error).strip().splitlines()[-1]
                raise LoadError(f"A rank could not start: {reason}") from None
            if time.monotonic() > deadline:
                raise LoadError(f"Not every rank could reach {address} in {START_SECONDS} s.")
    hosts = [ranks[rank] for rank in range(len(nodes))]
    log.info("Ranks on %s", ", ".join(host.address for host in hosts))
    return Hosts(hosts, None, first_card)


def _reserve(ray: Any, bundle: dict[str, int], count: int, address: str, cleanup: ExitStack) -> Any:
    """Cards are best together. Ranks on CPUs each want a machine's memory bandwidth."""
    total = ray.cluster_resources()
    for name, each in bundle.items():
        if (found := total.get(name, 0)) < each * count:
            raise LoadError(f"The ranks need {each * count} {name}s, and Ray has {found:.0f}.")
    bundles = [{**bundle, f"node:{address}": 0.001}, *[bundle] * (count - 1)]
    group = ray.util.placement_group(bundles, "PACK" if len(bundle) > 1 else "SPREAD")
    cleanup.callback(lambda: ray.is_initialized() and ray.util.remove_placement_group(group))
    if not group.wait(START_SECONDS):
        raise LoadError(f"Ray found no room for {count} ranks of {bundle}, the first on {address}.")
    return group


def _accept(listener: socket.socket, secret: bytes) -> tuple[int, Channel] | None:
    listener.settimeout(1)
    with suppress(OSError), ExitStack() as refusal:
        link = Channel(refusal.enter_context(listener.accept()[0]))
        link.socket.settimeout(SILENT_SECONDS)
        hello = link.receive(Hello, most=256)
        if secrets.compare_digest(hello.secret, secret):
            refusal.pop_all()
            return hello.rank, _probed(link)
    return None


def _call_back(address: tuple[str, int], secret: bytes, rank: int) -> None:
    link = _probed(Channel(socket.create_connection(address, START_SECONDS)))
    link.send(Hello(secret, rank))
    report_failure(follow, link)


def _probed(link: Channel) -> Channel:
    link.socket.settimeout(None)
    link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in ("KEEPIDLE", 1), ("KEEPINTVL", 1), ("USER_TIMEOUT", SILENT_SECONDS * 1000):
        if option := getattr(socket, f"TCP_{name}", None):
            link.socket.setsockopt(socket.IPPROTO_TCP, option, value)
    return link
