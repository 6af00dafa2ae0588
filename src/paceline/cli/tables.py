"""The tables of `compare` and `test`: as text, CSV, Markdown or JSON."""

import csv
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, TypeVar

import click

from paceline.cli.report import strict_json
from paceline.store.metrics.spreadsheet import _as_text as as_text
from paceline.store.text import printable

F = TypeVar("F", bound=Callable[..., Any])
Row = Mapping[str, Any]

_FORMATS = {
    "json": "Print JSON.",
    "csv": "Print the table as CSV, with every digit.",
    "markdown": "Print the table as Markdown.",
}
_ONLY_IN_JSON = ("path", "runs", "notes")


def format_options(command: F) -> F:
    """--json, --csv and --markdown, as the argument `form`."""
    for name, text in reversed(_FORMATS.items()):
        command = click.option(f"--{name}", "form", flag_value=name, help=text)(command)
    return command


def show(rows: Sequence[Row], form: str | None, titles: Mapping[str, str]) -> None:
    """Print rows that have the same keys. Each key of a row's "config" gets a column.

    So does each metric of "mean" and "std", if those are mappings.

    Args:
        titles: The headers that differ from their keys.
    """
    if form == "json":
        print(strict_json(rows))
        return
    is_exact = form == "csv"
    shown: Callable[[Any], Any] = (lambda value: value) if is_exact else _score
    columns: list[list[Any]] = []
    for name in rows[0] if rows else ():
        if name == "config":
            for key in dict.fromkeys(key for row in rows for key in row[name]):
                values = (_setting(row[name], key, is_exact) for row in rows)
                columns.append([key, *values])
        elif name == "mean" and isinstance(rows[0][name], Mapping):
            for metric, part in product(rows[0][name], ("mean", "std")):
                title = f"{part} {metric}" if part == "mean" or is_exact else part
                columns.append([title, *(shown(row[part][metric]) for row in rows)])
        elif name not in _ONLY_IN_JSON and not isinstance(rows[0][name], Mapping):
            columns.append([titles.get(name, name), *(shown(row[name]) for row in rows)])
    if is_exact:
        cells = [[as_text(v) if isinstance(v, str) else v for v in column] for column in columns]
        csv.writer(sys.stdout, lineterminator="\n").writerows(zip(*cells, strict=True))
    elif form == "markdown":
        header, *lines = _aligned([list(map(_escaped, column)) for column in columns])
        for line in (header, ["-" * len(title) for title in header], *lines):
            print(f"| {' | '.join(line)} |")
    else:
        for line in _aligned([list(map(printable, column)) for column in columns]):
            print("  ".join(line).rstrip())


def label(config: Row) -> str:
    """As in `lr=0.1 width=8`."""
    return " ".join(f"{key}={_setting(config, key, False)}" for key in config)


def _setting(config: Row, key: str, is_exact: bool) -> Any:
    if key not in config:
        return None if is_exact else "-"
    value = config[key]
    if is_exact and type(value) in (int, float):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if is_exact or len(text) <= 50 else f"{text[:20]}...{text[-27:]}"


def _score(value: Any) -> str:
    return "-" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _escaped(text: str) -> str:
    """An underscore inside a word is no markup."""
    return re.sub(r"[\\`*|<>\[\]&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _aligned(columns: list[list[str]]) -> list[tuple[str, ...]]:
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return list(zip(*padded, strict=True))
