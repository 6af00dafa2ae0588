"""The commands that read a config. Each imports torch only when it is called."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paceline.cli import report
from paceline.cli.options import PATH, overrides_argument, rendezvous_option
from paceline.store.control import Control
from paceline.store.folder import Folder
from paceline.store.text import printable

if TYPE_CHECKING:
    from paceline.config.files import Source
    from paceline.config.objects.plans import Plans
    from paceline.run.run import Run

_config = click.argument("config", type=PATH)


@click.command
@overrides_argument
@click.option("--dir", "folder", type=PATH, help="Save the run here. By default, it is not saved.")
def demo(overrides: Sequence[str], folder: Path | None) -> None:
    """Train on handwritten digits, in seconds and with no download."""
    from paceline.cli.demo import CONFIG
    from paceline.config.files import load

    print("UCI handwritten digits (Alpaydin and Kaynak, CC BY 4.0)")
    latest = _train(load(CONFIG, overrides), folder)
    if "val_accuracy" in latest:
        print(f"held-out accuracy: {latest['val_accuracy']:.1%}")


@click.command
@_config
@overrides_argument
@click.option("--dir", "folder", type=PATH, help="The run's folder. runs/NAME for NAME.yaml.")
@rendezvous_option
@click.option("--restart", is_flag=True, help="Start anew. An old run is renamed to NAME.old-1.")
def train(
    config: Path,
    overrides: Sequence[str],
    folder: Path | None,
    rendezvous: str | None,
    restart: bool,
) -> None:
    """Train from a YAML config. Run it again and it resumes.

    KEY=VALUE overrides a config key, as in plan.epochs=6.
    """
    from paceline.config.files import load

    source = load(config, overrides)
    if folder is None:
        beside = Folder(config.parent)
        is_saved = config == beside.config and beside.manifest.exists()
        folder = beside.path if is_saved else Path("runs", config.stem)
    _train(source, folder, rendezvous, restart=restart)


@click.command
@_config
@overrides_argument
def plan(config: Path, overrides: Sequence[str]) -> None:
    """Check a config and print its plan, without training."""
    from paceline.config.files import load

    source = load(config, overrides)  # report invalid YAML before the slow import of torch
    from paceline.config.objects import training

    _print_plans(training.preview(source))


def _train(
    source: "Source", folder: Path | None, rendezvous: str | None = None, *, restart: bool = False
) -> dict[str, Any]:
    """Train and print a summary. Return the latest value of each metric, on rank 0."""
    from paceline.config.objects import training

    run = training.train(source, folder, rendezvous, partial(_on_start, source), restart=restart)
    if run is None:
        return {}
    if folder is None:
        return {name: value for row in run.history() for name, value in row.items()}
    latest = Control(folder).status().metrics
    print(
        f"{printable(str(folder))} is {run.status} at step {run.next_step}: {report.pairs(latest)}"
    )
    return latest


def _on_start(source: "Source", run: "Run", plans: "Plans") -> None:
    """Print the plan and save the config. If the run has already ended, only compare configs."""
    from paceline.config import saved

    if run.status == "running":
        _print_plans(plans)
    if run.path is None:
        return
    path = Folder(run.path).config
    if run.next_step and (changed := saved.changes(source, path)):
        effect = f"from step {run.next_step} on"
        if run.status != "running":
            effect = (
                f"but the run is {run.status}; to train with it, use --restart or another --dir"
            )
        text = f"the config differs from the run's own in {', '.join(changed)}, {effect}"
        print(f"paceline: {printable(text)}", file=sys.stderr)
    if run.status == "running":
        saved.save(source, path, run.next_step)


def _print_plans(plans: "Plans") -> None:
    print(*map(printable, str(plans).split("\n")), sep="\n", flush=True)


COMMANDS = (demo, train, plan)
