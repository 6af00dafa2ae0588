"""The commands that change a run's plan, or take it back to a checkpoint."""

import re
from collections.abc import Sequence
from pathlib import Path

import click

from paceline.cli import report
from paceline.cli.options import key_values, run_argument, timeout_option
from paceline.store.control import Control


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
            match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part)
            if not match or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
                self.fail(f"{part!r} is not a number, or a rising range such as 4100-4110")
            found.append(numbers)
        return found


@click.command
@run_argument
@click.argument("changes", nargs=-1, required=True, metavar="KEY=VALUE...")
@timeout_option
def replan(run: Path, changes: Sequence[str], timeout: float) -> None:
    """Change batch_size, weights, epochs, steps or samples.

    The change holds from the next step on or, in a run that is not live, from its newest
    checkpoint. epochs, steps and samples replace all earlier bounds. weights.code=0.3 changes the
    weight of one source of a Mix, and leaves the others.
    """
    control = Control(run, timeout)
    values = {
        k: int(v) if isinstance(v, float) and v.is_integer() else v
        for k, v in key_values(changes).items()
    }
    step, total = control.replan(**values), control.status().total_steps
    print(
        f"changed {report.pairs(values)} at step {step}"
        + f"; the plan has {total} steps" * bool(total)
    )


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


COMMANDS = (replan, skip, rewind)
