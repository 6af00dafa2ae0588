"""The metrics by name, as arrays.

Parsing a million rows takes seconds, so a run keeps each finished stretch of its log a second
time, as a block of arrays. Blocks are only a cache: steps that none covers come from the log.
"""

import json
import math
import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from operator import ior, itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.store import metrics
from paceline.store.folder import Folder
from paceline.store.metrics import Row

Column = tuple[NDArray[np.int64], NDArray[np.float64]]  # steps, and the values logged at them
Columns = dict[str, Column]

_BLOCK = 2**16  # values, with steps and epochs; the run holds their rows until then


def read(folder: Folder, since: int = 0) -> Columns:
    """Every metric from step `since` on, in the order of first logging."""
    stretches: list[Columns] = []
    for first, stop, path in _blocks(folder):
        if first >= since and (block := _load(path)) is not None:
            stretches += [*_parsed(folder, since, first), block]
            since = stop
    return _joined([*stretches, *_parsed(folder, since, math.inf)])


def _joined(stretches: Iterable[Columns]) -> Columns:
    """Stretches of steps that follow one another, as one."""
    pieces = defaultdict(list)
    for stretch in stretches:
        for name, column in stretch.items():
            pieces[name].append(column)
    return {
        name: (np.concatenate([steps for steps, _ in own]), np.concatenate([v for _, v in own]))
        for name, own in pieces.items()
    }


class Cache:
    """Writes blocks, after deleting those that a run from step `start` could change."""

    def __init__(self, folder: Folder, start: int) -> None:
        self._folder = folder
        self._rows: list[Row] = []
        self._values = 0
        for _, stop, path in _blocks(folder):
            if stop >= start:  # the row before `start` can still be added to
                path.unlink()

    def add(self, rows: list[Row]) -> None:
        """Take the rows that the log has just been given."""
        metrics.extend(self._rows, rows)
        self._values += sum(map(len, rows))
        if self._values >= _BLOCK and len(self._rows) > 1:
            finished, self._rows, self._values = self._rows[:-1], self._rows[-1:], 0
            name = f"{finished[0]['step']}-{self._rows[0]['step']}.npz"
            with suppress(OSError, OverflowError):  # training goes on without this block
                _save(self._folder.columns / name, _columns(finished))


def _blocks(folder: Folder) -> list[tuple[int, int, Path]]:
    """Each block's first step, the step after its last, and its file. Links are not followed."""
    paths = folder.columns.iterdir() if os.path.isdir(folder.columns) else ()
    named = ((re.fullmatch(r"(\d+)-(\d+)\.npz", path.name), path) for path in paths)
    return sorted((int(n[1]), int(n[2]), path) for n, path in named if n and not path.is_symlink())


def _save(path: Path, columns: Columns) -> None:
    path.parent.mkdir(exist_ok=True)
    np.savez(
        path,
        counts=json.dumps({name: len(steps) for name, (steps, _) in columns.items()}),
        steps=np.concatenate([steps for steps, _ in columns.values()]),
        values=np.concatenate([values for _, values in columns.values()]),
    )


def _load(path: Path) -> Columns | None:
    """None for a block that is half written or corrupt, which the zip's own checksums show."""
    with suppress(Exception), open(path, "rb") as file, np.load(file) as block:
        counts = json.loads(block["counts"].item())
        cuts = np.cumsum(list(counts.values()))[:-1]
        columns = zip(np.split(block["steps"], cuts), np.split(block["values"], cuts), strict=True)
        return dict(zip(counts, columns, strict=True))
    return None


def _parsed(folder: Folder, since: int, stop: float) -> Iterator[Columns]:
    if since >= stop:
        return
    for rows in metrics.read(folder.metrics, since):
        end = bisect_left(rows, stop, key=itemgetter("step"))
        if end:
            yield _columns(rows[:end])
        if end < len(rows):
            return


def _columns(rows: list[Row]) -> Columns:
    """A metric of every step is taken out with no Python loop."""

    def every(name: str, kind: Any) -> Any:
        return np.fromiter(map(itemgetter(name), rows), kind, len(rows))

    steps, dense = every("step", np.int64), {}
    for name in rows[0].keys() - {"step", "epoch"}:
        with suppress(KeyError):
            dense[name] = steps, every(name, float)
    # Only a row that is longer than those metrics make it can hold another.
    longer = np.flatnonzero(np.fromiter(map(len, rows), int, len(rows)) > len(dense) + 2).tolist()
    columns: Columns = {}
    for name in reduce(ior, (rows[place] for place in longer), dict(rows[0])):
        if name in dense:
            columns[name] = dense[name]
        elif name not in ("step", "epoch"):
            places = [place for place in longer if name in rows[place]]
            columns[name] = steps[places], np.array([rows[at][name] for at in places], float)
    return columns
