"""The plan: which samples every step holds, known before training."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from torch.utils.data import IterableDataset

from paceline.data.plan.batched_mix_feed import BatchedMixFeed
from paceline.data.plan.combined_feed import CombinedFeed
from paceline.data.plan.feed import Feed
from paceline.data.plan.index_feed import IndexFeed
from paceline.data.plan.loader import Loader
from paceline.data.plan.no_data_feed import NoDataFeed
from paceline.data.plan.stream_feed import StreamFeed
from paceline.data.read.reader import Reader
from paceline.data.read.workers.pool import TIMEOUT
from paceline.data.read.zip_reader import ZipReader
from paceline.data.sources.combined import Mix, Zip, by_source
from paceline.data.sources.identity import warn_if_order_is_lost
from paceline.data.sources.stream import Stream, stream_of
from paceline.data.spec import BatchSpec
from paceline.timeline import changes as plan_changes
from paceline.timeline.checks import ByEpoch, Indices, flag, integer, real, within
from paceline.timeline.describe import as_html, blocks_of
from paceline.timeline.intervals import Interval
from paceline.timeline.segments import ByStep, Limits
from paceline.timeline.timeline import Timeline

Counts = int | ByStep | Sequence[int | None] | Callable[[int], int | None] | None
Functions = Callable[[Any], Any] | Mapping[str, Any] | None


class Plan:
    """Which samples every step holds. It is immutable, and all its counts are exact.

    It takes the place of a DataLoader and its sampler. `batch_size`, `sampler` and
    `max_steps_per_epoch` each take one value, a list by epoch whose last entry stays in force, or
    a function of the epoch.

    Args:
        data: Arrays or tensors (one, or a tuple or dict of them), a map-style dataset, a function
            from the epoch to either, a `Mix` or a `Zip`, a `Stream` or an `IterableDataset`.
            With None, it takes only `steps` and `seed`, and every batch is None.
        batch_size: The global batch size: the samples of all ranks and microbatches together.
            With `by_step`, it can also change in mid-epoch.
        epochs, steps, samples: Where the plan ends. The first bound reached wins, and none means
            one epoch. With `samples`, the last batch is cut so that there are exactly so many.
        seed: Decides the order of the samples, their augmentation, and dropout in a `Run`.
            `torch.manual_seed` has no effect on those, so pass the script's seed here too.
        sampler: Which samples an epoch has, in which order: one of paceline's samplers, or any
            torch sampler or batch sampler. By default, `Shuffle()`. For a `Mix` with `per_batch`,
            it may be a dict with one for each source.
        drop_last: Drop the last batch of an epoch if it is short.
        span_epochs: Fill that batch with the first samples of the next epoch instead.
        max_steps_per_epoch: End each epoch after so many steps.
        transform: A function of one sample, such as an augmentation. It is seeded for each sample.
            For a `Mix` or a `Zip`, it may be a dict with a function for each source.
        collate: A function from a list of samples to a batch, as DataLoader's `collate_fn`.
            It may be a dict too, for a `Zip` or a `Mix` with `per_batch`.

    >>> plan = Plan(torch.arange(1797), batch_size=[16, 32, 64, 128], epochs=4)
    >>> print(plan)
    1,797 samples: 113 + 57 + 29 + 15 = 214 steps
    epoch  samples  batch size  steps  step numbers
        0    1,797          16    113         0-112
        1    1,797          32     57       113-169
        2    1,797          64     29       170-198
        3    1,797         128     15       199-213
    >>> plan.locate(137), len(plan.batch(137))
    ((1, 24), 32)
    """

    __slots__ = ("__weakref__", "_feed")

    def __init__(
        self,
        data: Any,
        *,
        batch_size: Counts = None,
        epochs: int | None = None,
        steps: int | None = None,
        samples: int | None = None,
        seed: int = 0,
        sampler: Any = None,
        drop_last: bool = False,
        span_epochs: bool = False,
        max_steps_per_epoch: Counts = None,
        transform: Functions = None,
        collate: Functions = None,
    ) -> None:
        seed = integer("seed", seed, least=None)
        self._feed: Feed
        if data is None:
            others = batch_size, epochs, samples, sampler, max_steps_per_epoch, transform, collate
            if steps is None or drop_last or span_epochs or any(x is not None for x in others):
                raise TypeError(
                    "the data is None; give arrays, a dataset or a Stream or, for steps with no "
                    "data, nothing but Plan(None, steps=1000, seed=0)"
                )
            self._feed = NoDataFeed(integer("steps", steps), seed)
            return
        transform = by_source("transform", transform, data)
        collate = by_source("collate", collate, data)
        if epochs is None and steps is None and samples is None:
            epochs = 1
        limits = Limits(
            None if epochs is None else integer("epochs", epochs),
            None if steps is None else integer("steps", steps),
            flag("drop_last", drop_last),
            flag("span_epochs", span_epochs),
            None if samples is None else integer("samples", samples),
        )
        if isinstance(batch_size, ByStep):
            batch_size = plan_changes.checked_sizes(batch_size)
        sizes = ByEpoch("batch_size", batch_size)
        caps = ByEpoch("max_steps_per_epoch", max_steps_per_epoch)
        if isinstance(data, IterableDataset):
            data = stream_of(data)
        if isinstance(sampler, Mapping):
            reader = Reader(data if isinstance(data, Mix) else None, transform, collate, seed)
            self._feed = BatchedMixFeed(reader, sampler, sizes, caps, limits)
        elif isinstance(data, Mix | Zip):
            kind: type[Reader] = ZipReader if isinstance(data, Zip) else Reader
            reader = kind(data, transform, collate, seed)
            self._feed = CombinedFeed(reader, sampler, sizes, caps, limits)
        elif not isinstance(data, Stream):
            reader = Reader(data, transform, collate, seed)
            self._feed = IndexFeed(reader, sampler, sizes, caps, limits)
        elif sampler is None:
            reader = Reader(None, transform, collate, seed)
            self._feed = StreamFeed(reader, data, sizes, caps, limits)
        else:
            raise ValueError("a stream takes no sampler; to shuffle it, use Stream(shuffle=1000)")
        if sampler is None:
            warn_if_order_is_lost(reader.dataset(0))
        reader.forget_epoch()

    @property
    def seed(self) -> int:
        """The seed that every random choice follows from."""
        return self._feed.seed

    @property
    def total_steps(self) -> int:
        """The number of steps: what a scheduler needs to know."""
        return self._timeline.known_steps or self._timeline.counted("total_steps").total_steps

    @property
    def epochs(self) -> int:
        """The number of epochs. The last may be cut short by `steps`."""
        return self._timeline.known_epochs or self._timeline.counted("epochs").epochs

    def steps_in_epoch(self, epoch: int) -> int:
        """The number of steps that belong to this epoch."""
        timeline = self._timeline.counted("steps_in_epoch")
        return timeline.epoch(within("epoch", epoch, timeline.epochs)).steps

    def steps_before_epoch(self, epoch: int) -> int:
        """The number of this epoch's first step. `plan.epochs` gives `total_steps`."""
        timeline = self._timeline.counted("steps_before_epoch")
        if epoch == timeline.epochs:
            return timeline.total_steps
        return timeline.epoch(within("epoch", epoch, timeline.epochs)).first_step

    def samples_in_epoch(self, epoch: int) -> int:
        """The number of samples in the steps that belong to this epoch."""
        timeline = self._timeline.counted("samples_in_epoch")
        return timeline.epoch(within("epoch", epoch, timeline.epochs)).samples

    def samples_before_step(self, step: int) -> int:
        """The number of samples in all earlier steps. `plan.total_steps` gives the total."""
        timeline = self._timeline
        if not timeline.counts_samples:
            timeline.counted("samples_before_step")
        if step == timeline.total_steps:
            return timeline.samples_before(timeline.total_steps)
        return timeline.samples_before(within("step", step, timeline.total_steps))

    def locate(self, step: int) -> tuple[int, int]:
        """The epoch of this step, and its index in that epoch."""
        timeline = self._timeline.counted("the epoch of a step")
        return timeline.locate(within("step", step, timeline.total_steps))

    def indices(self, step: int) -> Indices:
        """The dataset indices of this step. For a `Zip`, those of its first source."""
        if isinstance(self._feed, StreamFeed):
            raise TypeError("a stream has no indices; plan.batch(step) gives its samples")
        return self._spec(step).indices  # type: ignore[no-any-return]

    def steps_of(self, index: int) -> list[int]:
        """The steps that hold the sample with this dataset index, after every change and skip.

        A shuffle is inverted, so that is quick at any size. Other samplers' epochs are searched.
        The samples of a `Mix` or a `Zip` are numbered through all of its sources.

        >>> plan = Plan(torch.arange(10), batch_size=2, epochs=3)
        >>> [7 in plan.indices(step) for step in plan.steps_of(7)]
        [True, True, True]
        """
        return self._feed.steps_of(index)

    def batch(self, step: int) -> Any:
        """The very batch that a run sees at this step, augmentation included."""
        return self._feed.reader.read(self._spec(step))

    def loader(
        self,
        epoch: int | None = None,
        *,
        start: int = 0,
        workers: int = 0,
        rank: int = 0,
        world_size: int = 1,
        worker_timeout: float = TIMEOUT,
    ) -> Loader:
        """The batches of one epoch, or of the whole plan, without the first `start` of them.

        It is sized and can be iterated again. With `world_size`, it gives this rank's slice of
        each batch, which has no rows where a batch has fewer samples than there are ranks.
        `workers` processes prefetch the batches, each within `worker_timeout` seconds.

        >>> loader = Plan(torch.arange(10), batch_size=4, epochs=3).loader(epoch=2)
        >>> len(loader), [len(batch) for batch in loader]
        (3, [4, 4, 2])
        """
        start = integer("start", start, least=0)
        if not integer("rank", rank, least=0) < integer("world_size", world_size):
            raise ValueError(f"rank is {rank}; it must be below world_size, which is {world_size}")
        feed, length = self._feed, None
        if self._timeline.exact:
            steps = self.total_steps if epoch is None else self.steps_in_epoch(epoch)
            if start > steps:
                raise ValueError(f"start is {start}, but there are only {steps} steps to skip")
            length = steps - start
        elif epoch is None and self._timeline.known_steps:
            length = max(self.total_steps - start, 0)
        specs = (
            partial(feed.specs, start) if epoch is None else partial(feed.epoch_specs, epoch, start)
        )
        workers = integer("workers", workers, least=0)
        timeout = real("worker_timeout", worker_timeout, above=0)
        return Loader(specs, feed.reader, length, rank, world_size, workers, timeout)

    def replan(self, step: int, **changes: Any) -> "Plan":
        """A new plan that equals this one before `step`.

        `batch_size` holds from that step on, in mid-epoch too. `sampler`, one of paceline's, holds
        from the first epoch that starts there or later. If it names no `indices`, it keeps those of
        the sampler that the plan was made with. `epochs`, `steps` and `samples` move the end, and
        replace all earlier bounds. `weights` is a dict for some or all sources of a `Mix`, and
        holds from that step on; the other sources keep their weights.

        >>> plan = Plan(torch.arange(10), batch_size=2).replan(2, batch_size=3, epochs=2)
        >>> [len(batch) for batch in plan.loader()]
        [2, 2, 3, 3, 3, 3, 3, 1]
        """
        change = {"step": integer("step", step, least=0), **plan_changes.checked(changes)}
        return plan_of(self._feed.changed(change))

    def describe(self, **intervals: Interval | str) -> str:
        """A table by epoch, with equal rows folded, and when each of these intervals fires.

        >>> print(Plan(torch.arange(20), batch_size=2, epochs=9).describe(validate="2/epoch"))
        20 samples: 9 x 10 = 90 steps
        epoch  samples  batch size  steps  step numbers  validate (2/epoch)
          0-8       20           2     10          0-89                 4 9
        Intervals are listed by their step within the epoch, from 0.
        """
        parsed = {name: Interval.parse(interval) for name, interval in intervals.items()}
        return "\n".join(self._blocks(parsed))

    def __len__(self) -> int:
        raise TypeError(
            "a plan has no len(), as that could count epochs, steps or samples; for a DataLoader's "
            "len(), use plan.steps_in_epoch(0), and for all epochs, plan.total_steps"
        )

    def __getitem__(self, step: int) -> NoReturn:  # `for batch in plan` comes here too
        raise TypeError(
            "a plan is not a sequence; iterate over plan.loader() or a Run, or get one batch with "
            "plan.batch(step)"
        )

    def __bool__(self) -> bool:
        return True

    def __str__(self) -> str:
        return self.describe()

    def __repr__(self) -> str:
        return f"<Plan of {self._blocks({})[0]}>"

    def _repr_html_(self) -> str:
        headline, *others = self._blocks({})
        return as_html([f"Plan of {headline}, with seed {self.seed}", *others])

    def _blocks(self, intervals: Mapping[str, Interval]) -> list[str]:
        if isinstance(self._feed, NoDataFeed):
            lines = [f"{name}: {interval}" for name, interval in intervals.items()]
            return [f"no data: {self.total_steps:,} steps", *lines]
        return [*blocks_of(self._timeline, intervals), *self._feed.notes()]

    @property
    def _timeline(self) -> Timeline:  # an `Interval`, one layer down, reads this
        return self._feed.timeline

    def _spec(self, step: int) -> BatchSpec:
        if self._timeline.exact:
            within("step", step, self._timeline.total_steps)
        step = integer("step", step, least=0)
        for spec in self._feed.specs(step, step + 1):
            return spec
        raise IndexError(
            f"there is no step {step}; the plan has {self._timeline.total_steps} steps"
        )


def feed_of(plan: Plan, name: str = "plan") -> Feed:
    """The one way into a plan for the rest of paceline. `name` is the argument that gave it."""
    if not isinstance(plan, Plan):
        raise TypeError(
            f"{name} is a {type(plan).__name__}; make one with Plan(data, batch_size=32)"
        )
    return plan._feed


def plan_of(feed: Feed) -> Plan:
    """The plan that has this feed."""
    plan = object.__new__(Plan)
    plan._feed = feed
    return plan
