"""From a folder of runs to a result: `paceline compare` and `paceline test`."""

import json
import re
import sys
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paceline.cli import report
from paceline.cli.options import PATH, overrides_argument, rendezvous_option, run_argument
from paceline.config.mistakes import suggestion
from paceline.store import configs
from paceline.store.control import Control
from paceline.store.finding import runs_in
from paceline.store.folder import Folder
from paceline.store.restarting import is_moved_aside
from paceline.store.text import printable

if TYPE_CHECKING:
    from paceline.store.comparing import Result

_FIELDS = ("name", "status", "best", "step", "config", "path")
_HIGHER_IS_BETTER = re.compile(
    r"(^|[\W_])(acc(uracy)?|f1|auc|auroc|precision|recall|m?iou|dice|bleu|rouge|psnr|reward)"
    r"([\W_\d]|$)",
    re.IGNORECASE,
)


@click.command
@click.argument("folders", nargs=-1, required=True, type=PATH, metavar="FOLDER...")
@click.option("--by", "metric", default="val_loss", show_default=True, help="The metric.")
@click.option("--max", "highest", is_flag=True, help="The highest value is best, as for accuracy.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def compare(folders: Sequence[Path], metric: str, highest: bool, as_json: bool) -> None:
    """Rank runs by their best value of a metric, with the config keys that differ.

    Each FOLDER is a run, or a folder of runs.
    """
    from paceline.store.comparing import ranked  # here, so that other commands need no NumPy

    results = ranked(_runs_in(folders), metric, highest=highest)
    for each in results:
        if each.error:
            _say(f"{each.name} cannot be read: {each.error}")
    if metric not in (logged := dict.fromkeys(chain(*(each.logged for each in results)))):
        hint = suggestion(metric, logged) if logged else "nothing is logged yet"
        raise ValueError(f"no run has logged {metric!r}, so give another with --by; {hint}")
    if not highest and _HIGHER_IS_BETTER.search(metric) and "loss" not in metric.lower():
        _say(f"the lowest {metric} comes first; add --max if higher is better")
    if as_json:
        print(report.strict_json([{key: getattr(r, key) for key in _FIELDS} for r in results]))
    else:
        print(_table(results, f"best {metric}"))


def _runs_in(folders: Sequence[Path]) -> list[Path]:
    """Each once. A run that a restart has moved aside counts only if it is named itself."""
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
    return list(found.values())


def _table(results: Sequence["Result"], title: str) -> str:
    keys = list(dict.fromkeys(chain(*(each.config for each in results))))
    rows = [["name", "status", title, "step", *keys]]
    for each in results:
        best = ["-", "-"] if each.best is None else [f"{each.best:.6g}", str(each.step)]
        values = [_cell(each.config[key]) if key in each.config else "-" for key in keys]
        rows.append([each.name, each.status, *best, *values])
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cell(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 50 else f"{text[:20]}...{text[-27:]}"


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
