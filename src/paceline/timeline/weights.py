"""The weights of a mixture's sources: as given, as changed by `replan`, and as shares."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from paceline.timeline.checks import integer, real
from paceline.timeline.segments import ByStep
from paceline.timeline.timeline import Timeline

# Each weight is a key of its own in a change, such as "weights.code". So whatever merges or
# supersedes changes key by key leaves the other weights alone.
PREFIX = "weights."

Tables = Mapping[str, ByStep]  # the weights of one Mix, by the path of each source


def checked(name: str, value: Any) -> float:
    """`value` as the weight of this source."""
    weight = real(f"the weight of {name!r}", value)
    if not 0 <= weight < 1e300:
        raise ValueError(f"the weight of {name!r} is {value}; it must be finite and not negative")
    return weight


def as_change(given: Any, prefix: str = PREFIX) -> dict[str, Any]:
    """`replan`'s weights as plain data, with a key for each source."""
    if isinstance(given, dict) and isinstance(given.get("by_step"), list):
        given = table_of(given)
    if isinstance(given, ByStep) and all(isinstance(row, Mapping) for row in given.values):
        given = by_name(given)
    name = prefix.removeprefix(PREFIX)[:-1]
    if isinstance(given, Mapping):
        parts = (as_change(value, f"{prefix}{key}.") for key, value in given.items())
        return {key: value for part in parts for key, value in part.items()}
    if not name:
        raise TypeError(
            f"weights is {given!r}; name each source, as in weights={{'code': 0.3}}, or "
            "weights.code=0.3 on the command line"
        )
    if isinstance(given, ByStep):
        table = ByStep(given.steps, tuple(checked(name, value) for value in given.values))
        return {PREFIX + name: table._as_data()}
    return {PREFIX + name: checked(name, given)}


def table_of(data: Any) -> ByStep:
    """One weight by step, from its plain data."""
    if isinstance(data, ByStep):
        return data
    steps, values = zip(*(data["by_step"] if isinstance(data, dict) else [(0, data)]), strict=True)
    # A long table comes back from its file as an array of floats.
    steps = tuple(integer("a step in by_step", int(step), least=0) for step in steps)
    return ByStep(steps, values)


def by_name(rows: ByStep) -> dict[str, ByStep]:
    """From a dict for each step, a table for each name."""
    names = rows.values[0].keys()
    for step, row in zip(rows.steps, rows.values, strict=True):
        if row.keys() != names:
            raise ValueError(
                f"the weights from step {step} are for {list(row)}, and those from step 0 for "
                f"{list(names)}; name the same sources each time, with 0 for one that is left out"
            )
    return {name: ByStep(rows.steps, tuple(row[name] for row in rows.values)) for name in names}


def in_force(tables: Tables, timeline: Timeline, step: int) -> tuple[dict[str, float], int]:
    """The weights at a step, after the timeline's changes, and a step before which they hold."""
    settings, until = timeline.settings_at(step)
    weights = {}
    for path, table in tables.items():
        weights[path], end = settings.weights.get(path, table).at(step)
        until = min(until, end)
    return weights, until


def shares_from(
    tables: Tables, timeline: Timeline, step: int, stop: int
) -> Iterator[tuple[int, dict[str, float]]]:
    """The shares at `step`, and at each step before `stop` at which they may change."""
    while step < stop:
        weights, until = in_force(tables, timeline, step)
        if not (total := math.fsum(weights.values())):
            raise ValueError(
                f"from step {step}, the weights of {listed(weights)} would all be 0; "
                "at least one must be above 0"
            )
        yield step, {path: float(weight) / total for path, weight in weights.items()}
        step = until


def resolved(name: str, paths: Iterable[str]) -> str:
    """The path of the source that is meant. The last part of a path will do, if only one has it."""
    paths = list(paths)
    found = [name] if name in paths else [path for path in paths if path.endswith(f".{name}")]
    if len(found) != 1:
        fault = "several sources are" if found else "no source of a Mix is"
        raise ValueError(f"{fault} named {name!r}; the weights are for {listed(found or paths)}")
    return found[0]


def listed(names: Iterable[str], most: int = 12) -> str:
    """Names for a message."""
    shown = list(map(repr, names))
    return ", ".join(shown[:most]) + f" and {len(shown) - most} more" * (len(shown) > most)
