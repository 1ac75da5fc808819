from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from treadle.errors import TreadleError
from treadle.kv_transfer.rank_table import RankTable


def ranktable(
    servers: Annotated[
        list[str],
        Argument(metavar="SERVER=ADDRESS,...", help="A host's address, and its devices' in order."),
    ],
    prefill_device_cnt: Annotated[int, Option(min=0, help="The first devices read prompts.")],
    decode_device_cnt: Annotated[int, Option(min=0, help="The next ones answer.")],
    output: Annotated[Path, Option(help="A new file.")] = Path("ranktable.json"),
) -> None:
    """Write a rank table for --rank-table."""
    pairs = [own.replace(" ", "").partition("=")[::2] for own in servers]
    devices = {host: listed.split(",") for host, listed in pairs if listed}
    if len(devices) < len(servers):
        raise TreadleError("Give each server once, as SERVER=ADDRESS,ADDRESS...")
    try:
        table = RankTable.of(devices, prefill_device_cnt, decode_device_cnt)
        with output.expanduser().open("xb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(table)) + b"\n")
    except (ValueError, OSError) as error:
        raise TreadleError(f"Cannot write {output}: {getattr(error, 'strerror', error)}.") from None
    print(f"Wrote {output}")
