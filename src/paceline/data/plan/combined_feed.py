"""The feed of a Mix or a Zip, whose sources run on across epochs."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from paceline.data.plan.index_feed import IndexFeed
from paceline.data.plan.index_shapes import order_of
from paceline.data.read.reader import Reader
from paceline.data.sources import combined
from paceline.data.sources.combined import Mix, Zip
from paceline.data.spec import BatchSpec
from paceline.timeline import weights
from paceline.timeline.changes import Change, Load, check_no_weights
from paceline.timeline.checks import ByEpoch, Indices
from paceline.timeline.describe import describe_sources
from paceline.timeline.fingerprint import Fingerprint
from paceline.timeline.keys import key
from paceline.timeline.mixing import BatchMixture, Mixture, Passes
from paceline.timeline.samplers import InOrder
from paceline.timeline.segments import ByStep, Limits, Segment
from paceline.timeline.skips import Skip, Span, Wish, substitute

_NO_SAMPLER = (
    "a sampler cannot choose the samples of a Mix that has weights, a length or per_batch, "
    "for those would be ignored; to use a part of a source, give the Mix a Subset of it. With "
    "per_batch, each source can have its own: sampler={name: sampler}"
)


class _Lane(NamedTuple):
    """A Mix, or one source of a Zip. It gives `ratio` samples for each that a step counts."""

    order: Passes | Mixture
    ratio: int


class CombinedFeed(IndexFeed):
    """Indices number the samples of all sources in a row.

    A sampler, if there is one, picks from the Mix or from the Zip's first source, as from any data.
    """

    def __init__(
        self, reader: Reader, sampler: Any, batch_size: ByEpoch, max_steps: ByEpoch, limits: Limits
    ) -> None:
        data = reader.dataset(0)
        if sampler is not None and not combined.takes_sampler(data):
            raise ValueError(_NO_SAMPLER)
        self._is_sampled = sampler is not None or not isinstance(combined.leading(data), Mix)
        super().__init__(reader, sampler, batch_size, max_steps, limits)
        self._take_in(data)
        if isinstance(data, Zip):
            firsts = combined.firsts_of(data)
            given = [(data._sources[n], n, firsts[n], data._ratios[n]) for n in firsts]
        else:
            given = [(data, "", 0, 1)]
        self._lanes = [_Lane(self._order(*each), each[3]) for each in given[self._is_sampled :]]
        weighted = [path for tables in self._tables.values() for path in tables]
        if any(len(set(paths)) < len(paths) for paths in (self._paths, weighted)):
            raise ValueError("two sources have the same path; take the dots out of their names")
        self._follow(0)

    def _take_in(self, data: Mix | Zip) -> None:
        self._data, leaves = data, list(combined.leaves_of(data))
        self._paths = [".".join(names) for names, *_ in leaves]
        self._bounds = [*(first for _, first, *_ in leaves), sum(data._sizes.values())]
        self._width = sum(data._ratios.values()) if isinstance(data, Zip) else 1
        self._orders = {".".join(names): str(order_of(source)) for names, *_, source in leaves}
        self._tables: dict[str, dict[str, ByStep]] = {}  # the weights of each Mix, by its path

    def _order(self, data: Any, path: str, first: int, ratio: int) -> Passes | Mixture:
        if not isinstance(data, Mix):
            size = self._bounds[bisect_right(self._bounds, first)] - first
            return Passes(path, first, size, order_of(data), self.seed)
        if path and data._length != len(data) and data is not combined.leading(self._data):
            raise ValueError(
                f"source {path!r} is a Mix with a length, but does not set the epoch; leave it out"
            )
        paths = {name: f"{path}.{name}" if path else name for name in data._sources}
        tables = self._tables[path] = {paths[name]: data._weights[name] for name in paths}
        parts = [
            self._order(data._sources[name], paths[name], first + own, ratio)
            for name, own in combined.firsts_of(data).items()
        ]
        return BatchMixture(tables, parts, ratio) if data._per_batch else Mixture(tables, parts)

    def _follow(self, start: int) -> None:
        """Make the orders follow the timeline, which is new from this step on."""
        self._lanes = [
            _Lane(order.following(self.timeline, partial(self._drawn, ratio), start), ratio)
            for order, ratio in self._lanes
        ]

    def _drawn(self, ratio: int, step: int) -> int:
        return ratio * self.timeline.samples_before(step)

    def _block(self, segment: Segment, step: int, cuts: list[int]) -> Indices:
        columns = [super()._block(segment, step, cuts)] if self._is_sampled else []
        shift = segment.first_sample - segment.start
        for order, ratio in self._lanes:
            columns.append(order.of_steps(step, [(cut + shift) * ratio for cut in cuts]))
        if isinstance(self._data, Mix):
            return columns[0]
        return np.hstack([column.reshape(cuts[-1] - cuts[0], -1) for column in columns])

    def _planned_steps_of(self, indices: Indices) -> Iterator[int]:
        if self._is_sampled:
            yield from super()._planned_steps_of(indices)
        for order, ratio in self._lanes:
            drawn = partial(self._drawn, ratio)
            yield from order.steps_of(indices, drawn, self.timeline.total_steps)

    def fingerprint(self) -> Fingerprint:
        tables = {
            mix: {path: table._as_data() for path, table in own.items()}
            for mix, own in self._tables.items()
        }
        sources = _described(self._data, self._orders)
        own = {"sources": sources, "weights": tables, "indices": self._population()}
        return super().fingerprint() | own

    def weights(self, step: int) -> dict[str, float] | None:
        found = (weights.in_force(own, self.timeline, step)[0] for own in self._tables.values())
        return {path: float(weight) for own in found for path, weight in own.items()} or None

    def sources_of(self, indices: Indices) -> list[str] | None:
        return combined.names_of(self._data, indices)

    def notes(self) -> list[str]:
        return [*describe_sources(self._totals()), *super().notes()]

    def _totals(self) -> list[tuple[str, int, int]]:
        steps = self.timeline.total_steps
        samples = self.timeline.samples_before(steps)
        rows = [row for order, n in self._lanes for row in order.totals(steps, n * samples)]
        if self._is_sampled and isinstance(self._data, Zip):
            rows.insert(0, (next(iter(self._data._sources)), len(self._data), samples))
        return rows

    def replanned(self, changes: list[Change], load: Load | None = None) -> Self:
        if not changes:
            return self
        feed = super().replanned([self._resolved(change, load) for change in changes], load)
        feed._follow(changes[0]["step"])
        return feed

    def _check_change(self, change: Change) -> None:
        if "sampler" in change and not self._is_sampled:
            raise ValueError("a Mix follows its weights, and takes no sampler; change the weights")
        if not self._tables:
            has_mix = isinstance(combined.leading(self._data), Mix)
            reason = "the plan's sampler takes their place" if has_mix else "the Zip has no Mix"
            check_no_weights(change, reason)

    def _resolved(self, change: Change, load: Load | None) -> Change:
        """The change, with each weight under the full path of its source."""
        paths = [path for tables in self._tables.values() for path in tables]
        resolved = {}
        for name, value in change.items():
            if name.startswith(weights.PREFIX):
                name = weights.PREFIX + weights.resolved(name.removeprefix(weights.PREFIX), paths)
                value = load(value) if load else value
            resolved[name] = value
        return resolved

    def _population(self) -> int:
        return self._bounds[-1]

    def check_skip(self, skip: Skip) -> None:
        skipped = np.diff(self.skips.adding([skip]).samples.searchsorted(self._bounds))
        if (used_up := np.flatnonzero(skipped == np.diff(self._bounds))).size:
            raise ValueError(
                f"that would skip every sample of source {self._paths[used_up[0]]!r}, and leave "
                "none to put in their place; to leave out a source of a Mix, set its weight to 0"
            )
        super().check_skip(skip)

    def _substitute(
        self, spec: BatchSpec, place: int, allowed: Wish, is_new: Wish, avoided: list[Span]
    ) -> int | None:
        """Another sample of the same source."""
        source = bisect_right(self._bounds, spec.items.flat[place])
        first, stop = self._bounds[source - 1 : source + 1]
        row, column = divmod(place, spec.items.size // len(spec.items))
        if self._is_sampled and not column:
            return super()._substitute(
                spec,
                row,
                lambda each: allowed(each) & (first <= each) & (each < stop),
                is_new,
                avoided,
            )
        wishes: list[Wish] = [
            lambda indices: allowed(indices) & is_new(indices),
            allowed,
            # A skipped step may hold all of a small source.
            lambda indices: ~self.skips.has_samples(indices, spec.step),
        ]
        draw = InOrder(range(first, stop))._draw(stop, 0)
        again = self.skips.redraws.get(spec.step, 0)
        return substitute(draw, key(self.seed, "skip in source", spec.step, place, again), wishes)


def _described(data: Mix | Zip, orders: dict[str, str], path: str = "") -> list[list[str]]:
    """Each source's path and what it is, after those of the Mix or Zip that it is in."""
    if isinstance(data, Zip):
        rows = [[path, f"a Zip with the ratios {data._ratios}"]]
    else:
        rows = [[path, "a Mix with per_batch" if data._per_batch else "a Mix"]]
    for name, source in data._sources.items():
        own = f"{path}.{name}" if path else name
        if isinstance(source, Mix):
            rows += _described(source, orders, own)
        else:
            rows.append([own, f"{data._sizes[name]} samples in the order {orders[own]}"])
    return rows
