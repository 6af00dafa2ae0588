"""Ranking runs by a metric, and averaging them over folds and seeds.

Only `read` touches a folder, so the dashboard can rank and group what it has already read.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from paceline.store import configs
from paceline.store.configs import Config
from paceline.store.control import Control, Status
from paceline.store.folder import Folder
from paceline.store.secrets import masked
from paceline.store.text import natural

_MOST_NAMED = 5  # missing runs of one group


@dataclass(frozen=True)
class Result:
    """One run. `best` and `step` are None if it has no value of the metric."""

    name: str
    status: str
    config: Config
    best: float | None = None
    step: int | None = None
    complete: bool = False  # see `is_complete`
    plan: Mapping[str, Any] | None = None  # its fingerprint, from run.json
    not_finite_since: int | None = None


@dataclass(frozen=True)
class Group:
    """The runs whose configs differ only in the keys that are averaged over."""

    config: Config  # flat, with only the keys in which the groups differ
    runs: list[Result]  # those that count: complete, with a value, and one for each fold and seed
    left_out: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # a sentence for each thing that is amiss

    @property
    def n(self) -> int:
        return len(self.runs)

    @property
    def mean(self) -> float | None:
        return mean_and_std([run.best for run in self.runs])[0]

    @property
    def std(self) -> float | None:
        return mean_and_std([run.best for run in self.runs])[1]


def read(path: Path, name: str) -> Result:
    """A run, with no value yet."""
    control = Control(path)
    status, plan = control.status(), Folder.at(path).read_manifest()["plan"]
    config = masked(control.config())
    complete, since = is_complete(status), status.not_finite_since
    return Result(name, status.status, config, complete=complete, plan=plan, not_finite_since=since)


def is_complete(status: Status) -> bool:
    """Whether its plan, a rule or its own loop has ended it, so that it would not resume."""
    resumes = str(status.reason).startswith(("from outside", "rewound"))
    return status.status == "finished" or (status.status == "stopped" and not resumes)


def default_metric(names: Iterable[str]) -> str | None:
    """The validation loss, or else the first validation metric, or else the training loss."""
    names = list(names)
    validated = [name for name in names if name.startswith(("val", "eval"))]
    usual = ["val_loss", "val/loss", "eval_loss", "eval/loss", *validated, "loss"]
    return next((name for name in usual if name in names), None)


def best(steps: Any, values: Any, highest: bool) -> tuple[float, int] | None:
    """The best value and the first step that has it. As in KeepBest, only NaN does not count."""
    if np.isnan(values).all():
        return None
    value = float(np.nanmax(values) if highest else np.nanmin(values))
    return value, int(steps[np.argmax(values == value)])


def ranked(results: Iterable[Result], highest: bool) -> list[Result]:
    """Best first, and those without a value last."""
    return sorted(results, key=lambda each: (_rank(each.best, highest), natural(each.name)))


def mean_and_std(values: Sequence[Any]) -> tuple[float | None, float | None]:
    """The standard deviation is a sample's, so it takes two values."""
    with np.errstate(invalid="ignore"):  # an infinite value has no deviation
        mean = float(np.mean(values)) if len(values) else None
        return mean, float(np.std(values, ddof=1)) if len(values) > 1 else None


def grouped(results: Sequence[Result], over: Sequence[str], highest: bool) -> list[Group]:
    """A group for each config that differs in other keys than `over`, with the best mean first.

    A key also stands for those below it, as "data.folds" for "data.folds.random_state".
    """
    results = sorted(results, key=lambda run: natural(run.name))
    flats = {run.name: configs.flat(run.config) for run in results}
    keys = _keys_under(over, dict.fromkeys(key for flat in flats.values() for key in flat))
    cells = {name: _Cell.of(flat, keys) for name, flat in flats.items()}
    rests = {
        name: {key: value for key, value in flat.items() if key not in keys and value is not None}
        for name, flat in flats.items()
    }
    members: dict[str, list[Result]] = defaultdict(list)
    for run in results:
        members[_identity(rests[run.name]) if run.config else ""].append(run)
    unknown = members.pop("", [])
    expected = _expected([cells[run.name] for run in results if run.config])
    own = configs.differing([rests[runs[0].name] for runs in members.values()])
    groups = [
        _group(config, runs, cells, expected)
        for config, runs in zip(own, members.values(), strict=True)
    ]
    if unknown:
        notes = [f"{run.name} has no config, and is left out" for run in unknown]
        groups.append(Group({}, [], unknown, notes))
    return sorted(groups, key=lambda group: _rank(group.mean, highest))


