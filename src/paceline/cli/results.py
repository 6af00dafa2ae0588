"""From a folder of runs to a result: `paceline compare` and `paceline test`."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paceline.cli import report, tables
from paceline.cli.options import PATH, overrides_argument, rendezvous_option, run_argument
from paceline.config.mistakes import suggestion
from paceline.store import configs
from paceline.store.control import Control
from paceline.store.direction import higher_is_better
from paceline.store.finding import runs_in
from paceline.store.folder import Folder
from paceline.store.restarting import is_moved_aside
from paceline.store.text import printable

if TYPE_CHECKING:
    from paceline.store.comparing import Group, Result

_folders = click.argument("folders", nargs=-1, required=True, type=PATH, metavar="FOLDER...")
_mean_over = click.option(
    "--mean-over",
    "over",
    metavar="KEY,...",
    callback=lambda _, __, text: [key.strip() for key in (text or "").split(",") if key.strip()],
    help="Average the runs whose configs differ only in these keys, as data.fold,plan.seed.",
)


@click.command
@_folders
@click.option("--by", "metric", help="The metric. By default, val_loss.")
@click.option(
    "--max/--min", "highest", default=None, help="Which value is best. By default, the name says."
)
@_mean_over
@click.option("--plot", type=PATH, metavar="FILE", help="Draw each row's curve, as .png or .pdf.")
@tables.format_options
def compare(
    folders: Sequence[Path],
    metric: str | None,
    highest: bool | None,
    over: Sequence[str],
    plot: Path | None,
    form: str,
) -> None:
    """Rank runs by their best value of a metric, with the config keys that differ.

    Each FOLDER is a run, or a folder of runs.
    """
    from paceline.cli import plots  # here, so that other commands need no NumPy
    from paceline.store import comparing

    paths = _runs_in(folders)
    runs = [_read(path, name) for name, path in paths.items()]
    logged = dict.fromkeys(name for _, names in runs for name in names)
    metric = metric or comparing.default_metric(logged) or "val_loss"
    if metric not in logged:
        hint = suggestion(metric, logged) if logged else "nothing is logged yet"
        raise ValueError(f"no run has logged {metric!r}, so give another with --by; {hint}")
    if highest is None and (highest := higher_is_better(metric)) is None:
        raise ValueError(f"the name {metric!r} does not say which is best; add --max or --min")

    results, curves = [], {}
    for run, names in runs:
        if metric in names:  # read again, so that only one run's other columns are ever in memory
            curve = curves[run.name] = Control(paths[run.name]).columns()[metric]
            value, step = comparing.best(*curve, highest) or (None, None)
            run = replace(run, best=value, step=step)
        results.append(run)

    rows: list[dict[str, Any]]
    if over:
        groups = _groups(results, over, highest)
        rows = [_row(group, {"mean": group.mean, "std": group.std}) for group in groups]
        lines = [(tables.label(group.config), group.runs) for group in groups]
        titles = {"mean": f"mean best {metric}"}
    else:
        results = comparing.ranked(results, highest)
        rows = [
            dict(name=r.name, status=r.status, best=r.best, step=r.step, config=config)
            | {"path": str(paths[r.name])}
            for r, config in zip(results, _differing(results), strict=True)
        ]
        lines = [(run.name, [run]) for run in results]
        titles = {"best": f"best {metric}"}
    tables.show(rows, form, titles)
    if plot is not None:
        drawn = [(name, [curves[r.name] for r in rs if r.name in curves]) for name, rs in lines]
        plots.save(plot, metric, drawn)


def _read(path: Path, name: str) -> tuple["Result", list[str]]:
    """A run, and the names of its metrics."""
    from paceline.store import comparing

    try:
        return comparing.read(path, name), list(Control(path).columns())
    except (OSError, ValueError) as error:
        _say(f"{name} cannot be read: {error}")
        return comparing.Result(name, "unreadable", {}), []


def _differing(results: Sequence["Result"]) -> list[configs.Config]:
    return configs.differing([run.config for run in results])


def _groups(results: Sequence["Result"], over: Sequence[str], highest: bool) -> list["Group"]:
    from paceline.store.comparing import grouped

    groups = grouped(results, over, highest)
    for note in (note for group in groups for note in group.notes):
        _say(note)
    return [group for group in groups if any(r.config for r in group.runs + group.left_out)]


def _row(group: "Group", scores: dict[str, Any]) -> dict[str, Any]:
    runs = [run.name for run in group.runs]
    return {"config": group.config, **scores, "n": group.n, "runs": runs, "notes": group.notes}


def _runs_in(folders: Sequence[Path]) -> dict[str, Path]:
    """By name. A run that a restart has moved aside counts only if it is named itself."""
    found: dict[Path, Path] = {}
    aside = set()
    for folder in folders:
        if not (runs := list(runs_in(folder))) and not folder.is_file():  # as from runs/*
            raise FileNotFoundError(f"there is no run in {folder}")
        for path in runs:
            if path != folder and is_moved_aside(path):
                aside.add(path.resolve())
            else:
                found.setdefault(path.resolve(), path)
    if left_out := sorted(aside - found.keys()):
        more = f" and {len(left_out) - 1} more" * (len(left_out) > 1)
        _say(f"left out {left_out[0].name}{more}, from before a restart; name one to include it")
    if not found:
        raise FileNotFoundError(f"there is no run in {folders[0]}")
    absolute = [os.path.abspath(path) for path in found.values()]
    root = os.path.commonpath([os.path.dirname(path) for path in absolute])
    names = [Path(path).relative_to(root).as_posix() for path in absolute]
    return dict(zip(names, found.values(), strict=True))


@click.command
@run_argument
@overrides_argument
@click.option(
    "--at",
    metavar="NAME|STEP",
    help="A snapshot, a step, or last. By default, best if there is one, and otherwise last.",
)
@click.option(
    "--predictions", type=PATH, metavar="FILE", help="Write the outputs to a .csv or .pt file."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@rendezvous_option
def test(
    run: Path,
    overrides: Sequence[str],
    at: str | None,
    predictions: Path | None,
    as_json: bool,
    rendezvous: str | None,
) -> None:
    """Score a run's model on the data.test of its config. The run's folder is only read.

    KEY=VALUE overrides a config key, as in run.device=cpu.
    """
    from paceline.config.files import load

    names = [each.name for each in Control(run).checkpoints()]
    if not configs.saved_by_train(folder := Folder(run)):
        raise ValueError(
            f"{run} was not made by `paceline train`, so its model and data are unknown; in your "
            'script, call paceline.load(path, state, at="best") and run.evaluate or run.predict'
        )
    source = load(folder.config, overrides)
    from paceline.config.objects import testing

    if at is None and "best" not in names and names:
        _say("the run has no snapshot named best, as KeepBest takes, so its last model is tested")
    chosen: str | int | None = at or ("best" if "best" in names else None)
    if at is not None and at not in names:
        chosen = int(at) if at.isdecimal() else None if at == "last" else at
    if (result := testing.test(source, run, chosen, predictions, rendezvous, _say)) is None:
        return
    step, scores = result
    name = chosen if isinstance(chosen, str) else None
    if as_json:
        print(report.strict_json({"at": name, "step": step, **scores}))
    else:
        where = f"{run} at step {step}" + (f" ({name})" if name else "")
        print(f"{printable(where)}: {report.pairs(scores)}")


def _say(text: str) -> None:
    print(f"paceline: {printable(text)}", file=sys.stderr)


COMMANDS = (compare, test)
