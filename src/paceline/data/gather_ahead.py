"""Prefetching arrays: the rows of several steps are copied at a time, on a helper thread.

The thread makes one NumPy call for each large column, which releases the GIL. All else, and all
that torch does, stays on the loop's thread. A column that may have been edited is gathered at its
step. So whether and when a batch was gathered ahead never shows in its values.
"""

import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import accumulate, chain, pairwise
from time import perf_counter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from paceline.data.collate import Allocate
from paceline.data.sources.arrays import Column, Columns
from paceline.data.spec import BatchSpec

_SLOW = 2e-4  # seconds; a loop that comes back sooner has no work to hide the copying behind
_FIRST_STEPS = 3  # so many slow steps are gathered in place, as a loop may replan on every step
_CHUNK = 2**23  # bytes; a chunk ends with the step that reaches this
_MOST_STEPS = 128  # in a chunk
_WORTH_A_THREAD = 2**18  # bytes; fewer are copied sooner than a thread wakes
_MOST_KEPT = 2**26  # bytes of chunks that live on because the loop keeps some of their batches
_ALIGNMENT = 16  # bytes, as of any new array; the rounding of BLAS can depend on it

Batches = Iterator[tuple[BatchSpec, Any]]


def gather_ahead(source: Columns, specs: Iterator[BatchSpec], allocate: Allocate | None) -> Batches:
    """Each spec with its batch, just as if that were gathered when it is asked for."""
    if row_bytes := sum(column.row_bytes for column in source.columns if column.is_untouched()):
        return chain.from_iterable(_stretches(source, specs, allocate, row_bytes))
    return ((spec, source.gather(spec.items, allocate)) for spec in specs)


def _stretches(
    source: Columns, specs: Iterator[BatchSpec], allocate: Allocate | None, row_bytes: int
) -> Iterator[Batches]:
    """While the loop works through one chunk, the helper fills the next."""
    yield _until_slow(source, specs, allocate)
    failures: list[Exception] = []
    batches: Batches = iter(())
    with closing(_Helper()) as helper:
        for group in _groups(specs, row_bytes, failures):
            following = _Chunk(source, group, allocate, helper).batches()
            yield batches
            batches = following
        yield batches
    if failures:
        raise failures.pop()


def _until_slow(source: Columns, specs: Iterator[BatchSpec], allocate: Allocate | None) -> Batches:
    slow = 0
    for spec in specs:
        batch, left = source.gather(spec.items, allocate), perf_counter()
        yield spec, batch
        if perf_counter() - left > _SLOW and (slow := slow + 1) == _FIRST_STEPS:
            return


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
        self.shared: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()  # by batches

    @property
    def is_here(self) -> bool:
        """False in a forked child, which has none of its parent's threads."""
        return os.getpid() == self._process

    def close(self) -> None:
        """It does not wait, as the garbage collector may call it anywhere, even on that thread."""
        if self.is_here:
            self.shutdown(wait=False, cancel_futures=True)


class _Chunk:
    """The rows of some steps, for those columns that have not been edited."""

    def __init__(
        self, source: Columns, specs: list[BatchSpec], allocate: Allocate | None, helper: _Helper
    ) -> None:
        self._source, self._specs, self._allocate, self._helper = source, specs, allocate, helper
        self._spans = list(pairwise(accumulate([len(spec.items) for spec in specs], initial=0)))
        self._memory: dict[Column, Any] = {}
        self._large: dict[Column, np.ndarray] = {}  # some of that memory, for the helper to fill
        self._job: Future[None] | None = None
        try:
            self._start()
        except Exception:  # gathering in place will meet it again, at the step that is to blame
            self._memory, self._large = {}, {}

    def _start(self) -> None:
        source, helper = self._source, self._helper
        rows = self._rows = source.rows_of(np.concatenate([spec.items for spec in self._specs]))
        is_kept = sum(each.nbytes for each in helper.shared.values()) > _MOST_KEPT
        if is_kept or not source.columns[0].has(rows):
            return
        for column in source.columns:
            if column.is_untouched():
                memory = self._memory[column] = column.empty(len(rows), self._allocate)
                if (target := np.asarray(memory)).nbytes < _WORTH_A_THREAD:
                    column.take(rows, target)
                else:
                    self._large[column] = target
        if len(self._specs) > 1:
            helper.shared.update((id(target), target) for target in self._large.values())
        if self._large and helper.is_here:
            self._job = helper.submit(self._fill)

    def _fill(self) -> None:
        for column, target in self._large.items():
            column.take(self._rows, target)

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

    def batches(self) -> Batches:
        source, allocate, parts = self._source, self._allocate, self._parts()
        for place, spec in enumerate(self._specs):
            rows = spec.items
            if source.subset is not None:  # its indices can be edited too
                rows, (start, stop) = source.subset[rows], self._spans[place]
                if parts and rows.tobytes() != self._rows[start:stop].tobytes():
                    parts = {}
            batch = []
            for column in source.columns:
                if column in parts and column.is_untouched():
                    batch.append(parts[column][place])
                else:
                    batch.append(column.gather(rows, allocate))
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
