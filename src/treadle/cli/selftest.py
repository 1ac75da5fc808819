import platform
from importlib import metadata
from typing import Annotated

from typer import Option

from treadle.cli.flags import HELP
from treadle.engine.loading.backend import choose_backend
from treadle.engine.options import EngineOptions
from treadle.errors import TreadleError


def selftest(
    device: Annotated[str, Option(help="auto, cpu, cuda, xpu, hpu or npu.")] = "auto",
    dtype: Annotated[str, Option(help=HELP["dtype"])] = "auto",
    graph_mode: Annotated[str, Option(help=HELP["graph_mode"])] = "auto",
    enforce_eager: Annotated[bool, Option(help=HELP["enforce_eager"])] = False,
    only: Annotated[str, Option(help="Run the checks whose names hold this.")] = "",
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
    described = choose_backend(options).describe()
    versions = f"Treadle {metadata.version('treadle')}, Python {platform.python_version()}"
    print(f"{versions}, {platform.platform()}")
    print(f"Device: {described}\n\n{'':40}{'error':>9}{'allowed':>9}{'step ms':>9}")
    count = failed = 0
    for own in run_checks(options, only):
        figures = f"{own.error:9.5f}{own.tolerance:9.3f}{own.milliseconds:9.2f}"
        verdict = "ok" if own.passed else f"FAILED {own.failure}"
        print(f"{own.name:40}{figures}  {verdict}", flush=True)
        count, failed = count + 1, failed + (not own.passed)
    if failed or not count:
        raise TreadleError(
            f"{failed} of {count} checks failed." if count else f"No check is named {only!r}."
        )
    print(f"\nAll {count} checks passed.")
