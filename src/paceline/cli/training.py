"""The commands that read a config. Each imports torch only when it is called."""

from collections.abc import Sequence
from pathlib import Path

import click

from paceline.store.folder import Folder

_PATH = click.Path(path_type=Path)
_config = click.argument("config", type=_PATH)
_overrides = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")


@click.command
@_overrides
@click.option("--dir", "folder", type=_PATH, help="Keep the run here. By default, nowhere.")
def demo(overrides: Sequence[str], folder: Path | None) -> None:
    """Train on handwritten digits, in seconds and with no download."""
    from paceline.cli.config import load
    from paceline.cli.demo import CONFIG
    from paceline.cli.job import training

    print("UCI handwritten digits (Alpaydin and Kaynak, CC BY 4.0)")
    latest = training.train(load(CONFIG, overrides), folder)
    if "val_accuracy" in latest:
        print(f"held-out accuracy: {latest['val_accuracy']:.1%}")


@click.command
@_config
@_overrides
@click.option("--dir", "folder", type=_PATH, help="The run's folder. runs/NAME for NAME.yaml.")
@click.option("--rendezvous", metavar="URL", help="Where ranks meet. By default, env://.")
def train(
    config: Path, overrides: Sequence[str], folder: Path | None, rendezvous: str | None
) -> None:
    """Train from a YAML config. Run it again and it resumes.

    KEY=VALUE changes the config, as in plan.epochs=6.
    """
    from paceline.cli.config import load

    source = load(config, overrides)  # broken YAML is told before the wait for torch
    from paceline.cli.job import training

    if folder is None:
        beside = Folder(config.parent)
        is_saved = config == beside.config and beside.manifest.exists()
        folder = beside.path if is_saved else Path("runs", config.stem)
    training.train(source, folder, rendezvous)


@click.command
@_config
@_overrides
def plan(config: Path, overrides: Sequence[str]) -> None:
    """Check a config and print its plan, without training."""
    from paceline.cli.config import load

    source = load(config, overrides)
    from paceline.cli.job import training

    print(training.preview(source))


COMMANDS = (demo, train, plan)
