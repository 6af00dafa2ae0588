"""The commands that watch and steer a run. They need only its folder."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import click

from paceline.cli import report
from paceline.cli.options import PATH, key_values, run_argument, timeout_option
from paceline.store.control import Control
from paceline.store.extras import missing_extra


@click.command
@run_argument
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(run: Path, as_json: bool) -> None:
    """Show a run's status, step and latest metrics."""
    found = Control(run).status()
    print(report.as_json(found) if as_json else report.as_text(found))


@click.command
@run_argument
@timeout_option
def pause(run: Path, timeout: float) -> None:
    """Pause a live run after its current step."""
    print(f"paused at step {Control(run, timeout).pause()}")


@click.command
@run_argument
@timeout_option
def resume(run: Path, timeout: float) -> None:
    """Continue a paused run."""
    print(f"resumed at step {Control(run, timeout).resume()}")


@click.command
@run_argument
@timeout_option
def stop(run: Path, timeout: float) -> None:
    """Save a checkpoint and stop a live run. Start it again to resume."""
    print(f"stopped at step {Control(run, timeout).stop()}")


@click.command
@run_argument
@click.argument("name", required=False)
@timeout_option
def snapshot(run: Path, name: str | None, timeout: float) -> None:
    """Save a checkpoint of a live run that is never deleted automatically.

    Using a NAME again replaces its snapshot.
    """
    print(f"saved at step {Control(run, timeout).snapshot(name)}")


@click.command("set")
@run_argument
@click.argument("settings", nargs=-1, required=True, metavar="KEY=VALUE...")
@timeout_option
def set_(run: Path, settings: Sequence[str], timeout: float) -> None:
    """Change lr, lr_scale, weight_decay or a knob.

    lr=1e-3 overrides the learning rate, and lr=none removes the override. A run that is not
    live takes it from its newest checkpoint on.
    """
    control = Control(run, timeout)
    knobs = control.status().knobs
    values = key_values(settings, texts=[key for key in knobs if isinstance(knobs[key], str)])
    print(f"set {report.exact(values)} at step {control.set(**values)}")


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
@click.argument("folder", type=PATH)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), help="0 takes any free port.")
def ui(folder: Path, host: str, port: int | None) -> None:
    """Watch and steer a run, or a folder of runs, in a browser."""
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise RuntimeError(missing_extra("the dashboard", "ui"))
    from paceline.dashboard.server import PORT, serve

    serve(folder, host=host, port=PORT if port is None else port)


COMMANDS = (status, ui, set_, replan, pause, resume, snapshot, stop)
