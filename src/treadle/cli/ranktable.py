"""Defines `treadle ranktable`, which writes a rank table in Ascend's format."""

from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from treadle.errors import TreadleError
from treadle.kv_transfer.rank_table import RankTable


def ranktable(
    servers: Annotated[
        list[str],
        Argument(
            metavar="SERVER=ADDRESS,...",
            help="Each server's IP address, and then its devices' addresses in order.",
        ),
    ],
    prefill_device_cnt: Annotated[
        int, Option(min=0, help="Give this many of the first devices to prefill.")
    ],
    decode_device_cnt: Annotated[
        int, Option(min=0, help="Give this many of the next devices to decode.")
    ],
    output: Annotated[Path, Option(help="The file to write, which must not exist.")] = Path(
        "ranktable.json"
    ),
) -> None:
    """Write a rank table for --rank-table."""
    devices = {}
    for server in servers:
        host, _, addresses = server.replace(" ", "").partition("=")
        if addresses:
            devices[host] = addresses.split(",")
    if len(devices) < len(servers):
        raise TreadleError("Give each server once, as SERVER=ADDRESS,ADDRESS...")
    try:
        table = RankTable.of(devices, prefill_device_cnt, decode_device_cnt)
        with output.expanduser().open("xb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(table)) + b"\n")
    except (ValueError, OSError) as error:
        raise TreadleError(f"Cannot write {output}: {getattr(error, 'strerror', error)}.") from None
    print(f"Wrote {output}")
