"""The commands that read a config. Each imports torch only when it is called."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from paceline.store.folder import Folder

ConfigFile = Annotated[Path, Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Changes, such as plan.epochs=6.")
]


def demo(
    overrides: Overrides = None,
    folder: Annotated[
        Path | None, Option("--dir", help="Keep the run here. By default nothing is written.")
    ] = None,
) -> None:
    """Train on handwritten digits, in seconds and with no download."""
    from paceline.cli.config import load
    from paceline.cli.demo import CONFIG
    from paceline.cli.job import training

    print("UCI handwritten digits (Alpaydin and Kaynak, CC BY 4.0), a fifth of them held out")
    latest = training.train(load(CONFIG, overrides or []), folder)
    if "val_accuracy" in latest:
        print(f"held-out accuracy: {latest['val_accuracy']:.1%}")


def train(
    config: ConfigFile,
    overrides: Overrides = None,
    folder: Annotated[
        Path | None, Option("--dir", help="The run's folder. By default, runs/NAME for NAME.yaml.")
    ] = None,
    rendezvous: Annotated[
        str | None,
        Option(metavar="URL", help="Where ranks meet, as file:///shared/x. By default, env://."),
    ] = None,
) -> None:
    """Train from a config. Run it again and it resumes."""
    from paceline.cli.config import load

    source = load(config, overrides or [])
    from paceline.cli.job import training

    beside = Folder(config.parent)
    if folder is None:
        is_saved = config == beside.config and beside.manifest.exists()
        folder = beside.path if is_saved else Path("runs", config.stem)
    training.train(source, folder, rendezvous)


def plan(config: ConfigFile, overrides: Overrides = None) -> None:
    """Check a config and print its plan, without training."""
    from paceline.cli.config import load

    source = load(config, overrides or [])
    from paceline.cli.job import training

    print(training.preview(source))


COMMANDS = (demo, train, plan)