class _Cell(tuple[tuple[str, str], ...]):
    """Which fold and seed a run is: each key that is averaged over, with its value as text."""

    @classmethod
    def of(cls, flat: Config, keys: Sequence[str]) -> "_Cell":
        return cls((key, _identity(flat[key]) if key in flat else "unset") for key in keys)

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self)


def _group(
    config: Config, runs: list[Result], cells: Mapping[str, _Cell], expected: list[_Cell]
) -> Group:
    counted: dict[_Cell, Result] = {}
    left_out, notes = [], []
    for run in runs:
        cell = cells[run.name]
        if not run.complete:
            why = f"is unfinished ({run.status})"
        elif run.best is None:
            why = "has no value of the metric"
        elif cell in counted:
            why = f"repeats {counted[cell].name} ({cell})"
        else:
            counted[cell] = run
            if (since := run.not_finite_since) is not None:
                notes.append(f"{run.name} counts, but its weights are not finite from step {since}")
            continue
        left_out.append(run)
        notes.append(f"{run.name} {why}, and is left out")
    present = {cells[run.name] for run in runs}
    if missing := [str(cell) for cell in expected if cell not in present]:
        row = " ".join(f"{key}={_identity(value)}" for key, value in config.items())
        more = f" and {len(missing) - _MOST_NAMED} more" * (len(missing) > _MOST_NAMED)
        notes.append(f"missing{row and f' for {row}'}: {', '.join(missing[:_MOST_NAMED])}{more}")
    return Group(config, list(counted.values()), left_out, [*notes, *_shared_seeds(counted)])


def _shared_seeds(counted: Mapping[_Cell, Result]) -> Iterator[str]:
    """A script that keeps its seed from the plan gets one order and one dropout for all seeds."""
    alike: dict[str, list[Result]] = defaultdict(list)
    for cell, run in counted.items():
        # A script may cut its folds from the data itself, which the plan does not show.
        folds = [pair for pair in cell if "fold" in pair[0].lower() or "split" in pair[0].lower()]
        if run.plan:
            alike[_identity([run.plan, folds])].append(run)
    for first, *others in alike.values():
        if others and first.plan:
            yield (
                f"{', '.join(run.name for run in (first, *others))} share a fold and the plan's "
                f"seed ({first.plan['seed']}), so their sample order and dropout are the same, and "
                "the spread may be too small; give each seed to Plan(seed=)"
            )


def _keys_under(over: Sequence[str], known: Mapping[str, None]) -> list[str]:
    keys = []
    for name in over:
        if not (found := [key for key in known if f"{key}.".startswith(f"{name}.")]):
            ends = [key for key in known if key.endswith(f".{name}")]
            close = ends or get_close_matches(name, known)
            hint = f"did you mean {close[0]!r}?" if close else "record it with Run(config=)"
            raise ValueError(f"no run has {name!r} in its config; {hint}")
        keys += found
    return list(dict.fromkeys(keys))


def _expected(cells: list[_Cell]) -> list[_Cell]:
    """Every fold with every seed, unless most of these are absent, as where each has its own."""
    seen = list(dict.fromkeys(cells))
    values = [list(dict.fromkeys(column)) for column in zip(*seen, strict=True)]
    is_grid = 2 * len(seen) > math.prod(map(len, values))
    return [_Cell(cell) for cell in product(*values)] if is_grid else seen


def _identity(value: Any) -> str:
    """Text that is equal for equal values, such as 1 and 1.0."""
    whole = isinstance(value, float) and value.is_integer()
    if isinstance(value, dict):
        value = {key: _identity(each) for key, each in value.items()}
    return json.dumps(int(value) if whole else value, sort_keys=True, ensure_ascii=False)


def _rank(value: float | None, highest: bool) -> tuple[bool, float]:
    if value is None or math.isnan(value):
        return True, 0.0
    return False, -value if highest else value
