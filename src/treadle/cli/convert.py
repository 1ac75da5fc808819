"""Defines `treadle convert`, which writes FP8 checkpoints."""

import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class ScaleGranularity(StrEnum):
    """Says which weights share one FP8 scale."""

    block = "block"
    channel = "channel"


class Fp8Max(StrEnum):
    """Gives the largest FP8 value that a converted checkpoint may hold."""

    full = "448"
    gaudi2 = "240"


def convert(
    model: Annotated[str, typer.Argument(help="The model to convert: a hub name or a folder.")],
    output: Annotated[
        Path, typer.Argument(help="The folder to write, which must be new or empty.")
    ],
    scales: Annotated[
        ScaleGranularity | None,
        typer.Option(
            help="Store a scale for each 128 by 128 block, or for each output channel. "
            "Default: block, or channel when calibrating."
        ),
    ] = None,
    fp8_max: Annotated[
        Fp8Max, typer.Option(help="The largest FP8 value to use. Gaudi2 needs 240.")
    ] = Fp8Max.full,
    calibration: Annotated[
        Path | None, typer.Option(help="A text file to measure static activation scales on.")
    ] = None,
) -> None:
    """Convert a checkpoint to a standard FP8 checkpoint."""
    from treadle.convert.checkpoint import convert_checkpoint

    by_block = (scales is ScaleGranularity.block) if scales else not calibration
    # Exiting by an exception lets the converter remove its partial output.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    convert_checkpoint(model, output.expanduser(), by_block, int(fp8_max), calibration)
    print(f"Wrote {output}")
