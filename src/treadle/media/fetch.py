"""Gets the bytes behind a request's URL: from the URL itself, or from a host that is allowed."""

import base64
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit

MAX_BYTES = 24 << 20
MAX_REDIRECTS = 5
SECONDS = 10.0


class Fetcher:
    """Raises ValueError, with a reason that is fit for the client."""

    def __init__(self, allowed_hosts: str | Iterable[str]) -> None:
        listed = allowed_hosts if isinstance(allowed_hosts, str) else ",".join(allowed_hosts)
        self._allowed = {host.strip("[]") for host in listed.lower().replace(",", " ").split()}

    def __call__(self, url: str) -> bytes:
        if url[:5].lower() == "data:":
            return _decode_data_url(url)
        deadline = time.monotonic() + SECONDS
        try:
            for _ in range(MAX_REDIRECTS + 1):
                with self._get(url, deadline) as reply:
                    target = reply.getheader("Location")
                    if not (300 <= reply.status < 400 and target):
                        return _read(reply)
                url = urljoin(url, target)
        except (OSError, HTTPException) as error:
            raise ValueError(f"fetching it failed ({type(error).__name__})") from None
        raise ValueError("it redirects too often")

    @contextmanager
    def _get(self, url: str, deadline: float) -> Iterator[HTTPResponse]:
        """Connects to the very host that it checked, which no second parser can read otherwise."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it must be a data, http or https URL")
        if parts.hostname not in self._allowed:
            raise ValueError(f"--allowed-media-domains does not name {parts.hostname[:200]!r}")
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        with closing(
            kind(parts.hostname, parts.port or kind.default_port, timeout=SECONDS)
        ) as link:
            link.request("GET", quote(path, "%/?:@!$&'()*+,;="), headers={"User-Agent": "treadle"})
            # A socket's own timeout would let a server drip bytes for ever.
            timer = threading.Timer(deadline - time.monotonic(), _hang_up, [link.sock])
            timer.start()
            try:
                with link.getresponse() as reply:
                    yield reply
            finally:
                timer.cancel()
        if time.monotonic() > deadline:
            raise TimeoutError


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _read(reply: HTTPResponse) -> bytes:
    if reply.status != 200:
        raise ValueError(f"its server answered {reply.status}")
    if len(data := reply.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    return data


def _decode_data_url(url: str) -> bytes:
    kind, _, payload = url.partition(",")
    if not kind.lower().endswith(";base64"):
        return unquote_to_bytes(payload)
    letters = "".join(unquote(payload).split()).rstrip("=")
    try:
        return base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        raise ValueError("its base64 is not valid") from None
