"""`paceline diff`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from paceline.cli import report
from paceline.cli.options import PATH
from paceline.store.text import printable

_COLOURS = {"  -": "red", "  +": "green", "  @": "cyan"}


@click.command
@click.argument("a", type=PATH)
@click.argument("b", type=PATH, required=False)
@click.option(
    "--ignore", multiple=True, metavar="GLOB", help="Logged names that may differ, such as times."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with nothing cut.")
def diff(a: Path, b: Path | None, ignore: Sequence[str], as_json: bool) -> None:
    """Say how two runs differ, and from which step on.

    It compares their code, packages, hardware, modules, optimizers, config, plan, journal, data,
    first weights and logged values. One run is compared with its code and packages as they are now.
    The exit status is 0 if nothing differs, 1 if something does, and 2 if a run cannot be read.
    """
    from paceline.store import diff, diff_text  # here, so that other commands need no NumPy

    try:
        found = diff.diff(a, b, ignore)
    except (OSError, ValueError) as error:
        print(f"paceline: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    if as_json:
        print(report.strict_json(found))
    else:
        for line in diff_text.as_text(found).split("\n"):
            click.secho(line, fg=_COLOURS.get(line[:3]))
    if not found["same"]:
        sys.exit(1)
