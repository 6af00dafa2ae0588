"""From a folder of runs to a result: `paceline compare` and `paceline test`."""

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paceline.cli import report, tables
from paceline.cli.options import PATH, rendezvous_option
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

_UNUSED_DATA = {"test": ("data.train", "data.validation"), "validation": ("data.test",)}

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
    form: str | None,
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
@click.argument("arguments", nargs=-1, required=True, metavar="FOLDER... [KEY=VALUE]...")
@click.option(
    "--at",
    metavar="NAME|STEP",
    help="A snapshot, a step, or last. By default, best if there is one, and otherwise last.",
)
@click.option(
    "--on",
    type=click.Choice(["test", "validation"]),
    default="test",
    help="The data to score. With folds, the predictions on validation are out of fold.",
)
@_mean_over
@click.option(
    "--predictions", type=PATH, metavar="FILE", help="Write the outputs to a .csv or .pt file."
)
@tables.format_options
@rendezvous_option
def test(
    arguments: Sequence[str],
    at: str | None,
    on: str,
    over: Sequence[str],
    predictions: Path | None,
    form: str | None,
    rendezvous: str | None,
) -> None:
    """Score each run's model on the data.test of its config. The runs' folders are only read.

    Each FOLDER is a run, or a folder of runs. KEY=VALUE overrides a config key, as in
    run.device=cpu.
    """
    from paceline.config.files import load

    overrides = [each for each in arguments if "=" in each and not os.path.exists(each)]
    if not (folders := [Path(each) for each in arguments if each not in overrides]):
        raise click.UsageError("name a run, or a folder of runs")
    if predictions is not None:
        _check_output(predictions)
    is_one = len(folders) == 1 and Folder(folders[0]).manifest.exists() and not over
    paths = {str(folders[0]): folders[0]} if is_one else _runs_in(folders)
    runs = [replace(_read(path, name)[0], best=0.0) for name, path in paths.items()]
    if over:  # what would be left out of a mean need not be tested
        groups = _groups(runs, over, highest=False)
        runs = [run for group in groups for run in group.runs]
    elif not is_one:
        runs = [run for run in runs if _has_checkpoint(run, paths[run.name])]
    if not runs:
        raise ValueError("no run can be tested")
    chosen = _checkpoints(at, {run.name: paths[run.name] for run in runs}, on)
    unused = "run.mirror", "run.sinks", *_UNUSED_DATA[on]
    sources = {run.name: load(Folder(paths[run.name]).config, overrides, unused) for run in runs}

    from paceline.config.objects import predictions as outputs
    from paceline.config.objects.testing import Tester

    with ExitStack() as stack:
        tester = Tester(stack, on, predictions is not None, rendezvous)
        tested = {name: tester.test(sources[name], paths[name], chosen[name]) for name in sources}
    if tester.launch.rank:
        return

    differing = dict(zip(tested, _differing(runs), strict=True))
    metrics = dict.fromkeys(metric for each in tested.values() for metric in each.scores)
    rows = {
        name: {"at": chosen[name] if isinstance(chosen[name], str) else None, "step": each.step}
        | {metric: each.scores.get(metric) for metric in metrics}
        for name, each in tested.items()
    }
    if over:
        means = [_row(group, _means(group, rows, metrics)) for group in groups]
        tables.show(means, form, {})
    elif not is_one or form in ("csv", "markdown"):
        listed = [
            dict(name=r.name, status=r.status, **rows[r.name], config=differing[r.name])
            for r in runs
        ]
        tables.show(listed, form, {})
    elif form == "json":
        print(report.strict_json(*rows.values()))
    else:
        ((name, row),) = rows.items()
        where = f"{name} at step {row['step']}" + (f" ({row['at']})" if row["at"] else "")
        print(f"{printable(where)}: {report.pairs(tested[name].scores)}")

    if predictions is not None:
        parts = [({"run": n, **differing[n]}, each.predictions) for n, each in tested.items()]
        outputs.write(parts[0][1] if is_one else outputs.joined(parts), predictions)


def _check_output(path: Path) -> None:
    """Refuse before the work, and not after it."""
    if path.suffix.lower() not in (".csv", ".pt"):
        raise ValueError(f"--predictions is {path}; its name must end in .csv or .pt")
    if not path.parent.is_dir():
        raise ValueError(f"--predictions is {path}, but there is no folder {path.parent}")


def _has_checkpoint(run: "Result", path: Path) -> bool:
    if run.status != "unreadable" and Control(path).checkpoints():
        return True
    _say(f"{run.name} has no checkpoint to test, and is left out")
    return False


def _checkpoints(at: str | None, paths: dict[str, Path], on: str) -> dict[str, str | int | None]:
    """Which one to load from each run. None is the last."""
    chosen: dict[str, str | int | None] = {}
    for name, path in paths.items():
        saved = [each.name for each in Control(path).checkpoints()]
        if not configs.saved_by_train(Folder(path)):
            raise ValueError(
                f"{path} was not made by `paceline train`, so its model and data are unknown; in "
                'your script, call paceline.load(path, state, at="best") and run.evaluate'
            )
        chosen[name] = at or ("best" if "best" in saved else None)
        if at is not None and at not in saved:
            chosen[name] = int(at) if at.isdecimal() else None if at == "last" else at
    if at is None and (last := [name for name in chosen if chosen[name] is None]):
        who = last[0] if len(last) == 1 else f"each of {len(last)} runs"
        _say(f"{who} has no snapshot named best, as KeepBest takes, so its last model is tested")
    if at is None and on == "validation" and "best" in chosen.values():
        _say("best may have been chosen on this very data, which flatters it; --at last is not")
    return chosen


def _means(group: "Group", rows: dict[str, Any], metrics: Iterable[str]) -> dict[str, Any]:
    """The "mean" and "std" of each metric."""
    from paceline.store.comparing import mean_and_std

    means, stds = {}, {}
    for metric in metrics:
        values = [value for run in group.runs if (value := rows[run.name][metric]) is not None]
        means[metric], stds[metric] = mean_and_std(values)
    return {"mean": means, "std": stds}


def _say(text: str) -> None:
    print(f"paceline: {printable(text)}", file=sys.stderr)


COMMANDS = (compare, test)
