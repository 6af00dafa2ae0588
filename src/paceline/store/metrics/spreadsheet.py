"""metrics.csv: the metrics under one header, for a spreadsheet."""

import csv
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain, islice, repeat
from operator import ior
from pathlib import Path
from typing import IO, Any, NamedTuple

from paceline.store import metrics
from paceline.store.files import replacing, write_at

_TAIL = 2**16  # bytes in which the last two rows are looked for
_AT_ONCE = 1024  # rows


class _End(NamedTuple):
    """How a CSV file ends. Its last row may be incomplete or outdated, so it is rewritten."""

    header: list[str]
    line: str  # the row before the last
    step: int  # of that row
    offset: int  # at which the last row starts
    last_step: int


def write(source: Path, file: IO[str]) -> None:
    """Write the rows of a metrics.jsonl as CSV. It reads them twice, to hold none in memory."""
    names, count = _survey(source, 0)
    csv.writer(file).writerow(map(_as_text, names))
    # A live run may have added rows since, with names that the header lacks.
    _write_rows(file, names, islice(_rows(source, 0), count))


def refresh(source: Path, target: Path) -> None:
    """Bring `target` up to date. A long run that stops again writes only its new rows."""
    if not _extend(source, target):
        with replacing(target) as file:
            write(source, file)


def forget_from(target: Path, step: int) -> None:
    """The rows from this step on are truncated, so a file that has them cannot be extended."""
    if (end := _end_of(target)) and end.last_step >= step:
        target.unlink()


def _extend(source: Path, target: Path) -> bool:
    """False if there is a new column, or if the file does not end as it was written."""
    if (end := _end_of(target)) is None:
        return False
    header, line, step, offset, _ = end
    by_text = {_as_text(name): name for name in _survey(source, step)[0]}
    if not by_text.keys() <= set(header):
        return False
    names, rows = [by_text.get(text) for text in header], _rows(source, step)
    _write_rows(again := io.StringIO(), names, islice(rows, 1))
    if again.getvalue() != line:
        return False
    write_at(target, offset, b"")
    with open(target, "a", encoding="utf-8", newline="") as file:
        _write_rows(file, names, rows)
    return True


def _end_of(target: Path) -> _End | None:
    with suppress(OSError, ValueError, csv.Error, StopIteration):
        with open(target, encoding="utf-8", newline="") as text:
            header = next(csv.reader(text))
        with open(target, "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _TAIL, 0))
            *_, _, line, last = file.readlines()
        step, last_step = (int(row.partition(b",")[0]) for row in (line, last))
        return _End(header, line.decode(), step, size - len(last), last_step)
    return None


def _rows(source: Path, since: int) -> Iterator[metrics.Row]:
    return chain.from_iterable(metrics.read(source, since))


def _survey(source: Path, since: int) -> tuple[list[str], int]:
    """The names in the order of their first logging, and the number of rows."""
    merged: metrics.Row = {"step": 0, "epoch": 0}
    count = 0
    for rows in metrics.read(source, since):
        merged, count = reduce(ior, rows, merged), count + len(rows)
    return list(merged), count


def _write_rows(file: IO[str], names: Sequence[Any], rows: Iterator[metrics.Row]) -> None:
    """With no Python loop over the rows, and one write for many of them."""
    while some := list(islice(rows, _AT_ONCE)):
        columns = [map(dict.get, some, repeat(name)) for name in names]
        csv.writer(text := io.StringIO()).writerows(zip(*columns, strict=True))
        file.write(text.getvalue())


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.lstrip()[:1] in tuple("=+-@") or name[:1] in tuple("\t\r") else name
