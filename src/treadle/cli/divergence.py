from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from treadle.checkpoint.files import read_text
from treadle.cli.flags import ModelFlags, takes_model
from treadle.errors import TreadleError
from treadle.measure.divergence import measure_divergence


@takes_model
def divergence(
    model: ModelFlags,
    *,
    text: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="A UTF-8 text file.")],
    windows: Annotated[int, typer.Option(min=1, help="How many to score.")] = 4,
    window_size: Annotated[int, typer.Option(min=4, help="Tokens in a window.")] = 512,
    reference: Annotated[str | None, typer.Option(help="The exact model. Default: MODEL.")] = None,
) -> None:
    """Compare a model under --quantization, --kv-cache-dtype or --dtype with its exact weights."""
    options = model.options
    if (
        not (options.quantization or reference or options.device or options.backend == "torch")
        and options.dtype == options.kv_cache_dtype == "auto"
    ):
        raise TreadleError("There is nothing to compare. Give --quantization or --reference.")
    result = measure_divergence(
        model.name, options, read_text(text), window_size, windows, reference
    )
    count = len(result.kl)
    print(f"Positions scored     {count:,}")
    print(f"Mean KL divergence   {result.kl.mean():.5f} +/- {result.kl.std() / count**0.5:.5f}")
    print(f"99th percentile      {np.percentile(result.kl, 99):.5f}")
    print(f"Same top token       {result.same_top_token.mean():.1%}")
