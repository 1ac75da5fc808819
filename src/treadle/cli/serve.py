import gc
import logging
import os
import socket
from typing import Annotated

import typer

from treadle.cli.flags import ModelFlags, takes_model
from treadle.errors import TreadleError

log = logging.getLogger(__name__)


@takes_model
def serve(
    model: ModelFlags,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(help="The model's name in the API. Repeat it for several. Default: MODEL."),
    ] = None,
) -> None:
    """Serve a model over the OpenAI API."""
    import uvicorn

    from treadle.server.app import create_app

    with _listen(host, port) as listener:  # first, so that a busy port costs no load
        frontend, engine = model.load()
        names = served_model_name or [model.name]
        app = create_app(frontend, engine, names)
        config = uvicorn.Config(app, log_config=None, access_log=False, ws="none")
        gc.freeze()  # or a full collection would walk everything loaded so far, in mid-stream
        address = f"[{host}]" if ":" in host else host
        log.info("Serving %s at http://%s:%d/v1", names[0], address, listener.getsockname()[1])
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "there is no such host"
        raise TreadleError(f"Cannot listen on {host}, port {port}: {reason}.") from None
