"""`data.groups`: the patient, speaker or site of each sample, as a list, a file or a target."""

import csv
from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.config.calls import Call, Supplies, read_call
from paceline.config.datasets import DATA_ARGUMENTS
from paceline.config.mistakes import Where
from paceline.config.numbers import find

_HEADERS = ("group", "groups")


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
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = [[cell.strip() for cell in row] for row in csv.reader(file) if "".join(row).strip()]
    if all(len(row) == 1 and not {";", "\t"} & set(row[0]) for row in rows):
        return Lines([row[0] for row in rows])
    for column, name in enumerate(rows[0]):
        if name.lower() in _HEADERS and all(len(row) == len(rows[0]) for row in rows):
            return [row[column] for row in rows[1:]]
    raise ValueError(
        f"{path} must have one group on each line, or be a comma-separated table with a column "
        "named group; for any other, give a target that reads the column"
    )


def of_samples(groups: Any, supplies: Supplies) -> Any:
    """An array with the group of each sample."""
    size = supplies["n"]()
    if isinstance(groups, Lines):
        groups = groups.values[len(groups.values) == size + 1 :]
    values = np.asarray(groups.build(supplies) if isinstance(groups, Call) else groups)
    if values.shape != (size,):
        count = f"{len(values):,} values" if values.ndim == 1 else f"the shape {values.shape}"
        raise ValueError(f"it has {count}, but the data has {size:,} samples; give one for each")
    for index, value in enumerate(values.tolist()):
        if not isinstance(value, str | bytes | int | float) or value != value or value == "":
            raise ValueError(f"the group of sample {index} is {value!r}; give it a name or number")
    return values.astype(str) if values.dtype == object else values
