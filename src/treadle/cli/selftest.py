"""Defines `treadle selftest`, which checks a PyTorch device against the CPU kernels."""

import platform
from importlib import metadata
from typing import Annotated

from typer import Option

from treadle.cli.flags import HELP
from treadle.engine.loading.backend import choose_backend
from treadle.engine.options import EngineOptions
from treadle.errors import TreadleError


def selftest(
    device: Annotated[
        str, Option(help="The device to check: auto, cpu, cuda, xpu, hpu or npu.")
    ] = "auto",
    dtype: Annotated[str, Option(help=HELP["dtype"])] = "auto",
    graph_mode: Annotated[str, Option(help=HELP["graph_mode"])] = "auto",
    enforce_eager: Annotated[bool, Option(help=HELP["enforce_eager"])] = False,
    only: Annotated[str, Option(help="Run only the checks whose names contain this text.")] = "",
) -> None:
    """Check a PyTorch device against the CPU kernels, and print a report. It needs no model."""
    from treadle.selftest.checks import run_checks

    options = EngineOptions(
        backend="torch",
        device=device,
        dtype=dtype,
        graph_mode=graph_mode,
        enforce_eager=enforce_eager,
    )
    description = choose_backend(options).describe()
    versions = f"Treadle {metadata.version('treadle')}, Python {platform.python_version()}"
    print(f"{versions}, {platform.platform()}")
    print(f"Device: {description}\n\n{'':40}{'error':>9}{'allowed':>9}{'step ms':>9}")
    num_checks = num_failed = 0
    for check in run_checks(options, only):
        figures = f"{check.error:9.5f}{check.tolerance:9.3f}{check.milliseconds:9.2f}"
        verdict = "ok" if check.passed else f"FAILED {check.failure}"
        print(f"{check.name:40}{figures}  {verdict}", flush=True)
        num_checks += 1
        if not check.passed:
            num_failed += 1
    if not num_checks:
        raise TreadleError(f"No check is named {only!r}.")
    if num_failed:
        raise TreadleError(f"{num_failed} of {num_checks} checks failed.")
    print(f"\nAll {num_checks} checks passed.")
