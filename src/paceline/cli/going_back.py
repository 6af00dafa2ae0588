"""The commands that take a run back, in its own folder or in a new one, and skip bad data."""

import re
from collections.abc import Sequence
from pathlib import Path

import click

from paceline.cli import report
from paceline.cli.options import PATH, run_argument, span, timeout_option
from paceline.store import branch
from paceline.store.control import Control

_new = click.argument("new", type=PATH)


class _Numbers(click.ParamType):  # type: ignore[type-arg]
    """As in `77`, `4100-4110` or `3,5,10-12`. A range includes both ends."""

    name = "N[-M][,...]"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> list[range]:
        if re.search(r"(^|[ ,-])\d{1,3},0\d\d\b", value):
            self.fail(f"{value!r} may be one number or two; write 4000, with no comma in it")
        found = []
        for part in re.split(r"[,\s]+", re.sub(r"\s*-\s*", "-", value.strip(" ,"))):
            if not (numbers := span(part)):
                self.fail(f"{part!r} is not a number, or a rising range such as 4100-4110")
            found.append(numbers)
        return found


@click.command
@run_argument
@click.option("--steps", type=_Numbers(), multiple=True, help="Steps that get other samples.")
@click.option("--samples", type=_Numbers(), multiple=True, help="Dataset indices to replace.")
@timeout_option
def skip(
    run: Path, steps: Sequence[list[range]], samples: Sequence[list[range]], timeout: float
) -> None:
    """Put other samples in the place of bad ones."""
    if not (steps or samples):
        raise click.UsageError("give --steps or --samples, as in --steps 4100-4110")
    listed, indices = ([part for given in option for part in given] for option in (steps, samples))
    at = Control(run, timeout).skip(listed, indices)
    print(f"skipping from step {at} on")
    if listed and (first := min(part.start for part in listed)) < at:
        print(
            report.command(
                f"step {first} is finished; to train it again", "rewind", run, "--step", first
            )
        )


@click.command
@run_argument
@click.option("--step", type=click.IntRange(min=0), help="By default, the newest checkpoint.")
@timeout_option
def rewind(run: Path, step: int | None, timeout: float) -> None:
    """Go back to the newest checkpoint at or before a step.

    Later checkpoints and metrics move to the run's folder `abandoned`. A run that is not live
    needs no checkpoint for --step 0.
    """
    print(f"rewound to step {Control(run, timeout).rewind(step)}")


@click.command
@run_argument
@_new
@click.option(
    "--step",
    type=click.IntRange(min=0),
    required=True,
    help="Use the newest checkpoint at or before this step.",
)
def fork(run: Path, new: Path, step: int) -> None:
    """Copy a run as it was at a step, to continue it with other settings."""
    print(report.branched(new, branch.fork(run, new, step)))


@click.command
@run_argument
@_new
def replay(run: Path, new: Path) -> None:
    """Create a run that repeats another from step 0, with its settings."""
    branch.replay(run, new)
    print(report.branched(new, 0))


COMMANDS = (rewind, skip, fork, replay)
