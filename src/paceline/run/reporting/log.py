"""Logged values, from `run.log` until they are written."""

import math
from collections import defaultdict
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from paceline.store.metrics import Row

Weighted = tuple[Row, float]  # with this rank's share of the step


class Log:
    """This rank's rows that have not been written yet."""

    def __init__(self) -> None:
        self.rows: list[Weighted] = []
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
            if type(value) is not float and type(value := number(name, value)) is torch.Tensor:
                self._on_device.append((row, name, value))
            if len(row) == 2:  # its first value
                rows.append((row, weight))
            row[name] = value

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

    def take(self) -> list[Weighted]:
        self.fetch()
        rows, self.rows = self.rows, []
        return rows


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


def combine(by_rank: list[list[Weighted]]) -> list[Row]:
    """One row for each step: the mean over the ranks that logged a name, by their shares."""
    if len(by_rank) == 1:
        return [row for row, _ in by_rank[0]]
    steps: dict[int, dict[str, list[tuple[Any, float]]]] = defaultdict(lambda: defaultdict(list))
    for rows in by_rank:
        for row, weight in rows:
            for name, value in row.items():
                steps[row["step"]][name].append((value, weight))
    return [{name: mean(pairs) for name, pairs in steps[step].items()} for step in sorted(steps)]
