"""The feed of data that is read by index: the sampler's order, cut where the timeline says."""

from collections.abc import Callable, Iterator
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
from paceline.timeline.checks import ENDLESS, ByEpoch, Indices, integer, within
from paceline.timeline.fingerprint import Fingerprint, fingerprint_of
from paceline.timeline.keys import key
from paceline.timeline.samplers import Draw, Recorded, TokenBudget
from paceline.timeline.segments import Limits, Segment, Shape
from paceline.timeline.shuffle import Permutation
from paceline.timeline.skips import Skip, Skips, Span, Wish, among, substitute
from paceline.timeline.timeline import Timeline

# Indices are worked out for about this many positions at once, so that a batch costs one slice.
_BLOCK = 8192
_NEAR = 64  # steps


class IndexFeed:
    """A `Feed` whose specs hold dataset indices."""

    _width = 1  # how many indices go with each position

    def __init__(
        self, reader: Reader, sampler: Any, batch_size: ByEpoch, max_steps: ByEpoch, limits: Limits
    ) -> None:
        self._shapes = IndexShapes(reader, sampler, batch_size, max_steps)
        self._lay_out(reader, self._shapes, limits)
        self._shapes.note_inputs()

    def _lay_out(self, reader: Reader, shapes: Callable[[int], Shape], limits: Limits) -> None:
        self.reader, self.seed = reader, reader.seed
        self.timeline, self.skips = Timeline(shapes, limits), Skips()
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
            count = min(stop - step, segment.steps - index, _BLOCK // (average * self._width) + 1)
            cuts = segment.cuts(index, index + count)
            first, block = cuts[0], self._block(segment, step, cuts)
            for low, high in pairwise(cuts):
                yield new(BatchSpec, (step, number, low, edge, block[low - first : high - first]))
                step += 1

    def epoch_specs(self, number: int, skip: int = 0) -> Iterator[BatchSpec]:
        epoch = self.timeline.epoch(within("epoch", number, self.timeline.epochs))
        return self.specs(epoch.first_step + skip, epoch.first_step + epoch.steps)

    def steps_of(self, index: int) -> list[int]:
        if not 0 <= integer("index", index, least=None) < (count := self._population()):
            raise IndexError(f"there is no sample {index}; the data has samples 0 to {count - 1}")
        # It can be a substitute only where a step or another sample is skipped.
        steps = set(self._planned_steps_of(np.append(self.skips.samples, index)))
        for start, stop in self.skips.steps:
            steps.update(range(start, min(stop, self.timeline.total_steps)))
        if self.skips:
            steps = {step for step in steps if index in next(self.specs(step, step + 1)).items}
        return sorted(steps)

    def _planned_steps_of(self, indices: Indices) -> Iterator[int]:
        timeline = self.timeline
        for epoch in range(timeline.epochs_touched(timeline.total_steps)):
            positions = self._draw(epoch).find(indices, timeline.positions_used(epoch))
            yield from (timeline.step_at(epoch, position) for position in positions.tolist())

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
        if keeps_batches := self._keeps_batches(spec):
            spec = self._whole_batch(spec)
        is_skipped = skips.has_samples(spec.items, step) | all_of_it
        if keeps_batches:  # that leaves the other sources of a Zip
            is_skipped.reshape(-1, self._width)[:, 0] = False
        places = np.flatnonzero(is_skipped)
        if not places.size:
            return spec
        items, avoided = spec.items.copy(), self._suspect(step)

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

    def _keeps_batches(self, spec: BatchSpec) -> bool:
        """Whether the user's sampler made this batch, by rules that a substitute could break."""
        shape = self.timeline.shape_of(spec.epoch)
        is_users = isinstance(shape.sampler, Recorded) and shape.bounds is not None
        return is_users and spec.step >= self.skips.keeps_batches_from

    def _whole_batch(self, spec: BatchSpec) -> BatchSpec:
        """It without its skipped samples or, if that leaves none, another of the sampler's."""
        skips, step = self.skips, spec.step
        items = spec.items[~(skips.has_samples(spec.indices, step) | skips.has_step(step))]
        others = self._other_batches(spec, key(self.seed, "skip", step, skips.redraws.get(step, 0)))
        while not len(items):
            if (other := next(others, None)) is None:
                raise ValueError(f"the sampler has no other batch to put into step {step}")
            other = other[~skips.has_samples(other, step)]
            items = np.resize(spec.items, (len(other), *spec.items.shape[1:]))
            items.reshape(-1, self._width)[:, 0] = other
        return spec._replace(items=items, edge=max(spec.edge, spec.position + len(items)))

    def _other_batches(self, spec: BatchSpec, own_key: int) -> Iterator[Indices]:
        """The epoch's batches that are not skipped: first those far from it, and of its size."""
        draw, (_, own) = self._draw(spec.epoch), self.timeline.locate(spec.step)
        assert draw.bounds is not None
        starts, sizes = draw.bounds[:-1], np.diff(draw.bounds)
        steps = spec.step - own + np.arange(len(sizes))
        is_near = _in_spans(starts, self._suspect(spec.step))
        is_bad = _in_spans(steps, self.skips.known_at(spec.step)) | (steps == spec.step)
        chance = Permutation(len(sizes), own_key).between(0, len(sizes))
        for place in np.lexsort((chance, sizes != sizes[own], is_near)).tolist():
            if not is_bad[place]:
                yield draw.between(starts[place], starts[place] + sizes[place])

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


def _in_spans(values: Indices, spans: list[Span]) -> Any:
    inside = np.zeros(len(values), bool)
    for start, stop in spans:
        inside |= (start <= values) & (values < stop)
    return inside
