import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Scales(StrEnum):
    block = "block"
    channel = "channel"


class Range(StrEnum):
    full = "448"
    gaudi2 = "240"


def convert(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    output: Annotated[Path, typer.Argument(help="A new folder.")],
    scales: Annotated[
        Scales | None,
        typer.Option(
            help="One for each 128 by 128 block, or each row. Default: block, unless calibrating."
        ),
    ] = None,
    fp8_max: Annotated[
        Range, typer.Option(help="The largest value. Gaudi2 needs 240.")
    ] = Range.full,
    calibration: Annotated[
        Path | None, typer.Option(help="A text file to measure static activation scales on.")
    ] = None,
) -> None:
    """Write a checkpoint as a standard FP8 one."""
    from treadle.convert.checkpoint import convert_checkpoint

    by_block = scales is Scales.block if scales else not calibration
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # cleans up too
    convert_checkpoint(model, output.expanduser(), by_block, int(fp8_max), calibration)
    print(f"Wrote {output}")
