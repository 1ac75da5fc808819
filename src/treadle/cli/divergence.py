"""Defines `treadle eval divergence`, which measures the quality that quantisation loses."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from treadle.checkpoint.files import read_text
from treadle.cli.flags import ModelFlags, with_model_flags
from treadle.errors import TreadleError
from treadle.measure.divergence import measure_divergence


@with_model_flags
def divergence(
    model: ModelFlags,
    *,
    text: Annotated[
        Path, typer.Option(exists=True, dir_okay=False, help="The UTF-8 text file to score.")
    ],
    windows: Annotated[
        int, typer.Option(min=1, help="The number of windows of the text to score.")
    ] = 4,
    window_size: Annotated[
        int, typer.Option(min=4, help="The number of tokens in a window.")
    ] = 512,
    reference: Annotated[
        str | None,
        typer.Option(help="The model to compare with, at its exact weights. Default: MODEL."),
    ] = None,
) -> None:
    """Compare a model as its flags run it with its exact weights in float32 arithmetic."""
    options = model.options
    if options.lora_modules:
        raise TreadleError("It measures only a base model, so leave out --lora-modules.")
    if (
        not (options.quantization or reference or options.device or options.backend == "torch")
        and options.dtype == options.kv_cache_dtype == "auto"
        and options.arithmetic == "float32"
    ):
        raise TreadleError("There is nothing to compare. Give --quantization or --reference.")
    result = measure_divergence(
        model.name, options, read_text(text), window_size, windows, reference
    )
    num_positions = len(result.kl)
    standard_error = result.kl.std() / num_positions**0.5
    print(f"Positions scored     {num_positions:,}")
    print(f"Mean KL divergence   {result.kl.mean():.5f} +/- {standard_error:.5f}")
    print(f"99th percentile      {np.percentile(result.kl, 99):.5f}")
    print(f"Same top token       {result.same_top_token.mean():.1%}")
