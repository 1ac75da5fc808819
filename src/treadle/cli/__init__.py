"""The `treadle` command."""

import logging
import os
import sys
from importlib.metadata import version

import typer

from treadle.cli.bench import bench
from treadle.cli.chat import chat
from treadle.cli.convert import convert
from treadle.cli.divergence import divergence
from treadle.cli.doctor import doctor
from treadle.cli.gsm8k import gsm8k
from treadle.cli.launch_line import LaunchCommand
from treadle.cli.ranktable import ranktable
from treadle.cli.selftest import selftest
from treadle.cli.serve import serve
from treadle.errors import TreadleError

app = typer.Typer(
    help="Serve large language models on the hardware you already have.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(cls=LaunchCommand)(serve)
app.command()(chat)
app.command()(convert)
app.command()(bench)
app.command()(doctor)
app.command()(selftest)
app.command()(ranktable)

evaluations = typer.Typer(help="Measure a model's quality.", no_args_is_help=True)
evaluations.command()(gsm8k)
evaluations.command()(divergence)
app.add_typer(evaluations, name="eval")


def main() -> None:
    # Prompts are tokenized one at a time, and the cores belong to the kernels.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("treadle").setLevel(logging.INFO)
    words = sys.argv[1:]
    if words == ["--version"]:
        return print("treadle", version("treadle"))
    if words and words[0].startswith("-") and words[0] != "--help":
        words.insert(0, "serve")  # the other engines' server modules and images take flags alone
    try:
        app(words, prog_name="treadle")
    except TreadleError as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: The system refused to provide more memory.")
