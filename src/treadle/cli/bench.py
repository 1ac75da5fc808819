import json
import os
import re
from dataclasses import asdict, astuple
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from treadle.errors import TreadleError

MAX_CLIENTS = 4096
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
COLUMNS = ("clients", "tokens/s", "first ms", "p99", "between ms", "p99")


def bench(
    servers: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME=]ADDRESS...", help="Ports or URLs. Default: 8000."),
    ] = None,
    concurrency: Annotated[str, typer.Option(help="The numbers of clients to try.")] = "1,4,16",
    input_len: Annotated[int, typer.Option(min=1, help="Tokens in a prompt, about.")] = 64,
    output_len: Annotated[int, typer.Option(min=1, help="Tokens in an answer.")] = 64,
    rounds: Annotated[int, typer.Option(min=1, help="Requests from each client.")] = 3,
    model: Annotated[str | None, typer.Option(help="Default: each server's first.")] = None,
    api_key: Annotated[str | None, typer.Option(help="Sent to every server.")] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Write the results here.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw them here: .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Time OpenAI-compatible servers on the same work, taking turns."""
    from treadle.measure.client import Client
    from treadle.measure.speed import Server, Workload, sweep

    levels, addresses = _levels(concurrency), _addresses(servers or ["8000"])
    _check_outputs(json_file, plot)
    named = {name: Server(Client(address, api_key), model) for name, address in addresses.items()}
    workload, width = Workload(input_len, output_len, rounds), max(map(len, ["server", *named]))

    print("server".ljust(width), *(f"{title:>10}" for title in COLUMNS))
    results = []
    for result in sweep(named, workload, levels):
        name, clients, *figures = astuple(result)
        cells = [f"{clients}", *("-" if value is None else f"{value:.1f}" for value in figures)]
        print(name.ljust(width), *(f"{cell:>10}" for cell in cells), flush=True)
        results.append(result)
        if json_file:  # as they come, so that a server's failure loses nothing
            report = {"version": 1, **asdict(workload), "results": list(map(asdict, results))}
            json_file.write_text(json.dumps(report, indent=2) + "\n")
    if plot:
        from treadle.measure.plot import draw

        draw(results, plot)


def _levels(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(re.fullmatch("[0-9]{1,9}", part) and 0 < int(part) <= MAX_CLIENTS for part in parts):
        problem = f"Give numbers from 1 to {MAX_CLIENTS} with commas between, such as 1,4,16."
        raise typer.BadParameter(problem, param_hint="--concurrency")
    return sorted(set(map(int, parts)))


def _addresses(servers: list[str]) -> dict[str, str]:
    parts = [server.rpartition("=") for server in servers]
    addresses = {name or address: address for name, _, address in parts}
    if len(addresses) < len(servers):
        raise typer.BadParameter("Two servers have the same name.")
    return addresses


def _check_outputs(json_file: Path | None, plot: Path | None) -> None:
    """Before the run, which can be long."""
    for path in filter(None, (json_file, plot)):
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise TreadleError(f"Cannot write {path}: its folder is missing or read-only.")
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise TreadleError(f"--plot must end in one of {', '.join(PLOT_SUFFIXES)}.")
    if plot and not find_spec("matplotlib"):
        raise TreadleError("--plot needs matplotlib: pip install matplotlib")
