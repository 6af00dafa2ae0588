"""`paceline verify`: start a script several times, and compare what its run did each time.

This side imports no torch. The script's side is `paceline.rerun.trial`.
"""

import signal
import sys
from collections.abc import Sequence
from functools import partial

import click

from paceline.cli.verify.launch import launch
from paceline.cli.verify.trials import check


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--steps",
    type=click.IntRange(min=2),
    default=30,
    show_default=True,
    help="How many steps to compare.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=600,
    show_default=True,
    help="How many seconds the script may go without finishing a step.",
)
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
def verify(steps: int, timeout: float, command: Sequence[str]) -> None:
    """Check that a script resumes exactly, and say why if it does not.

    \b
        paceline verify -- python train.py --lr 0.1

    It runs the first steps several times in scratch folders: unbroken, with another number of
    workers, and interrupted. The run's own folder and sinks are left alone, and the script is
    ended before the code that follows its loop.
    """
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        exact = check(partial(launch, command, timeout), steps)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    if not exact:
        sys.exit(1)
