"""metrics.csv: the metrics under one header, for a spreadsheet."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO

from paceline.store import metrics
from paceline.store.files import replacing


def write(source: Path, file: IO[str]) -> None:
    """Write the rows of a metrics.jsonl as CSV. It reads them twice, to hold none in memory."""

    def rows() -> Iterator[metrics.Row]:
        return chain.from_iterable(metrics.read(source))

    names, count = dict.fromkeys(["step", "epoch"]), 0
    for chunk in metrics.read(source):
        names |= dict.fromkeys(chain.from_iterable(chunk))
        count += len(chunk)
    writer = csv.writer(file)
    writer.writerow(map(_as_text, names))
    # A live run may have added rows since, with names that the header lacks.
    writer.writerows(map(row.get, names) for row in islice(rows(), count))


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{name}" if name.lstrip()[:1] in tuple("=+-@") or name[:1] in tuple("\t\r") else name


def refresh(source: Path, target: Path) -> None:
    """Rewrite `target` from `source`."""
    with replacing(target) as file:
        write(source, file)
