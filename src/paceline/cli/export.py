"""`paceline export`: a run's metrics, its code or its weights."""

import sys
from io import StringIO, TextIOWrapper
from pathlib import Path

import click

from paceline.cli.options import PATH, run_argument
from paceline.store.code_export import export_code
from paceline.store.control import Control
from paceline.store.folder import Folder
from paceline.store.text import printable


@click.command
@run_argument
@click.option("-o", "--output", type=PATH, help="A file for the metrics.")
@click.option(
    "--code",
    type=PATH,
    metavar="DIR",
    help="Write the source files as they were, with requirements.txt and the command.",
)
@click.option("--weights", type=PATH, metavar="FILE", help="Write the model as safetensors.")
@click.option(
    "--at",
    metavar="STEP|NAME",
    help="The step, or a snapshot such as best, of the code or the weights. By default, the last.",
)
@click.option("--entry", metavar="NAME", help="The model's name in the state, such as ema.")
def export(
    run: Path,
    output: Path | None,
    code: Path | None,
    weights: Path | None,
    at: str | None,
    entry: str | None,
) -> None:
    """Write the metrics of any run, live or dead, as CSV. Or write its code or its weights."""
    if at is not None and code is None and weights is None:
        raise click.UsageError("--at goes with --code or --weights")
    if entry is not None and weights is None:
        raise click.UsageError("--entry goes with --weights")
    when = int(at) if at and at.isdecimal() else at
    if code is not None:
        for note in export_code(Folder.at(run), code, when):
            print(f"paceline: {printable(note)}", file=sys.stderr)
        print(printable(f"wrote the code of {run} to {code}"))
    if weights is not None:
        from paceline.checkpoint.exporting import export_weights  # here, since it needs torch

        print(*map(printable, export_weights(run, weights, when, entry).split("\n")), sep="\n")
    if output is not None or (code is None and weights is None):
        _metrics(Control(run), output)


def _metrics(control: Control, output: Path | None) -> None:
    if output is not None:
        control.status()  # a folder that holds no run must not truncate the file
        is_own = output.exists() and output.resolve().is_relative_to(control.path.resolve())
        if is_own and output.suffix.lower() != ".csv":
            raise FileExistsError(f"{output} is one of the run's own files; name a .csv file")
        with open(output, "w", encoding="utf-8", newline="") as file:
            control.export(file)
    elif sys.stdout.isatty():
        control.export(table := StringIO(newline=""))
        print(*map(printable, table.getvalue().split("\r\n")), sep="\n", end="")
    else:
        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        control.export(sys.stdout)
