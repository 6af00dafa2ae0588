"""`paceline verify`, and the options that `debug` shares with it."""

import sys
from collections.abc import Sequence

import click

from paceline.rerun.launch import Command
from paceline.rerun.verify import check

timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=600,
    show_default=True,
    help="How many seconds the script may go without finishing a step.",
)
ignore_option = click.option(
    "--ignore",
    multiple=True,
    metavar="GLOB",
    help='Values that are meant to differ, such as "*_time". It can be given several times.',
)


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--steps",
    type=click.IntRange(min=2),
    default=30,
    show_default=True,
    help="How many steps to compare.",
)
@ignore_option
@timeout_option
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
def verify(steps: int, ignore: Sequence[str], timeout: float, command: Sequence[str]) -> None:
    """Check that a script resumes exactly, and say why if it does not.

    \b
        paceline verify -- python train.py --lr 0.1

    It runs the first steps several times in scratch folders: unbroken, with another number of
    workers, and interrupted. The run's own folder and sinks are left alone, and the script is
    ended before the code that follows its loop.
    """
    if not check.verify(Command(command, timeout), steps, ignore):
        sys.exit(1)
