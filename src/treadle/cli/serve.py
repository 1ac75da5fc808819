import gc
import logging
import signal
import ssl
import sys
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from treadle.cli.flags import ModelFlags, takes_model
from treadle.engine.core import EngineCore
from treadle.errors import TreadleError
from treadle.frontend import Frontend
from treadle.kv_transfer.options import KVTransferOptions
from treadle.launch import load_engine_core
from treadle.server.options import ServerOptions

log = logging.getLogger(__name__)

DEFAULTS = ServerOptions()
Names = list[str] | None


class Role(StrEnum):
    prefill = "prefill"
    decode = "decode"
    both = "both"


def _scaling(help: str, **more: Any) -> Any:
    return Option(help=help, rich_help_panel="Scaling out", **more)


@takes_model
def serve(
    model: ModelFlags,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    # Not TREADLE_PORT, which Kubernetes sets to a URL where a service is called treadle.
    port: Annotated[
        int, Option(min=0, max=65535, envvar="TREADLE_HTTP_PORT", help="0 takes any free port.")
    ] = 8000,
    metrics_port: Annotated[
        int | None, Option(min=0, max=65535, help="Another port, with /metrics and /health only.")
    ] = None,
    served_model_name: Annotated[
        Names, Option(help="The model's names in the API. Default: MODEL.")
    ] = None,
    api_key: Annotated[
        Names,
        Option(envvar=["TREADLE_API_KEY", "VLLM_API_KEY"], help="Requests must bear one of these."),
    ] = None,
    allowed_origins: Annotated[Names, Option(help="Turns CORS on, for these origins.")] = None,
    allowed_methods: Annotated[Names, Option(help="For CORS. Default: all.")] = None,
    allowed_headers: Annotated[Names, Option(help="For CORS. Default: all.")] = None,
    allow_credentials: Annotated[bool, Option(help="For CORS.")] = False,
    ssl_certfile: Annotated[Path | None, Option(help="Serve HTTPS, with this chain.")] = None,
    ssl_keyfile: Annotated[Path | None, Option(help="Its key, unless the chain holds it.")] = None,
    root_path: Annotated[str, Option(help="The prefix that a proxy strips from paths.")] = "",
    max_num_queued_reqs: Annotated[
        int, Option(min=1, help="The most choices, waiting or running. More get a 429.")
    ] = DEFAULTS.max_num_queued_reqs,
    max_num_queued_tokens: Annotated[
        int, Option(min=1, help="The most tokens in their prompts.")
    ] = DEFAULTS.max_num_queued_tokens,
    step_timeout: Annotated[
        float, Option(min=1, help="Seconds in one step after which the engine counts as stuck.")
    ] = DEFAULTS.step_timeout,
    shutdown_timeout: Annotated[
        int, Option(min=0, help="Seconds that requests get to finish after SIGTERM.")
    ] = 25,
    prompt_cache_dir: Annotated[
        str | None, Option(help="Keep prompts' KV blocks in this folder, across restarts.")
    ] = None,
    prompt_cache_size: Annotated[
        float, Option(min=0.001, max=2**20, help="The most GiB to keep there.")
    ] = KVTransferOptions.prompt_cache_size,
    data_parallel_size: Annotated[
        int, _scaling("Engines behind the one port.", min=1, max=256)
    ] = 1,
    kv_role: Annotated[Role | None, _scaling("Hand prompts' KV blocks over, or take them.")] = None,
    kv_host: Annotated[
        str | None, _scaling("The address that peers fetch blocks from. Default: 127.0.0.1.")
    ] = None,
    kv_port: Annotated[
        int, _scaling("The first replica's port for that. 0 takes any.", min=0, max=65535)
    ] = 0,
    kv_peers: Annotated[
        Names, _scaling("Addresses or networks to fetch blocks from. Default: loopback.")
    ] = None,
    kv_lease: Annotated[
        float, _scaling("Seconds for which blocks are held for a peer.", min=0)
    ] = KVTransferOptions.kv_lease,
    kv_timeout: Annotated[
        float,
        _scaling("Seconds to wait for a peer, before computing its blocks.", min=0.01, max=3600),
    ] = KVTransferOptions.kv_timeout,
    rank_table: Annotated[
        str | None,
        _scaling("Devices' addresses.", envvar="DISAGGREGATED_PREFILL_RANK_TABLE_PATH"),
    ] = None,
) -> None:
    """Serve a model over the OpenAI API.

    Launch lines for vLLM and FastDeploy work too, as does --config FILE.yaml.
    """
    # This ends a load. uvicorn has its own handler, and raises the signal again after draining.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from treadle.server.app import create_app
    from treadle.server.listener import Server, allow_many_connections, listen

    if not all(key.strip() for key in api_key or ()):
        raise typer.BadParameter("A key cannot be empty.", param_hint="--api-key")
    _check_certificate(ssl_certfile, ssl_keyfile)
    options = ServerOptions(
        api_keys=api_key or (),
        allowed_origins=allowed_origins or (),
        allowed_methods=allowed_methods or DEFAULTS.allowed_methods,
        allowed_headers=allowed_headers or DEFAULTS.allowed_headers,
        allow_credentials=allow_credentials,
        max_num_queued_reqs=max_num_queued_reqs,
        max_num_queued_tokens=max_num_queued_tokens,
        step_timeout=step_timeout,
    )
    kv_options = KVTransferOptions(
        kv_role=kv_role and kv_role.value,
        kv_host=kv_host,
        kv_port=kv_port,
        kv_peers=kv_peers or [],
        kv_lease=kv_lease,
        kv_timeout=kv_timeout,
        rank_table=rank_table,
        prompt_cache_dir=prompt_cache_dir,
        prompt_cache_size=prompt_cache_size,
    )
    if not kv_role and (kv_host or kv_port or kv_peers or rank_table):
        log.warning("Without --kv-role, the rank table and the other --kv flags are ignored")
    allow_many_connections()
    wanted = [port] if metrics_port is None or metrics_port == port != 0 else [port, metrics_port]
    with ExitStack() as stack:  # first, so that a busy port costs no load
        sockets = [stack.enter_context(listen(host, own)) for own in wanted]
        port, *other = (own.getsockname()[1] for own in sockets)
        frontend, core = _load(model, kv_options, data_parallel_size, step_timeout)
        names = served_model_name or [model.name]
        server = Server(
            create_app(frontend, core, names, options),
            shutdown_timeout,
            *other,
            ssl_certfile=ssl_certfile,
            ssl_keyfile=ssl_keyfile,
            root_path=root_path,
        )
        gc.freeze()  # or a full collection would walk everything loaded so far, in mid-stream
        origin = f"http{'s' * bool(ssl_certfile)}://{f'[{host}]' if ':' in host else host}"
        if other:
            log.info("Metrics at %s:%d/metrics", origin, other[0])
        log.info("Serving %s at %s:%d/v1, with a page at /", names[0], origin, port)
        server.run(sockets)


def _load(
    model: ModelFlags, kv_options: KVTransferOptions, num_replicas: int, step_timeout: float
) -> tuple[Frontend, EngineCore]:
    given = model.name, model.options, model.chat_template, kv_options
    if num_replicas == 1:
        return load_engine_core(*given)
    from treadle.replicas.pool import load_replicas

    return load_replicas(*given, num_replicas, step_timeout)


def _check_certificate(chain: Path | None, key: Path | None) -> None:
    if key and not chain:
        raise TreadleError("--ssl-keyfile needs --ssl-certfile.")
    try:
        if chain:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key)
    except OSError as error:
        raise TreadleError(f"Cannot use --ssl-certfile and --ssl-keyfile: {error}.") from None
