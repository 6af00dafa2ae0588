"""The commands that need only a run's folder."""

import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from paceline.cli import report
from paceline.store import branch
from paceline.store.control import Control
from paceline.store.files import replacing
from paceline.store.folder import Folder

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
NewFolder = Annotated[Path, Argument(metavar="NEW", help="The folder to make.")]
Timeout = Annotated[
    float, Option(min=0, metavar="SECONDS", help="How long to wait for the step in hand to end.")
]


def status(
    folder: RunFolder,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say how a run stands: running, paused, ended or dead."""
    found = Control(folder).status()
    print(report.as_json(found) if as_json else report.as_text(found))


def pause(folder: RunFolder, timeout: Timeout = 60) -> None:
    """Hold a live run when its step is finished."""
    print(f"paused at step {Control(folder, timeout).pause()}")


def resume(folder: RunFolder, timeout: Timeout = 60) -> None:
    """Let a paused run go on."""
    print(f"resumed at step {Control(folder, timeout).resume()}")


def stop(folder: RunFolder, timeout: Timeout = 60) -> None:
    """Save and end a live run. Started again, it goes on."""
    print(f"stopped at step {Control(folder, timeout).stop()}")


def snapshot(
    folder: RunFolder,
    name: Annotated[str | None, Argument(help="Using a name again replaces it.")] = None,
    timeout: Timeout = 60,
) -> None:
    """Save a checkpoint of a live run that is never pruned."""
    print(f"saved at step {Control(folder, timeout).snapshot(name)}")


def set_(
    folder: RunFolder,
    settings: Annotated[
        list[str], Argument(metavar="KEY=VALUE...", help="As lr=1e-3. lr=none lifts it.")
    ],
    timeout: Timeout = 60,
) -> None:
    """Change lr, lr_scale, weight_decay or a knob of a live run."""
    control = Control(folder, timeout)
    knobs = control.status().knobs
    values = {}
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not (key and equals):
            raise BadParameter(f"{setting!r} is not KEY=VALUE; write it like lr=1e-3")
        if key in values:
            raise BadParameter(f"{key!r} is given twice")
        values[key] = _value(text, is_text=isinstance(knobs.get(key), str))
    print(f"set {report.pairs(values)} at step {control.set(**values)}")


def _value(text: str, *, is_text: bool) -> Any:
    """What was typed, as the run needs it. The run is the judge of whether it makes sense."""
    if text.lower() in ("none", "null"):
        return None
    if is_text:
        return text
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def fork(
    folder: RunFolder,
    new: NewFolder,
    step: Annotated[int, Option(min=0, help="The step from which the two may differ.")],
) -> None:
    """Copy a run as it was at a step, to go on another way."""
    start = branch.fork(folder, new, step)
    print(report.branched(new, start, has_config=Folder.at(new).config.exists()))


def replay(folder: RunFolder, new: NewFolder) -> None:
    """Make a run that starts afresh and repeats another's settings."""
    branch.replay(folder, new)
    print(report.branched(new, 0, has_config=Folder.at(new).config.exists()))


def export(
    folder: RunFolder,
    output: Annotated[
        Path | None, Option("--output", "-o", dir_okay=False, help="By default, standard output.")
    ] = None,
) -> None:
    """Write the metrics of any run, live or dead, as CSV."""
    if output is None:
        Control(folder).export(sys.stdout)
        return
    with replacing(output) as file:
        Control(folder).export(file)


def ui(
    folder: Annotated[
        Path, Argument(exists=True, file_okay=False, help="A run, or a folder of runs.")
    ],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8765,
) -> None:
    """Watch and steer runs in a browser."""
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise RuntimeError("the dashboard needs an extra: pip install 'paceline[ui]'")
    from paceline.dashboard.server import serve

    serve(folder, host=host, port=port)


COMMANDS = (status, pause, resume, stop, snapshot, set_, fork, replay, export, ui)
