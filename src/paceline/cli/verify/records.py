"""What the script's run did, as its ranks recorded it."""

import json
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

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

    @property
    def stretch_ends(self) -> set[int]:
        """The steps after which a `run.take` ended, and the script went on."""
        return {step for line in self.lines for step in line.get("stretch_ends", ())}

    @cached_property
    def rows(self) -> dict[int, dict[str, str]]:
        """The values logged in each step, on rank 0."""
        return {
            row["step"]: {k: repr(v) for k, v in row.items() if k not in ("step", "epoch")}
            for row in self.end["rows"]
        }


def read(given: Instructions) -> list[Record]:
    """A record for each rank, or none if no Run was iterated."""
    first = _record(given.record(0))
    ranks = first.start["ranks"] if first.lines else 0
    return [_record(given.record(rank)) if rank else first for rank in range(ranks)]


def _record(path: Path) -> Record:
    text = path.read_text() if path.exists() else ""
    return Record([json.loads(line) for line in text.split("\n")[:-1]])  # the last may be torn
