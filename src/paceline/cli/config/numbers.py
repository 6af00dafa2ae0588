"""Indices, weights, lengths and labels, given as a list, a range or a file."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from paceline.cli.config.mistakes import Mistake, Where, suggestion

KINDS = ("indices", "weights", "lengths", "labels")

_RANGE = {"start": 0, "stop": None, "step": 1}
_MOST_BYTES = 100 * 2**20
_TITLE = re.compile(r"""[\s,;"']*(?!(nan|inf|infinity|true|false)\b|.\d)[^\W\d]""", re.IGNORECASE)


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
        numbers = _from_file(_find(given, where.folders), where.key, whole=kind != "weights")
    else:
        forms = "a list, {start: 0, stop: 100}" if kind == "indices" else "a list"
        raise ValueError(f"is {given!r}; it must be {forms} or the name of a file")
    values = numbers.values
    if not len(values):
        raise ValueError(f"{numbers.origin} holds no numbers")
    numbers.refuse(~np.isfinite(values), f"{kind} must be finite")
    numbers.refuse(values < 0, f"{kind} must not be negative")
    if kind == "weights":
        if not values.any():
            raise ValueError(f"every weight in {numbers.origin} is 0; some must be above 0")
        return numbers
    numbers.refuse((values % 1 != 0) | (values > 2**53), f"{kind} must be whole numbers below 2^53")
    return Numbers(where.key, values.astype(np.int64), numbers.origin, numbers.place)


def _range(given: dict[Any, Any]) -> range:
    for name in given:
        if name not in _RANGE:
            raise ValueError(f"{name!r} is not part of a range; {suggestion(name, _RANGE)}")
    start, stop, step = parts = list((_RANGE | given).values())
    if any(type(part) is not int for part in parts) or not (0 <= start < stop and step > 0):  # type: ignore[operator]
        raise ValueError(f"is {given}; a range needs whole numbers, 0 <= start < stop and step > 0")
    return range(*parts)  # type: ignore[arg-type]


def _listed(given: list[Any], key: str) -> Numbers:
    for place, value in enumerate(given):
        if type(value) not in (int, float):
            raise ValueError(f"entry {place} is {value!r}; it must be a number")
    return Numbers(key, np.array(given, dtype=np.float64), "the list", "entry {}".format)


def _find(name: str, folders: tuple[Path, ...]) -> Path:
    places = list(dict.fromkeys([*folders, Path.cwd()]))
    for folder in places:
        if (path := folder / Path(name).expanduser()).is_file():
            return path
    is_range = re.match(r"range\(|\d+ *(-|:|\.\.)", name)
    hint = "; write a range as {start: 0, stop: 100}" if is_range else ""
    raise ValueError(f"there is no file {name!r} in {' or '.join(map(str, places))}{hint}")


def _from_file(path: Path, key: str, *, whole: bool) -> Numbers:
    if path.suffix.lower() == ".npy":
        try:
            array = np.load(path)
        except (OSError, ValueError, EOFError):
            raise ValueError(f"{path} cannot be read as an array of numbers") from None
        if array.ndim != 1 or array.dtype.kind not in "iuf":
            raise ValueError(f"{path} holds {array.dtype} in shape {array.shape}, not flat numbers")
        return Numbers(key, array, str(path), lambda at: f"entry {at} of {path}")
    rows = list(_rows(path))
    values = [_number(cell, path, line, whole=whole) for line, cells in rows for cell in cells]

    def place(at: int) -> str:
        for line, cells in rows:
            if at < len(cells):
                return f"{f'value {at + 1} on ' if len(cells) > 1 else ''}line {line} of {path}"
            at -= len(cells)
        raise IndexError(at)

    return Numbers(key, np.array(values, dtype=np.float64), str(path), place)


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The cells on each line of a column, of a single row, or of a list in square brackets."""
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is larger than 100 MiB; save it with numpy.save, as .npy")
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ValueError(f"{path} cannot be read as UTF-8 text: {error}") from None
    count, bracketed, wide = 0, False, None
    for number, line in enumerate(lines, 1):
        text = line.partition("#")[0].strip()
        if not count and _TITLE.match(text):
            continue
        bracketed |= not count and text.startswith("[")
        text = text.strip("[]") if bracketed else text
        separator = next((each for each in ";\t," if each in text), None)
        if not (cells := [c for cell in text.split(separator) if (c := cell.strip().strip("\"'"))]):
            continue
        count += 1
        wide = wide or (f"line {number} of {path} is {text[:40]!r}" if len(cells) > 1 else None)
        if wide and count > 1 and not bracketed:
            raise ValueError(
                f"{wide}, which could be a table's row or a number with a comma or space in it; "
                "keep one number on each line, written like 0.5 or 10000"
            )
        yield number, cells


def _number(cell: str, path: Path, line: int, *, whole: bool) -> float:
    try:
        if whole and cell[-4:] == ".000" and cell[0] != "0":
            raise ValueError  # in much of the world that is thousands
        return float(cell)
    except ValueError:
        raise ValueError(
            f"line {line} of {path} has {cell[:40]!r}; "
            f"write each number like {'10000' if whole else '0.5 or 10000'}"
        ) from None
