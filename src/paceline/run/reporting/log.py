"""Logged values, from `run.log` until they are written."""

import math
from collections import defaultdict
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline.store.metrics import Row
from paceline.store.shown import Shown

Weighted = tuple[Row, float]  # with this rank's share of the step


@dataclass(frozen=True)
class Sum:
    """A value to add up, where a plain one is averaged: a count of tokens, or of errors.

    In `run.log` it is added up over ranks, and over the calls within one step. In `run.evaluate`
    it is added up over batches and ranks. A rank that has no samples adds nothing.

    Args:
        value: A number, or a 0-d tensor.

    >>> with Run(None, Plan(torch.arange(4), batch_size=4), {}) as run:
    ...     run.evaluate(lambda x: {"odd": Sum((x % 2).sum())}, Plan(torch.arange(9), batch_size=4))
    {'odd': 4}
    """

    value: Any


class Logged(NamedTuple):
    """What one rank has logged and shown since the last write."""

    rows: list[Weighted]
    sums: set[tuple[int, str]]  # the step and name of each value that is a `Sum`
    shown: list[Shown]


class Log:
    """This rank's rows that have not been written yet."""

    def __init__(self) -> None:
        self.rows: list[Weighted] = []
        self.sums: set[tuple[int, str]] = set()
        self.shown: list[Shown] = []
        self._on_device: list[tuple[Row, str, torch.Tensor]] = []
        self._names: set[str] = set()

    def row(self, step: int) -> Row:
        """What has been logged for this step, if it is the latest."""
        return self.rows[-1][0] if self.rows and self.rows[-1][0]["step"] == step else {}

    def add(self, step: int, epoch: int, weight: float, values: dict[str, Any]) -> None:
        if not self._names.issuperset(values):
            self._admit(values, step=step, epoch=epoch)
        rows = self.rows
        row = (
            rows[-1][0] if rows and rows[-1][0]["step"] == step else {"step": step, "epoch": epoch}
        )
        for name, value in values.items():
            if type(value) is Sum:
                value = self._added(row, name, number(name, value.value))
            elif self.sums:
                self.sums.discard((step, name))
            if type(value) is not float and type(value := number(name, value)) is torch.Tensor:
                self._on_device.append((row, name, value))
            if len(row) == 2:  # its first value
                rows.append((row, weight))
            row[name] = value

    def _added(self, row: Row, name: str, value: Any) -> Any:
        if (row["step"], name) in self.sums:
            return row[name] + value
        self.sums.add((row["step"], name))
        return value

    def _admit(self, values: dict[str, Any], **own: int) -> None:
        """Check names that are new, and take out the two that every row has already."""
        for name, value in own.items():
            if values.pop(name, value) != value:
                raise ValueError(f"every row has its own {name!r}; log this under another name")
        for name in values:
            if name.encode(errors="replace").decode() != name:
                raise ValueError(f"the name {name!r} is not valid Unicode, so it cannot be logged")
        self._names.update(values)

    def fetch(self) -> None:
        """Copy the values that are on a device to the CPU. This is the only device sync."""
        waiting = [(row, name, t) for row, name, t in self._on_device if row[name] is t]
        for (row, name, _), value in zip(waiting, fetched([t for *_, t in waiting]), strict=True):
            row[name] = value
        self._on_device = []

    def take(self) -> Logged:
        self.fetch()
        taken = Logged(self.rows, self.sums, self.shown)
        self.rows, self.sums, self.shown = [], set(), []
        return taken


def number(name: str, value: Any) -> Any:
    """A Python number or, to avoid a device sync, a 0-d copy of a tensor."""
    if type(value) is torch.Tensor and value.is_cpu and not value.ndim:
        value = value.item()
        if type(value) is float:
            return value
    elif isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        if type(value) is not torch.Tensor and hasattr(value, "full_tensor"):
            value = value.full_tensor()
        if not value.is_cpu:
            return value.detach().reshape(()).clone()
        value = value.item()
    elif isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if isinstance(value, Integral):
        if abs(int(value)) >= 2**1024:
            raise ValueError(f"{name!r} is too large to log: it has {int(value).bit_length()} bits")
        return int(value)
    if isinstance(value, Real):
        return float(value)
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise TypeError(f"{name!r} is a {type(value).__name__}{shape}; it must be a single number")


def fetched(values: list[Any]) -> list[Any]:
    """These values as Python numbers, with one transfer for each device and type."""
    values = list(values)
    groups = defaultdict(list)
    for place, value in enumerate(values):
        if isinstance(value, torch.Tensor):
            groups[value.device, value.dtype].append(place)
    for places in groups.values():
        for place, value in zip(
            places, torch.stack([values[p] for p in places]).tolist(), strict=True
        ):
            values[place] = int(value) if type(value) is bool else value
    return values


def mean(pairs: list[tuple[Any, float]]) -> Any:
    """The weighted mean of (value, weight). Equal values stay exactly as they are."""
    counted = [pair for pair in pairs if pair[1]] or [(value, 1.0) for value, _ in pairs]
    if all(value == counted[0][0] for value, _ in counted):
        return counted[0][0]
    add = math.fsum if all(math.isfinite(value) for value, _ in counted) else sum
    return add(value * weight for value, weight in counted) / add(weight for _, weight in counted)


def total(pairs: list[tuple[Any, float]]) -> Any:
    """The sum of (value, weight). A rank with no samples saw another's, so it does not count."""
    values = [value for value, weight in pairs if weight] or [value for value, _ in pairs]
    is_exact = all(type(value) is float and math.isfinite(value) for value in values)
    return math.fsum(values) if is_exact else sum(values)


def combine(by_rank: list[Logged], replica_of: list[int]) -> list[Row]:
    """One row for each step: the mean over the ranks that logged a name, or the `Sum`."""
    if len(by_rank) == 1:
        return [row for row, _ in by_rank[0].rows]
    sums = set().union(*(logged.sums for logged in by_rank))
    steps: dict[int, dict[str, dict[int, Any]]] = defaultdict(lambda: defaultdict(dict))
    for rank, logged in enumerate(by_rank):
        for row, weight in logged.rows:
            for name, value in row.items():
                # The ranks of one replica have the same samples, so a sum counts them once.
                who = replica_of[rank] if (row["step"], name) in sums else rank
                steps[row["step"]][name].setdefault(who, (value, weight))
    return [
        {
            name: (total if (step, name) in sums else mean)(list(pairs.values()))
            for name, pairs in steps[step].items()
        }
        for step in sorted(steps)
    ]


def first_shown(by_rank: list[Logged]) -> list[Shown]:
    """For each step and name, what the lowest rank has shown last."""
    found = {item[:2]: item for logged in reversed(by_rank) for item in logged.shown}
    return sorted(found.values(), key=lambda item: item.step)
