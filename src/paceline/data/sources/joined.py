"""A Mix of arrays that all have the same columns, read as one table."""

from copy import copy
from typing import Any

import numpy as np
import torch

from paceline.data.collate import Allocate
from paceline.data.sources.arrays import Column, Columns
from paceline.data.sources.parts import Parts
from paceline.timeline.checks import Indices


def as_table(source: object) -> Columns | None:
    """The columns from which this source's batches can be gathered, if it has such."""
    if not (isinstance(source, Parts) and source.are_arrays):
        return source if isinstance(source, Columns) else None
    tables: list[Any] = [part.source for part in source.parts]
    if tables[0].layout is None or any(table.layout != tables[0].layout for table in tables):
        return None
    joined: Columns = copy(tables[0])
    joined.subset = None
    joined.columns = [_Joined(source, place) for place in range(len(joined.columns))]
    return joined


class _Joined(Column):
    """One column of every source, end to end. Nothing is copied to make it."""

    def __init__(self, mix: Parts, place: int) -> None:
        tables: list[Any] = [part.source for part in mix.parts]
        self._mix, self._place = mix, place
        self._columns: list[Column] = [table.columns[place] for table in tables]
        self.layout, self.row_bytes = self._columns[0].layout, self._columns[0].row_bytes
        checks = [column.is_untouched for column in self._columns]
        has_subset = any(table.subset is not None for table in tables)  # which could be edited
        self.is_untouched = lambda: not has_subset and all(check() for check in checks)

    def gather(self, rows: Indices, allocate: Allocate | None) -> Any:
        memory = self.empty(len(rows), allocate)
        self.take(rows, np.asarray(memory))
        return torch.as_tensor(memory, device="cpu")

    def has(self, rows: Indices) -> bool:
        return True

    def take(self, rows: Indices, memory: np.ndarray | None = None) -> np.ndarray:
        assert memory is not None
        for part, places in self._mix.split(rows):
            table: Any = part.source
            column, own = table.columns[self._place], table.rows_of(rows[places] - part.first)
            if len(own) == len(rows) and column.has(own):
                column.take(own, memory)
            else:
                memory[places] = column.take(own)
        return memory
