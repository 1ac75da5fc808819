"""Ascend's table of the devices that read prompts and those that answer."""

import ipaddress
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from treadle.checkpoint.files import read_json
from treadle.errors import LoadError
from treadle.network import is_local_address

VERSION = "1.2"


class Entry(msgspec.Struct):
    server_id: str
    device_id: str | int
    device_ip: str = ""
    cluster_id: str | int = ""


class RankTable(msgspec.Struct, kw_only=True):
    """The vendor's tools write every scalar as a string."""

    version: str | float = VERSION
    server_count: str | int = ""
    prefill_device_list: list[Entry]
    decode_device_list: list[Entry]
    status: str = "completed"

    @classmethod
    def read(cls, path: str) -> "RankTable":
        try:
            table = msgspec.convert(read_json(Path(path).expanduser()), cls)
            table.addresses()
        except (msgspec.DecodeError, ValueError) as error:
            raise LoadError(f"{path} is no rank table: {error}.") from None
        return table

    @classmethod
    def of(cls, servers: Mapping[str, Sequence[str]], prefill: int, decode: int) -> "RankTable":
        """Takes each server's devices' addresses, by physical number."""
        devices = [(host, *own) for host, ips in servers.items() for own in enumerate(ips)]
        entries = [Entry(host, str(n), ip, str(id)) for id, (host, n, ip) in enumerate(devices, 1)]
        if prefill + decode > len(entries):
            raise ValueError(f"the roles need {prefill + decode} devices, of {len(entries)}")
        table = cls(
            server_count=str(len({own.server_id for own in entries[: prefill + decode]})),
            prefill_device_list=entries[:prefill],
            decode_device_list=entries[prefill : prefill + decode],
        )
        table.addresses()
        return table

    def addresses(self) -> list[str]:
        """Raises ValueError for any that is none."""
        pairs = ((own.server_id, own.device_ip) for own in self._entries("both"))
        return [str(ipaddress.ip_address(text.strip())) for pair in pairs for text in pair if text]

    def entry(self, role: str, device: str, host: str | None) -> Entry:
        """Of a physical device on `host`, which by default is any address of this machine."""
        here = [
            own
            for own in self._entries(role)
            if (own.server_id.strip() == host if host else is_local_address(own.server_id.strip()))
        ]
        found = {own.server_id: own for own in here if str(own.device_id).strip() == device}
        if len(found) > 1:
            servers = " and ".join(found)
            raise LoadError(f"The rank table's {servers} are both this machine. Give --kv-host.")
        if not found:
            listed = ", ".join(str(own.device_id) for own in here) or "none"
            raise LoadError(
                f"Device {device} of {host or 'this machine'} is not in the rank table "
                f"for the role {role}. The table has: {listed}."
            )
        return found.popitem()[1]

    def _entries(self, role: str) -> list[Entry]:
        prefill, decode = self.prefill_device_list, self.decode_device_list
        return {"prefill": prefill, "decode": decode}.get(role, prefill + decode)
