"""Prefetching arrays: a helper thread copies the rows of several steps at a time.

The thread makes one NumPy call for each column, which releases the GIL. All else, and all that
torch does, stays on the loop's thread. A column that may have been edited is gathered at its step.
"""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
import torch

from paceline.data.collate import Allocate
from paceline.data.sources.arrays import Column, Columns
from paceline.data.spec import BatchSpec

_CHUNK = 2**22  # bytes; a chunk ends with the step that reaches this
_MOST_STEPS = 128  # in a chunk
_WORTH_A_THREAD = 2**18  # bytes; fewer are copied sooner than a thread wakes
_FIRST_STEPS = 2  # are gathered in place, as a loop may change its plan on every step
_ALIGNMENT = 16  # bytes, as of any new array; the rounding of BLAS can depend on it


def gather_ahead(
    source: Columns, specs: Iterator[BatchSpec], allocate: Allocate | None
) -> Iterator[tuple[BatchSpec, Any]]:
    """Each spec with its batch, just as if that were gathered when it is asked for."""
    for spec in islice(specs, _FIRST_STEPS):
        yield spec, source.gather(spec.items, allocate)
    row_bytes = sum(column.row_bytes for column in source.columns if column.is_untouched())
    if not row_bytes:
        for spec in specs:
            yield spec, source.gather(spec.items, allocate)
        return
    failures: list[Exception] = []
    helper = _Helper()
    try:
        previous = None
        for group in _groups(specs, row_bytes, failures):
            chunk = _Chunk(source, group, allocate, helper)
            if previous is not None:
                yield from previous.batches()
            previous = chunk
        if previous is not None:
            yield from previous.batches()
    finally:
        helper.close()
    if failures:
        raise failures[0]


def _groups(
    specs: Iterator[BatchSpec], row_bytes: int, failures: list[Exception]
) -> Iterator[list[BatchSpec]]:
    """The specs of each chunk. Chunks start short, so that little is lost if the loop ends soon."""
    group: list[BatchSpec] = []
    size, most = 0, _FIRST_STEPS
    try:
        for spec in specs:
            group.append(spec)
            size += len(spec.items) * row_bytes
            if size >= _CHUNK or len(group) == most:
                yield group
                group, size, most = [], 0, min(2 * most, _MOST_STEPS)
    except Exception as error:  # it belongs to a later step, so it waits for its turn
        failures.append(error)
    if group:
        yield group


class _Helper(ThreadPoolExecutor):
    """One thread, which starts with its first job."""

    def __init__(self) -> None:
        super().__init__(1, "paceline-gather")
        self._process = os.getpid()

    @property
    def is_here(self) -> bool:
        """False in a forked child, which has none of its parent's threads."""
        return os.getpid() == self._process

    def close(self) -> None:
        if self.is_here:
            with suppress(RuntimeError):  # the garbage collector may call this on the thread itself
                self.shutdown(cancel_futures=True)


class _Chunk:
    """The rows of some steps, for those columns that have not been edited."""

    def __init__(
        self, source: Columns, specs: list[BatchSpec], allocate: Allocate | None, helper: _Helper
    ) -> None:
        self._source, self._specs, self._allocate, self._helper = source, specs, allocate, helper
        self._spans = list(pairwise(accumulate((len(spec.items) for spec in specs), initial=0)))
        self._memory: dict[Column, Any] = {}
        self._targets: dict[Column, np.ndarray] = {}  # the same memory, for NumPy
        self._job: Future[None] | None = None
        try:
            self._start()
        except Exception:  # gathering in place will meet it again, at the step that is to blame
            self._memory, self._targets = {}, {}

    def _start(self) -> None:
        self._rows = self._source.rows_of(np.concatenate([spec.items for spec in self._specs]))
        for column in self._source.columns:
            if column.is_untouched() and column.has(self._rows):
                self._memory[column] = column.empty(len(self._rows), self._allocate)
        self._targets = {column: np.asarray(memory) for column, memory in self._memory.items()}
        if sum(each.nbytes for each in self._targets.values()) >= _WORTH_A_THREAD:
            self._job = self._helper.submit(self._fill) if self._helper.is_here else None

    def _fill(self) -> None:
        for column, target in self._targets.items():
            column.fill(target, self._rows)

    def _parts(self) -> dict[Column, list[torch.Tensor]]:
        """Wait for the rows, and cut them into a tensor for each step."""
        try:
            if self._job is None or not self._helper.is_here or self._job.cancel():
                self._fill()
            else:
                self._job.result()
        except Exception:  # likewise
            return {}
        with torch.inference_mode(False):  # a later step may need gradients
            return {column: _cut(memory, self._spans) for column, memory in self._memory.items()}

    def batches(self) -> Iterator[tuple[BatchSpec, Any]]:
        source, allocate, parts = self._source, self._allocate, self._parts()
        for place, spec in enumerate(self._specs):
            rows = source.rows_of(spec.items)
            if parts and rows is not spec.items:  # a Subset's indices can be edited too
                start, stop = self._spans[place]
                parts = parts if rows.tobytes() == self._rows[start:stop].tobytes() else {}
            batch = [
                parts[column][place]
                if column in parts and column.is_untouched()
                else column.gather(rows, allocate)
                for column in source.columns
            ]
            yield spec, source.assemble(batch)


def _cut(memory: Any, spans: list[tuple[int, int]]) -> list[torch.Tensor]:
    """Each gets a storage of its own, so that to save or pickle one does not write them all."""
    if isinstance(memory, torch.Tensor):  # torch tracks the copies from pinned memory by storage
        return [memory[start:stop] for start, stop in spans]
    stride = memory.strides[0]
    return [
        torch.from_numpy(memory[a:b].copy() if a * stride % _ALIGNMENT else memory[a:b])
        for a, b in spans
    ]
