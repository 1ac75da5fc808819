"""Reads and builds Ascend's rank table, which lists the prefill devices and the decode devices."""

import ipaddress
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from treadle.checkpoint.files import read_json
from treadle.errors import LoadError
from treadle.network import is_local_address

VERSION = "1.2"


class DeviceEntry(msgspec.Struct):
    """Describes one device in a rank table."""

    server_id: str  # its host's IP address
    device_id: str | int  # its physical number on that host
    device_ip: str = ""
    cluster_id: str | int = ""  # its number in the whole table, from 1


class RankTable(msgspec.Struct, kw_only=True):
    """Holds the contents of a rank table's file. Ascend's tools write every scalar as a string."""

    version: str | float = VERSION
    server_count: str | int = ""
    prefill_device_list: list[DeviceEntry]
    decode_device_list: list[DeviceEntry]
    status: str = "completed"

    @classmethod
    def read(cls, path: str) -> "RankTable":
        """Read a table from a JSON file. Raises LoadError if it or any address is malformed."""
        try:
            table = msgspec.convert(read_json(Path(path).expanduser()), cls)
            table.addresses()
        except (msgspec.DecodeError, ValueError) as error:
            raise LoadError(f"{path} is no rank table: {error}.") from None
        return table

    @classmethod
    def of(
        cls, servers: Mapping[str, Sequence[str]], num_prefill: int, num_decode: int
    ) -> "RankTable":
        """Build a table whose first `num_prefill` devices prefill, and whose next ones decode.

        `servers` maps each host's address to its devices' addresses, in their physical order.
        Raises ValueError if there are too few devices, or if an address is malformed.
        """
        entries: list[DeviceEntry] = []
        for host, device_ips in servers.items():
            for device_id, device_ip in enumerate(device_ips):
                entries.append(DeviceEntry(host, str(device_id), device_ip, str(len(entries) + 1)))
        num_devices = num_prefill + num_decode
        if num_devices > len(entries):
            raise ValueError(f"the roles need {num_devices} devices, of {len(entries)}")
        table = cls(
            server_count=str(len({entry.server_id for entry in entries[:num_devices]})),
            prefill_device_list=entries[:num_prefill],
            decode_device_list=entries[num_prefill:num_devices],
        )
        table.addresses()
        return table

    def addresses(self) -> list[str]:
        """Return every server's and device's IP address. Raises ValueError if one is malformed."""
        return [
            str(ipaddress.ip_address(address.strip()))
            for entry in self._entries_for_role("both")
            for address in (entry.server_id, entry.device_ip)
            if address
        ]

    def find_device(self, role: str, device_id: str, host: str | None) -> DeviceEntry:
        """Return the entry of a physical device on `host`, or on this machine if that is None.

        Raises LoadError unless exactly one server lists the device for this role.
        """

        def is_on_host(entry: DeviceEntry) -> bool:
            server_ip = entry.server_id.strip()
            return server_ip == host if host else is_local_address(server_ip)

        host_entries = [entry for entry in self._entries_for_role(role) if is_on_host(entry)]
        matches = {
            entry.server_id: entry
            for entry in host_entries
            if str(entry.device_id).strip() == device_id
        }
        if len(matches) > 1:
            servers = " and ".join(matches)
            raise LoadError(f"The rank table's {servers} are both this machine. Give --kv-host.")
        if not matches:
            listed = ", ".join(str(entry.device_id) for entry in host_entries) or "none"
            raise LoadError(
                f"Device {device_id} of {host or 'this machine'} is not in the rank table "
                f"for the role {role}. The table has: {listed}."
            )
        [match] = matches.values()
        return match

    def _entries_for_role(self, role: str) -> list[DeviceEntry]:
        """Return the devices of the role "prefill" or "decode", or all of them for "both"."""
        prefill, decode = self.prefill_device_list, self.decode_device_list
        return {"prefill": prefill, "decode": decode}.get(role, prefill + decode)
