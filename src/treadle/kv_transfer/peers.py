"""Works out the address at which an engine offers its KV blocks, and those it may fetch from."""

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

LOOPBACK_NETWORKS = ["127.0.0.0/8", "::1"]


@dataclass(frozen=True)
class PeerConfig:
    """Holds the address at which a replica offers KV blocks, and the networks it may fetch from."""

    host: str
    port: int  # 0 takes any
    allowed_networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network]

    @classmethod
    def from_options(
        cls,
        kv_options: KVTransferOptions,
        replica_index: int,
        device_indices: range,
        device_type: str | None,
    ) -> "PeerConfig":
        """Return a replica's addresses, from the flags and any rank table, or raise LoadError.

        The table must list all of the replica's devices. The first one's entry gives the host.
        """
        role = kv_options.kv_role
        assert role
        host = kv_options.kv_host or "127.0.0.1"
        allowed = [name.strip() for names in kv_options.kv_peers for name in names.split(",")]
        if kv_options.rank_table:
            table = RankTable.read(kv_options.rank_table)
            device_ids = [physical_device_id(index, device_type) for index in device_indices]
            entries = [table.find_device(role, id, kv_options.kv_host) for id in device_ids]
            allowed += table.addresses()
            # An Ascend chip's address is on a network of its own, which the host cannot bind.
            device_ip, server_ip = entries[0].device_ip, entries[0].server_id
            host = (device_ip if is_local_address(device_ip) else server_ip).strip()
            log.info("Device %s is %s in the rank table", device_ids[0], host)
        try:
            if ipaddress.ip_address(host).is_unspecified:
                raise ValueError(f"peers cannot call {host}")
            networks = [
                ipaddress.ip_network(name, strict=False) for name in allowed or LOOPBACK_NETWORKS
            ]
        except ValueError as error:
            raise LoadError(f"--kv-host and --kv-peers take IP addresses: {error}.") from None
        port = kv_options.kv_port + replica_index if kv_options.kv_port else 0
        return cls(host, port, networks)

    def allows(self, host: str) -> bool:
        """Return whether `host` is an IP address that blocks may be fetched from.

        A host name never is, since whoever chooses one may also control what it resolves to.
        """
        with suppress(ValueError):
            address = ipaddress.ip_address(host)
            return "%" not in host and any(address in network for network in self.allowed_networks)
        return False
