"""The feed of data that is read by index: the sampler's order, cut where the timeline says."""

from collections.abc import Iterator
from copy import copy
from itertools import pairwise
from typing import Any, Self

import numpy as np

from paceline.data.plan.feed import Learned
from paceline.data.plan.index_shapes import IndexShapes
from paceline.data.read.reader import Reader
from paceline.data.sources.identity import checksums
from paceline.data.spec import BatchSpec
from paceline.store import skipping
from paceline.timeline import changes as plan_changes
from paceline.timeline.changes import Change, Load
from paceline.timeline.checks import ENDLESS, ByEpoch, Indices, within
from paceline.timeline.fingerprint import Fingerprint, fingerprint_of
from paceline.timeline.keys import key
from paceline.timeline.samplers import Draw, TokenBudget
from paceline.timeline.segments import Limits, Segment
from paceline.timeline.skips import Skip, Skips, Span, Wish, among, substitute
from paceline.timeline.timeline import Timeline

# Indices are worked out for about this many positions at once, so that a batch costs one slice.
_BLOCK = 8192
_NEAR = 64  # steps


class IndexFeed:
    """A `Feed` whose specs hold dataset indices."""

    def __init__(
        self, reader: Reader, sampler: Any, batch_size: ByEpoch, max_steps: ByEpoch, limits: Limits
    ) -> None:
        self.reader, self.seed = reader, reader.seed
        self._shapes = IndexShapes(reader, sampler, batch_size, max_steps)
        self.timeline, self.skips = Timeline(self._shapes, limits), Skips()
        self._shapes.note_inputs()
        self._latest: tuple[int, Any, Draw] | None = None  # an epoch, its sampler and its order

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def specs(self, start: int = 0, stop: int = ENDLESS) -> Iterator[BatchSpec]:
        specs = self._planned(start, stop)
        return map(self._substituted, specs) if self.skips else specs

    def _planned(self, start: int, stop: int) -> Iterator[BatchSpec]:
        new = tuple.__new__  # three times as fast as BatchSpec(...)
        step, stop = start, min(stop, self.timeline.total_steps)
        while step < stop:
            segment = self.timeline.segment_at(step)
            number, index, edge = segment.epoch, step - segment.first_step, segment.size
            average = -(-segment.samples // segment.steps)
            count = min(stop - step, segment.steps - index, _BLOCK // average + 1)
            cuts = segment.cuts(index, index + count)
            first, block = cuts[0], self._block(segment, step, cuts)
            for low, high in pairwise(cuts):
                yield new(BatchSpec, (step, number, low, edge, block[low - first : high - first]))
                step += 1

    def epoch_specs(self, number: int, skip: int = 0) -> Iterator[BatchSpec]:
        epoch = self.timeline.epoch(within("epoch", number, self.timeline.epochs))
        return self.specs(epoch.first_step + skip, epoch.first_step + epoch.steps)

    def last_epoch(self, wanted: int) -> int:
        return min(wanted, self.timeline.epochs - 1)

    def fingerprint(self) -> Fingerprint:
        return fingerprint_of(self.timeline, self.seed)

    def checksums(self) -> dict[str, str]:
        return checksums(self.reader.parts["dataset"])

    def learned(self, steps: int) -> Learned:
        return []

    def knowing(self, learned: Learned) -> Self:
        return self

    def changed(self, change: Change, load: Load | None = None) -> Self:
        self._check_change(change)
        plan_changes.check_fits(self.timeline, change)
        if load and "sampler" in change:  # it is read from its files only when its epoch is
            self.replanned([load(change)])
        feed = self.replanned([change], load)
        plan_changes.check_has_effect(feed.timeline, change)
        return feed

    def replanned(self, changes: list[Change], load: Load | None = None) -> Self:
        if not changes:
            return self
        feed = self._copy()
        feed.timeline = plan_changes.amended(
            self.timeline, changes, self._shapes.with_sampler, load
        )
        return feed

    def check_skip(self, skip: Skip) -> None:
        skipping.check_bounds(skip, self.timeline.total_steps, self._population())
        trial = self.skipping([skip | {"step": 0}])
        for start, _ in skip.get("steps", [])[:1] or [(skip["step"], None)]:
            list(trial.specs(start, start + 1))  # the epoch may have nothing to put in

    def skipping(self, skips: list[Skip]) -> Self:
        feed = self._copy()
        feed.skips = self.skips.adding(skips)
        return feed

    def weights(self, step: int) -> dict[str, float] | None:
        return None

    def sources_of(self, indices: Indices) -> list[str] | None:
        return None

    def notes(self) -> list[str]:
        steps, samples = self.skips.step_count, len(self.skips.samples)
        text = f"Skipped, with others in their place: {steps:,} steps and {samples:,} samples."
        return [text] if self.skips else []

    def outdated(self, epoch: int) -> str | None:
        return self._shapes.outdated(epoch, self.timeline)

    def iterates(self, value: Any) -> bool:
        return False

    def _copy(self) -> Self:
        feed = copy(self)
        feed._latest = self._latest  # an epoch's order can take long to work out
        return feed

    def _draw(self, number: int) -> Draw:
        shape, latest = self.timeline.shape_of(number), self._latest
        if latest is None or latest[0] != number or latest[1] is not shape.sampler:
            draw = shape.sampler._draw(shape.population, key(self.seed, "order", number))
            latest = self._latest = number, shape.sampler, draw
        return latest[2]

    def _block(self, segment: Segment, step: int, cuts: list[int]) -> Indices:
        """The items of the segment's steps from `step` on, which start and end at `cuts`."""
        number, edge = segment.epoch, segment.size
        block = self._draw(number).between(cuts[0], min(cuts[-1], edge))
        if cuts[-1] > edge:
            block = np.concatenate([block, self._draw(number + 1).between(0, cuts[-1] - edge)])
        return block

    def _check_change(self, change: Change) -> None:
        plan_changes.check_no_weights(change, "the data is not a Mix")

    def _population(self) -> int:
        segments = self.timeline.segments[: 1 if self.reader.has_fixed_size else None]
        return max(segment.shape.population or 0 for segment in segments)

    def _substituted(self, spec: BatchSpec) -> BatchSpec:
        """The spec, with other samples in the place of those that are skipped."""
        skips, step, planned = self.skips, spec.step, spec.items
        all_of_it = skips.has_step(step)
        if not (all_of_it or len(skips.samples)):
            return spec
        places = np.flatnonzero(skips.has_samples(planned, step) | all_of_it)
        if not places.size:
            return spec
        items, avoided = planned.copy(), self._suspect(step)

        def allowed(indices: Indices) -> Any:
            return ~(skips.has_samples(indices, step) | (all_of_it and among(indices, planned)))

        for place in places.tolist():
            index = self._substitute(
                spec, place, allowed, lambda each: ~among(each, items), avoided
            )
            if index is None:
                raise ValueError(
                    f"epoch {spec.epoch} has no other sample that fits into step {step}"
                )
            items.flat[place] = index
        return spec._replace(items=items)

    def _substitute(
        self, spec: BatchSpec, place: int, allowed: Wish, is_new: Wish, avoided: list[Span]
    ) -> int | None:
        """Another sample of the same epoch for this place, if possible one that the step lacks."""
        number, position = spec.epoch, spec.position + place
        if position >= spec.edge:
            number, position = number + 1, position - spec.edge
        sampler = self.timeline.shape_of(number).sampler

        def fits(indices: Indices) -> Any:
            mask, is_budget = allowed(indices), isinstance(sampler, TokenBudget)
            return mask & sampler._fits(indices, len(spec.items)) if is_budget else mask

        wishes: list[Wish] = [lambda indices: fits(indices) & is_new(indices), fits]
        own = key(self.seed, "skip", number, position, self.skips.redraws.get(spec.step, 0))
        return substitute(self._draw(number), own, wishes, avoided if number == spec.epoch else ())

    def _suspect(self, step: int) -> list[Span]:
        """The positions that a skipped step takes no substitutes from, as bad data comes in runs.

        Those are its surroundings, and earlier skipped steps. Later skips must not change it.
        """
        timeline = self.timeline
        if not self.skips.has_step(step):
            return []
        (low, high), first = timeline.positions(step), step - timeline.locate(step)[1]
        reach = min(_NEAR * (high - low), timeline.segment_at(step).size // 4)
        return [(low - reach, high + reach)] + [
            (timeline.positions(max(start, first))[0], timeline.positions(stop - 1)[1])
            for start, stop in self.skips.before(step)
            if stop > first
        ]
