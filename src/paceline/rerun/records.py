"""What a script's run did, as its ranks recorded it, and how two records are compared."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from paceline.store.metrics import Row
from paceline.store.scratch import Instructions

Line = dict[str, Any]


@dataclass(frozen=True)
class Record:
    """One rank's lines, over one start of the script or several that resume one another."""

    lines: list[Line]

    @cached_property
    def starts(self) -> dict[int, Line]:
        """By the step at which each began."""
        return {line["first_step"]: line for line in self.lines if "first_step" in line}

    @cached_property
    def steps(self) -> dict[tuple[int, int], Line]:
        """In order, by step and by how often it had come before, since a run can go back."""
        steps, visits = {}, Counter[int]()
        for line in (line for line in self.lines if "step" in line):
            steps[line["step"], visits[line["step"]]] = line
            visits[line["step"]] += 1
        return steps

    @property
    def start(self) -> Line:
        return self.lines[0]

    @property
    def end(self) -> Line:
        return self.lines[-1]

    def values(self, key: str) -> list[Any]:
        """This entry of each line that has it."""
        return [line[key] for line in self.lines if key in line]


def read(given: Instructions) -> list[Record]:
    """A record for each rank, or none if no Run was iterated."""
    ranks = sorted(int(path.stem[5:]) for path in Path(given.records).glob("rank-*.jsonl"))
    found = {rank: _record(given.record(rank)) for rank in ranks}
    count = max((each.start["ranks"] for each in found.values() if each.lines), default=0)
    return [found.get(rank, Record([])) for rank in range(count)]


def _record(path: Path) -> Record:
    *lines, _ = path.read_text().split("\n")  # the last may be torn
    return Record([json.loads(line) for line in lines])


def logged(rows: Iterable[Row]) -> dict[int, dict[str, str]]:
    """The values of each step as text, in which NaN equals NaN."""
    return {
        row["step"]: {name: repr(v) for name, v in row.items() if name not in ("step", "epoch")}
        for row in rows
    }


def changed(
    one: Mapping[str, str], other: Mapping[str, str]
) -> Iterator[tuple[str, str | None, str | None]]:
    """Each name whose values differ, with both. None stands for a value that is missing."""
    for name in {**one, **other}:
        if one.get(name) != other.get(name):
            yield name, one.get(name), other.get(name)


def keys_of(name: str) -> list[str]:
    """The keys in a place such as state['totals']['laps'][3]. Any other name is its own key."""
    keys = re.findall(r"\['?(.*?)'?\]", name) if name.startswith("state[") else []
    return keys or [name]


def is_ignored(name: str, globs: Iterable[str]) -> bool:
    """For a place in the state, a glob may match one key, or the first keys joined by dots."""
    keys = keys_of(name)
    forms = {name, *keys, *accumulate(keys, "{}.{}".format)}
    return any(form == glob or fnmatchcase(form, glob) for glob in globs for form in forms)
