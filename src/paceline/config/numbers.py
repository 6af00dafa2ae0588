"""Indices, weights, lengths and labels, given as a list, a range or a file."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paceline.config import number_files
from paceline.config.mistakes import Mistake, Where, suggestion

KINDS = tuple(number_files.HEADERS)

_RANGE: dict[str, Any] = {"start": 0, "stop": None, "step": 1}


@dataclass(frozen=True)
class Numbers:
    """Values that remember where each came from, for the checks that must wait for the data."""

    key: str
    values: Any  # an array or a range
    origin: str
    place: Callable[[int], str]

    def refuse(self, wrong: Any, why: str) -> None:
        """Raise a Mistake for the first value that the mask marks."""
        if len(places := np.flatnonzero(wrong)):
            first = int(places[0])
            others = f" (and {len(places) - 1:,} more)" if len(places) > 1 else ""
            raise Mistake(
                self.key, f"{self.place(first)} is {self.values[first]:.15g}{others}; {why}"
            )

    def check_bounds(self, size: int) -> None:
        why = f"the data has {size:,} samples, so indices go from 0 to {size - 1}"
        if not isinstance(self.values, range):
            self.refuse(self.values >= size, why)
        elif self.values[-1] >= size:
            raise Mistake(self.key, f"the range reaches {self.values[-1]}; {why}")

    def check_count(self, size: int, listed: int | None) -> None:
        if len(self.values) not in (size, listed):
            indices = "" if listed is None else f", of which `indices` lists {listed:,}"
            raise Mistake(
                self.key,
                f"{self.origin} has {len(self.values):,} values, but the data has {size:,} "
                f"samples{indices}; give one for each",
            )


def read(kind: str, given: Any, where: Where) -> Numbers:
    """Read one of the `KINDS`, and check all that can be checked without the data."""
    if isinstance(given, dict) and kind == "indices":
        return Numbers(where.key, _range(given), "the range", str)
    if isinstance(given, list):
        numbers = _listed(given, where.key)
    elif isinstance(given, str):
        is_range = re.match(r"range\(|\d+ *(-|:|\.\.)", given)
        hint = "; write a range as {start: 0, stop: 100}" if is_range else ""
        numbers = _from_file(find(given, where.folders, hint), where.key, kind)
    else:
        forms = "a list, {start: 0, stop: 100}" if kind == "indices" else "a list"
        raise ValueError(f"is {given!r}; it must be {forms} or the name of a file")
    values = numbers.values
    if not len(values):
        raise ValueError(f"{numbers.origin} contains no numbers")
    numbers.refuse(~np.isfinite(values), f"{kind} must be finite")
    numbers.refuse(values < 0, f"{kind} must not be negative")
    if kind == "weights":
        if not values.any():
            raise ValueError(f"every weight in {numbers.origin} is 0; some must be above 0")
        return numbers
    numbers.refuse((values % 1 != 0) | (values > 2**53), f"{kind} must be integers below 2^53")
    return Numbers(where.key, values.astype(np.int64), numbers.origin, numbers.place)


def _range(given: dict[Any, Any]) -> range:
    for name in given:
        if name not in _RANGE:
            raise ValueError(f"{name!r} is not part of a range; {suggestion(name, _RANGE)}")
    start, stop, step = (_RANGE | given).values()
    if {type(start), type(stop), type(step)} != {int} or not (0 <= start < stop and step > 0):
        raise ValueError(f"is {given}; a range needs integers, 0 <= start < stop and step > 0")
    return range(start, stop, step)


def _listed(given: list[Any], key: str) -> Numbers:
    for place, value in enumerate(given):
        if type(value) not in (int, float):
            raise ValueError(f"entry {place} is {value!r}; it must be a number")
    values = [float(str(value)) for value in given]  # through text, a huge int is inf, not an error
    return Numbers(key, np.array(values), "the list", "entry {}".format)


def find(name: str, folders: tuple[Path, ...], hint: str) -> Path:
    """A file beside the config or in the working directory."""
    places = list(dict.fromkeys([*folders, Path.cwd()]))
    for folder in places:
        if (path := folder / Path(name).expanduser()).is_file():
            return path
    raise ValueError(f"there is no file {name!r} in {' or '.join(map(str, places))}{hint}")


def _from_file(path: Path, key: str, kind: str) -> Numbers:
    if path.suffix.lower() == ".npy":
        try:
            array = np.load(path)
        except (OSError, ValueError, EOFError):
            raise ValueError(f"{path} cannot be read as an array of numbers") from None
        if array.ndim != 1 or array.dtype.kind not in "iuf":
            raise ValueError(
                f"{path} contains {array.dtype} in shape {array.shape}, not flat numbers"
            )
        return Numbers(key, array, str(path), lambda at: f"entry {at} of {path}")
    found = number_files.read(path, kind)
    values = [_number(text, path, line, integer=kind != "weights") for line, text in found]

    def place(at: int) -> str:
        line = found[at][0]
        beside = [n for n, (other, _) in enumerate(found) if other == line]
        return f"value {at - beside[0] + 1} on " * (len(beside) > 1) + f"line {line} of {path}"

    return Numbers(key, np.array(values, dtype=np.float64), str(path), place)


def _number(cell: str, path: Path, line: int, *, integer: bool) -> float:
    try:
        if integer and cell[-4:] == ".000" and cell[0] != "0":
            raise ValueError  # in much of the world that is thousands
        return float(cell)
    except ValueError:
        raise ValueError(
            f"line {line} of {path} has {cell[:40]!r}; "
            f"write each number like {'10000' if integer else '0.5 or 10000'}"
        ) from None
