"""`data.groups`: the patient, speaker or site of each sample, as a list, a file or a target."""

import csv
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from paceline.config.calls import Call, Supplies, read_call
from paceline.config.datasets import DATA_ARGUMENTS
from paceline.config.mistakes import Where
from paceline.config.numbers import find

_HEADERS = ("group", "groups")
_SEPARATORS = ",;\t"
_MOST_TITLES = 20  # lines above the header


@dataclass(frozen=True)
class Lines:
    """The lines of a text file, of which the first may be a header."""

    values: list[str]


def read_groups(given: Any, where: Where) -> Any:
    """A Call, Lines, or the values."""
    if isinstance(given, dict):
        return read_call(given, where, DATA_ARGUMENTS)
    if isinstance(given, list):
        return given
    if not isinstance(given, str):
        raise ValueError(f"is {given!r}; it must be a list, a file or a target")
    path = find(given, where.folders, "; for a function, write {_target_: my_code.groups}")
    if path.suffix.lower() == ".npy":
        return np.load(path)
    try:
        lines = path.read_text("utf-8-sig").split("\n")
        return _column(path, lines) or _lines(path, lines)
    except (UnicodeError, csv.Error) as error:
        raise ValueError(f"{path} cannot be read as UTF-8 text: {error}") from None


def _column(path: Path, lines: list[str]) -> list[Any]:
    """That under the header "group", or nothing."""
    for start, separator in product(range(_MOST_TITLES), _SEPARATORS):
        header = next(csv.reader(lines[start : start + 1], delimiter=separator), [])
        if columns := [at for at, name in enumerate(header) if _cell(name) in _HEADERS]:
            rows = csv.reader(lines[start + 1 :], delimiter=separator)
            filled = [row for row in rows if any(map(_cell, row))]
            if any(len(row) <= columns[0] or any(row[len(header) :]) for row in filled):
                raise ValueError(f"{path} has a row with more or fewer cells than its header")
            return _typed([_cell(row[columns[0]]) for row in filled])
    return []


def _lines(path: Path, lines: list[str]) -> Lines:
    cells = [cell for line in lines if (cell := _cell(line.strip(_SEPARATORS)))]
    if any(separator in cell for cell in cells[1:] for separator in _SEPARATORS):
        raise ValueError(
            f"{path} must have one group on each line, or be a table with a column named group; "
            "for any other, give a target that reads the column"
        )
    return Lines(cells)


def _cell(text: str) -> str:
    """P01 and p01 are one patient. To take two for one is harmless, and the reverse is a leak."""
    return " ".join(normalize("NFKC", text).strip().strip("\"'").split()).casefold()


def _typed(cells: list[str]) -> list[Any]:
    """Numbers split as they would in a list, and 7 is also 007 and 7.0."""
    numbers = [re.fullmatch(r"(\d{1,18})([.,]0+)?", cell) for cell in cells]
    return [int(found[1]) for found in numbers if found] if all(numbers) else cells


def of_samples(groups: Any, supplies: Supplies) -> Any:
    """An array with the group of each sample."""
    size = supplies["n"]()
    if isinstance(groups, Lines):
        groups = _typed(groups.values[len(groups.values) == size + 1 :])
    values = np.asarray(groups.build(supplies) if isinstance(groups, Call) else groups)
    if values.shape != (size,):
        count = f"{len(values):,} values" if values.ndim == 1 else f"the shape {values.shape}"
        raise ValueError(f"it has {count}, but the data has {size:,} samples; give one for each")
    for index, value in enumerate(values.tolist()):
        if not isinstance(value, str | bytes | int | float) or value != value or value == "":
            raise ValueError(f"the group of sample {index} is {value!r}; give it a name or number")
    return values.astype(str) if values.dtype == object else values
