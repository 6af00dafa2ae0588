"""`paceline debug`."""

import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from paceline.cli.options import run_argument, span
from paceline.cli.verify import ignore_option, timeout_option
from paceline.rerun.debug import investigation, wording
from paceline.rerun.debug.evidence import Original
from paceline.rerun.launch import Command, Failed
from paceline.store import debug_reports, provenance
from paceline.store.secrets import MASK
from paceline.store.text import printable


def _steps(_: click.Context, __: click.Parameter, text: str | None) -> range | None:
    if text is None:
        return None
    if not (steps := span(text)):
        raise click.BadParameter(f"{text!r} is not a step, or a rising range such as 400-420")
    return steps


@click.command
@run_argument
@click.option(
    "--step",
    "steps",
    callback=_steps,
    metavar="N[-M]",
    help="By default, the step that made the first NaN or infinity, or at which the run failed.",
)
@click.option("--pdb", is_flag=True, help="Stop in the script's loop at that step.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@ignore_option
@timeout_option
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
def debug(
    run: Path,
    steps: range | None,
    pdb: bool,
    as_json: bool,
    ignore: Sequence[str],
    timeout: float,
    command: Sequence[str],
) -> None:
    """Find the operation and the samples behind a NaN, an error or a spike in the loss.

    \b
        paceline debug runs/a -- python train.py --lr 0.1

    It runs the script from the last checkpoint before that step, in a scratch folder, and makes
    the step again with some samples replaced. The run may be live, and only RUN/debug is written.
    Files that the script writes elsewhere, or into a live run's folder, are the real ones.
    """
    original = Original(run, ignore)
    if (task := investigation.task_for(original, steps)) is None:
        _print(wording.healthy_report(original), as_json)
        return
    launch = Command(command, timeout) if command else _recorded(original, task["last"], timeout)
    try:
        rank = 0
        if not (pdb and steps):
            is_asked = steps is not None
            report = investigation.investigate(
                original, task, launch, launch.words, is_asked=is_asked
            )
            _print(report, as_json)
            task["first"] = task["last"] = report["step"] or 0
            rank = report["origin"]["rank"] if report["origin"] else 0
        if pdb:
            investigation.stop_in_debugger(original, task, launch, rank)
    except Failed as failed:
        text = printable(f"paceline: the script {failed.what}. {failed.advice}".strip())
        sys.exit(f"{text}\n{failed.tail()}")


def _print(report: debug_reports.Report, as_json: bool) -> None:
    print(
        json.dumps(debug_reports.strict(report)) if as_json else wording.as_text(report), flush=True
    )


def _recorded(run: Original, step: int, timeout: float) -> Command:
    """The command that made this step, if the user agrees: a folder never runs code unasked."""
    advice = f"give the command, as in: paceline debug {shlex.quote(str(run.path))} --"
    if (record := provenance.at(provenance.read(run.folder), step)) is None:
        raise ValueError(f"{run.path} has no record of its command; {advice} python train.py")
    words, folder = record["command"], record["folder"]
    if (ranks := record["hardware"]["ranks"]) > 1:
        script = shlex.join(word for word in words[1:] if word != "-u")
        raise ValueError(
            f"{run.path} ran on {ranks} ranks; {advice} torchrun --nproc-per-node {ranks} {script}"
        )
    shown = [f"The run was started in {folder} with:", f"  {shlex.join(words)}"]
    print(*map(printable, shown), sep="\n", file=sys.stderr)
    if any(MASK in word for word in words):
        raise ValueError(f"a secret in that was not recorded; {advice} COMMAND")
    print("Run that again? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ValueError(f"nothing was run; answer y, or {advice} COMMAND")
    return Command(words, timeout, folder)
