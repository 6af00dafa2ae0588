"""Logged values, from `run.log` until they are written."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline.store.media_log import Media
from paceline.store.metrics import Row

Weighted = tuple[Row, float]  # with this rank's share of the step
Key = tuple[int, str]  # a value's step and name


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


@dataclass(frozen=True)
class Mean:
    """A mean that counts by a weight of its own, where a plain value counts by its batch.

    It is averaged by that weight over ranks, the calls of `run.log` within one step, and the
    batches of `run.evaluate`. With a weight of 0 it does not count, even if it is NaN.

    Args:
        value: A number, or a 0-d tensor.
        weight: Likewise: how many things it is the mean of.

    >>> with Run(None, Plan(range(1), batch_size=1), {}) as run:
    ...     for step in run:
    ...         run.log(accuracy=Mean(1.0, 3))
    ...         run.log(accuracy=Mean(0.0, 1))
    >>> run.history()[0]["accuracy"]
    0.75
    """

    value: Any
    weight: Any


class Logged(NamedTuple):
    """What one rank has logged and shown since the last write."""

    rows: list[Weighted]
    sums: set[Key]  # the values that are a `Sum`
    media: list[Media]
    weights: Mapping[Key, float] = {}  # of those that are a `Mean`


class Log:
    """This rank's rows that have not been written yet."""

    def __init__(self) -> None:
        self.rows: list[Weighted] = []
        self.sums: set[Key] = set()
        self.weights: dict[Key, float] = {}
        self.media: list[Media] = []
        # What `fetch` has to work out: the row of a value, and the (value, weight) of its parts.
        self._parts: dict[Key, tuple[Row, list[tuple[Any, Any]]]] = {}
        self._names: set[str] = set()

    @property
    def is_on_device(self) -> bool:
        """Whether `fetch` would wait for a device."""
        pairs = (pair for _, parts in self._parts.values() for pair in parts)
        return bool(self._parts) and any(map(torch.is_tensor, chain.from_iterable(pairs)))

    def row(self, step: int) -> Row:
        """What has been logged for this step, if it is the latest. `fetch` makes it final."""
        return self.rows[-1][0] if self.rows and self.rows[-1][0]["step"] == step else {}

    def add(self, step: int, epoch: int, weight: float, values: dict[str, Any]) -> None:
        if not self._names.issuperset(values):
            self._admit(values, step=step, epoch=epoch)
        rows = self.rows
        row = (
            rows[-1][0] if rows and rows[-1][0]["step"] == step else {"step": step, "epoch": epoch}
        )
        for name, value in values.items():
            if type(value) not in (float, Sum, Mean):
                value = number(name, value)
            if type(value) not in (float, int) or name in row:
                value = self._add_part(row, name, value)
            if len(row) == 2:  # its first value
                rows.append((row, weight))
            row[name] = value

    def _add_part(self, row: Row, name: str, given: Any) -> Any:
        """Keep a value that is repeated, on a device, a `Sum` or a `Mean`. Return it bare."""
        key, is_sum, is_mean = (row["step"], name), type(given) is Sum, type(given) is Mean
        if name in row and is_sum != (key in self.sums):
            raise TypeError(
                f"step {row['step']} logs {name!r} both as a Sum, which is added up, and as a "
                "value that is averaged; make it the same each time"
            )
        value = number(name, given.value) if is_sum or is_mean else given
        weight = number(f"the weight of {name}", given.weight) if is_mean else 1.0
        if is_sum:
            self.sums.add(key)
        if is_mean:
            self.weights[key] = 0.0
        _, parts = self._parts.setdefault(key, (row, [(row[name], 1.0)] if name in row else []))
        parts.append((value, weight))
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
        """Make each value one Python number, the mean or sum of its parts. The only device sync."""
        if not self._parts:
            return
        pairs = [pair for _, parts in self._parts.values() for pair in parts]
        numbers = iter(fetched([each for pair in pairs for each in pair]))
        for key, (row, parts) in self._parts.items():
            parts[:] = [(next(numbers), next(numbers)) for _ in parts]
            row[key[1]] = (total if key in self.sums else mean)(parts)
            if key in self.weights:
                self.weights[key] = sum(weight for _, weight in parts)
        # The latest step may log more yet.
        latest = self.rows[-1][0] if self.rows else None
        self._parts = {key: each for key, each in self._parts.items() if each[0] is latest}

    def take(self) -> Logged:
        """Hand over all rows. Not within a step, whose later values would replace these."""
        self.fetch()
        taken = Logged(self.rows, self.sums, self.media, self.weights)
        self.rows, self.sums, self.media, self.weights, self._parts = [], set(), [], {}, {}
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
    if len(counted) == 1 or all(value == counted[0][0] for value, _ in counted):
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
                own = weight and logged.weights.get((row["step"], name), weight)
                steps[row["step"]][name].setdefault(who, (value, own))
    return [
        {
            name: (total if (step, name) in sums else mean)(list(pairs.values()))
            for name, pairs in steps[step].items()
        }
        for step in sorted(steps)
    ]


def first_media(by_rank: list[Logged]) -> list[Media]:
    """For each step and name, what the lowest rank has shown last."""
    found = {item[:2]: item for logged in reversed(by_rank) for item in logged.media}
    return sorted(found.values(), key=lambda item: item.step)
