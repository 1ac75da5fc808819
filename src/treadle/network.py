"""Answers small questions about IP addresses."""

import socket


def address_family(address: str) -> socket.AddressFamily:
    """Return AF_INET6 for an IPv6 address, and AF_INET for an IPv4 address or a host name."""
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_local_address(address: str) -> bool:
    """Return whether the address belongs to this machine, by trying to bind it."""
    try:
        with socket.socket(address_family(address)) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return bool(address)
