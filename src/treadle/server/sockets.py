"""Opens the listening sockets. It imports no web framework, so a busy port is reported at once."""

import os
import resource
import socket
from contextlib import suppress

from treadle.errors import TreadleError
from treadle.network import address_family


def listen(host: str, port: int) -> socket.socket:
    """Return a socket that listens on this address, or raise TreadleError with the reason."""
    try:
        return socket.create_server((host, port), family=address_family(host), backlog=2048)
    except (OSError, TypeError) as error:
        # A failed look-up is raised again with its own kind of number, which on macOS is positive.
        lookup_failed = isinstance(error.__context__, socket.gaierror)
        errno = 0 if lookup_failed else getattr(error, "errno", None) or 0
        reason = os.strerror(errno) if errno > 0 else "there is no such host"
        raise TreadleError(f"Cannot listen on {host}, port {port}: {reason}.") from None


def raise_open_file_limit() -> None:
    """Raise this process's limit on open files, as far as the system allows, up to 65,536.

    Each connection is an open file, and the usual limit is far below the request queue's.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for target in (1 << 16, 10_240):  # macOS refuses more than the second
        max_files = target if hard == resource.RLIM_INFINITY else min(target, hard)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, max_files), hard))
            return
