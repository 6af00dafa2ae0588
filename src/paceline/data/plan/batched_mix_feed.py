"""The feed of a Mix with `per_batch` whose sources have samplers of their own."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from paceline.data.plan.combined_feed import CombinedFeed
from paceline.data.plan.index_shapes import IndexShapes
from paceline.data.read.reader import Reader
from paceline.data.sources import combined
from paceline.data.sources.combined import Mix
from paceline.data.sources.identity import files_of
from paceline.data.spec import BatchSpec
from paceline.timeline import changes as plan_changes
from paceline.timeline.batch_mixing import MixedBatches, SourceBatches
from paceline.timeline.changes import Change, Load
from paceline.timeline.checks import ByEpoch, Indices, integer
from paceline.timeline.keys import key
from paceline.timeline.segments import ByStep, Limits, Shape
from paceline.timeline.shuffle import Permutation


class BatchedMixFeed(CombinedFeed):
    """Each source gives the batches that a plan of its own would, pass after pass."""

    def __init__(
        self,
        reader: Reader,
        samplers: Mapping[str, Any],
        batch_size: ByEpoch,
        max_steps: ByEpoch,
        limits: Limits,
    ) -> None:
        mix = _checked(reader.dataset(0), samplers)
        size, firsts, unset = _one_size(batch_size), combined.firsts_of(mix), ByEpoch("", None)
        self._take_in(mix)
        self._is_sampled, self._lanes, sources = True, [], []
        self._passes: dict[str, IndexShapes] = {}
        for name, data in mix._sources.items():
            own = Reader(data, None, None, key(reader.seed, f"source {name}"))
            passes = self._passes[name] = IndexShapes(own, samplers.get(name), unset, unset)
            sources.append(SourceBatches(name, firsts[name], passes, size, own.seed))
            cut = f", in batches of {size}" * (passes(0).bounds is None)
            self._orders[name] = f"{passes(0).sampler}{cut}"
        if size and all(passes(0).bounds is not None for passes in self._passes.values()):
            raise ValueError("the sampler of every source makes its batches; leave out batch_size")

        # By default, an epoch is one pass over each source.
        counts = {source.path: ByStep((0,), (len(source.bounds(0)) - 1,)) for source in sources}
        tables = self._tables[""] = mix._weights if mix._has_weights else counts
        length = mix._length if mix._has_length else sum(int(s.bounds(0)[-1]) for s in sources)
        shape = Shape(None, None, population=len(mix), files=files_of(mix), follows_weights=True)
        self._batches = MixedBatches(tables, sources, length, max_steps, shape)
        self._lay_out(reader, self._batches, limits)
        for passes in self._passes.values():
            passes.note_inputs()

    def replanned(self, changes: list[Change], load: Load | None = None) -> Self:
        if not changes:
            return self
        feed, changes = self._copy(), [self._resolved(change, load) for change in changes]
        shapes = feed._batches = self._batches.reweighted(changes)
        changes = [change | {"sampler": shapes} for change in changes]
        feed.timeline = plan_changes.amended(self.timeline, changes, lambda _: shapes)
        return feed

    def outdated(self, epoch: int) -> str | None:
        changed = (name for name, passes in self._passes.items() if passes.has_changed_input(0))
        return next((f"the sampler of source {name!r}" for name in changed), None)

    def _check_change(self, change: Change) -> None:
        if "sampler" in change:
            raise ValueError("each source of this Mix has a sampler of its own; change the weights")

    def _totals(self) -> list[tuple[str, int, int]]:
        samples = self._batches.samples_before(self.timeline.total_steps)
        return list(zip(self._paths, self._data._sizes.values(), samples, strict=True))

    def _keeps_batches(self, spec: BatchSpec) -> bool:
        return True

    def _other_batches(self, spec: BatchSpec, own_key: int) -> Iterator[Indices]:
        """Those of the same source."""
        ((source, own),) = self._batches.locate(spec.step, spec.step + 1)
        numbers = source.same_pass(own)
        places = Permutation(len(numbers), own_key).between(0, len(numbers)).tolist()
        return (source.batch(numbers[place]) for place in places if numbers[place] != own)


def _checked(data: Any, samplers: Mapping[str, Any]) -> Mix:
    if not (isinstance(data, Mix) and data._per_batch):
        raise TypeError(
            "sampler is a dict, which gives each source of a Mix its own; for that, the plan's "
            "data must be a Mix with per_batch=True"
        )
    combined.by_name("sampler", samplers, list(data._sources))
    if nested := [name for name, source in data._sources.items() if isinstance(source, Mix)]:
        raise TypeError(
            f"source {nested[0]!r} is a Mix, and with samplers by source, each must be one "
            "dataset; put its sources into the outer Mix, or use a ConcatDataset"
        )
    return data


def _one_size(batch_size: ByEpoch) -> int | None:
    if not batch_size.is_steady(0) or isinstance(size := batch_size(0), ByStep):
        raise TypeError(
            "with samplers by source, batch_size is one number, for the sources whose samplers "
            "make no batches"
        )
    return None if size is None else integer("batch_size", size)
