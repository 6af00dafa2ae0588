"""Prefetching files: data that has a method `_prefetcher` is told which samples are to come."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

from paceline.data.spec import BatchSpec
from paceline.timeline.checks import Indices

THREADS = 8

_MOST_STEPS = 256
_AT_ONCE = 4  # steps, so that the first batch does not wait for a long look ahead

_pools: list[ThreadPoolExecutor] = []  # one, or none


class Fetch(NamedTuple):
    """Something that is being fetched in the background."""

    future: Future[None]
    share: float  # of all that may be fetched ahead of its use


Prefetch = Callable[[Indices], list[Fetch]]


def in_background(job: Callable[[], None], share: float) -> Fetch:
    """Start a job. Its error is dropped, for the read that needs its result will meet it again."""
    if not _pools:
        _pools.append(ThreadPoolExecutor(THREADS, "paceline-prefetch"))
        # The newest hook runs first. After filelock's, the threads could not finish: a deadlock.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=_end_threads)
    return Fetch(_pools[0].submit(job), share)


def prefetcher(data: Any) -> Prefetch | None:
    """A function that starts to fetch what some samples of the data need, if there is any."""
    if type(data) is Subset and (inner := prefetcher(data.dataset)):
        chosen = np.asarray(data.indices, np.int64) % len(data.dataset)  # type: ignore[arg-type]
        return lambda indices: inner(chosen[indices])
    if hasattr(type(data), "_combines_sources"):
        return _of_sources(data._sources, data._sizes)
    return data._prefetcher() if hasattr(type(data), "_prefetcher") else None


def _of_sources(sources: dict[str, Any], sizes: dict[str, int]) -> Prefetch | None:
    """For a Mix or a Zip, whose indices number the sources' samples one after the other."""
    spans = pairwise(accumulate(sizes.values(), initial=0))
    each = zip(map(prefetcher, sources.values()), spans, strict=True)
    fetching = [(own, span) for own, span in each if own is not None]

    def prefetch(indices: Indices) -> list[Fetch]:
        fetches = []
        for own, (first, stop) in fetching:
            if (some := indices[(indices >= first) & (indices < stop)]).size:
                fetches += own(some - first)
        return fetches

    return prefetch if fetching else None


def reading_ahead(specs: Iterator[BatchSpec], data: Any) -> Iterator[BatchSpec]:
    """The same specs. By the time that one comes, its files have been on their way for a while."""
    prefetch = prefetcher(data)
    return specs if prefetch is None else _ahead(specs, prefetch)


def _ahead(specs: Iterator[BatchSpec], prefetch: Prefetch) -> Iterator[BatchSpec]:
    queue: deque[tuple[BatchSpec, list[Fetch]]] = deque()
    current: list[Fetch] = []
    taken = 0.0
    failure: Exception | None = None
    try:
        while True:
            for _ in range(min(_AT_ONCE, _MOST_STEPS - len(queue))):
                if failure is not None or (queue and taken >= 1):
                    break
                try:
                    spec = next(specs)
                except Exception as error:  # it belongs to a later step, so it waits for its turn
                    failure = error
                else:
                    queue.append((spec, prefetch(spec.items)))
                    taken += sum(fetch.share for fetch in queue[-1][1])
            if not queue:
                break
            spec, current = queue.popleft()
            taken -= sum(fetch.share for fetch in current)
            yield spec
    finally:
        for fetches in (current, *(fetches for _, fetches in queue)):
            for fetch in fetches:
                fetch.future.cancel()
    if failure is not None and not isinstance(failure, StopIteration):
        raise failure


def _end_threads() -> None:
    """Drop the jobs that have not begun. A forked child would inherit the locks of the others."""
    while _pools:
        _pools.pop().shutdown(cancel_futures=True)


# Python waits for every queued job before `atexit` runs, which in an outage takes many minutes.
threading._register_atexit(_end_threads)  # type: ignore[attr-defined]
