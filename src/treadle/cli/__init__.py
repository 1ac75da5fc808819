"""Defines the `treadle` command. Each subcommand has a module of its own."""

import logging
import os
import sys
from importlib.metadata import version
from typing import NoReturn

import typer

from treadle import logs
from treadle.cli.bench import bench
from treadle.cli.chat import chat
from treadle.cli.convert import convert
from treadle.cli.divergence import divergence
from treadle.cli.doctor import doctor
from treadle.cli.gsm8k import gsm8k
from treadle.cli.launch_line import LaunchCommand
from treadle.cli.ranktable import ranktable
from treadle.cli.run_batch import run_batch
from treadle.cli.selftest import selftest
from treadle.cli.serve import serve
from treadle.errors import OUT_OF_MEMORY_MESSAGE, TreadleError

log = logging.getLogger(__name__)

app = typer.Typer(
    help="Serve large language models on the hardware you already have.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(cls=LaunchCommand)(serve)
app.command()(chat)
app.command(cls=LaunchCommand)(run_batch)
app.command()(convert)
app.command()(bench)
app.command()(doctor)
app.command()(selftest)
app.command()(ranktable)

eval_app = typer.Typer(help="Measure a model's quality.", no_args_is_help=True)
eval_app.command()(gsm8k)
eval_app.command()(divergence)
app.add_typer(eval_app, name="eval")


def main() -> None:
    """Run the command in sys.argv. A TreadleError exits with its message and no traceback."""
    # Prompts are tokenized one at a time, and the cores belong to the kernels.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    args = sys.argv[1:]
    if args == ["--version"]:
        print("treadle", version("treadle"))
        return
    logs.configure()
    if args and args[0].startswith("-") and args[0] != "--help":
        args.insert(0, "serve")  # the other engines' server modules and images take flags alone
    try:
        app(args, prog_name="treadle")
    except TreadleError as error:
        _exit_with_error(str(error))
    except MemoryError:
        _exit_with_error(OUT_OF_MEMORY_MESSAGE)


def _exit_with_error(message: str) -> NoReturn:
    """Exit with status 1 and a last line that says why, which is a record too in a JSON log."""
    if logs.get_format() == logs.LogFormat.json:
        log.error(message)
        sys.exit(1)
    sys.exit(f"Error: {message}")
