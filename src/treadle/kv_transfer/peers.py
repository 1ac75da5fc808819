"""Where an engine offers its KV blocks, and where it may fetch others'."""

import ipaddress
import logging
from contextlib import suppress
from dataclasses import dataclass

from treadle.backends.visibility import physical_device_id
from treadle.errors import LoadError
from treadle.kv_transfer.options import KVTransferOptions
from treadle.kv_transfer.rank_table import RankTable
from treadle.network import is_local_address

log = logging.getLogger(__name__)

LOOPBACK = ["127.0.0.0/8", "::1"]


@dataclass(frozen=True)
class Peers:
    host: str
    port: int
    networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network]

    @classmethod
    def of(
        cls, kv_options: KVTransferOptions, replica: int, cards: range, device: str | None
    ) -> "Peers":
        """A replica takes the table's entry for the physical device of its first rank."""
        assert kv_options.kv_role
        host = kv_options.kv_host or "127.0.0.1"
        allowed = [name.strip() for own in kv_options.kv_peers for name in own.split(",")]
        if kv_options.rank_table:
            table = RankTable.read(kv_options.rank_table)
            physical = [physical_device_id(card, device) for card in cards]
            entry, *_ = (
                table.entry(kv_options.kv_role, own, kv_options.kv_host) for own in physical
            )
            allowed += table.addresses()
            # An Ascend chip's address is on a network of its own, which the host cannot bind.
            host = (
                entry.device_ip if is_local_address(entry.device_ip) else entry.server_id
            ).strip()
            log.info("Device %s is %s in the rank table", physical[0], host)
        try:
            if ipaddress.ip_address(host).is_unspecified:
                raise ValueError(f"peers cannot call {host}")
            networks = [ipaddress.ip_network(own, strict=False) for own in allowed or LOOPBACK]
        except ValueError as error:
            raise LoadError(f"--kv-host and --kv-peers take IP addresses: {error}.") from None
        return cls(host, kv_options.kv_port and kv_options.kv_port + replica, networks)

    def allows(self, host: str) -> bool:
        """Only an address, since whoever names a host may also say what it resolves to."""
        with suppress(ValueError):
            address = ipaddress.ip_address(host)
            return "%" not in host and any(address in network for network in self.networks)
        return False
