"""Fetches the bytes behind a request's URL: from a data URL, or from an allowed host."""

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
TIMEOUT_SECONDS = 10.0


def is_data_url(url: str) -> bool:
    """Return whether a URL holds its bytes itself, so that reading it waits for no other host."""
    return url[:5].lower() == "data:"


class MediaFetcher:
    """Fetches data URLs, and http or https URLs from `allowed_hosts` alone."""

    def __init__(self, allowed_hosts: str | Iterable[str]) -> None:
        if not isinstance(allowed_hosts, str):
            allowed_hosts = ",".join(allowed_hosts)
        hosts = allowed_hosts.lower().replace(",", " ").split()
        self._allowed_hosts = {host.strip("[]") for host in hosts}  # IPv6 without its brackets

    def fetch(self, url: str) -> bytes:
        """Return the bytes at a URL, following redirects only to allowed hosts.

        A download is bounded in size and time. Any failure raises ValueError, with a reason that is
        fit to show to the client.
        """
        if is_data_url(url):
            return _decode_data_url(url)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        try:
            for _ in range(MAX_REDIRECTS + 1):
                with self._get(url, deadline) as response:
                    location = response.getheader("Location")
                    if not (300 <= response.status < 400 and location):
                        return _read_body(response)
                url = urljoin(url, location)
        except (OSError, HTTPException) as error:
            raise ValueError(f"fetching it failed ({type(error).__name__})") from None
        raise ValueError("it redirects too often")

    @contextmanager
    def _get(self, url: str, deadline: float) -> Iterator[HTTPResponse]:
        """Send one GET to an allowed host, and yield the response, which ends at `deadline`.

        It connects to the very host name that it checked, so that no second parser can read the URL
        differently.
        """
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it must be a data, http or https URL")
        if parts.hostname not in self._allowed_hosts:
            raise ValueError(f"--allowed-media-domains does not name {parts.hostname[:200]!r}")
        connection_type = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        port = parts.port or connection_type.default_port
        with closing(connection_type(parts.hostname, port, timeout=TIMEOUT_SECONDS)) as connection:
            quoted_path = quote(path, "%/?:@!$&'()*+,;=")
            connection.request("GET", quoted_path, headers={"User-Agent": "treadle"})
            # A socket's own timeout would let a server drip bytes for ever.
            seconds_left = deadline - time.monotonic()
            timer = threading.Timer(seconds_left, _shut_down_socket, [connection.sock])
            timer.start()
            try:
                with connection.getresponse() as response:
                    yield response
            finally:
                timer.cancel()
        if time.monotonic() > deadline:
            raise TimeoutError


def _shut_down_socket(sock: socket.socket) -> None:
    """Shut a socket down, which ends any read that is blocked on it."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def _read_body(response: HTTPResponse) -> bytes:
    """Return a response's body. Raises ValueError unless it is a 200 of at most MAX_BYTES."""
    if response.status != 200:
        raise ValueError(f"its server answered {response.status}")
    data = response.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    return data


def _decode_data_url(url: str) -> bytes:
    """Return the bytes in a data URL. Its base64 may be URL-safe, unpadded or line-wrapped."""
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        return unquote_to_bytes(payload)
    encoded = "".join(unquote(payload).split()).rstrip("=")
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), b"-_", validate=True)
    except ValueError:
        raise ValueError("its base64 is not valid") from None
