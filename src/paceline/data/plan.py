"""The plan: which samples every step holds, known before training."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from paceline.data.feed import IndexFeed
from paceline.data.loader import Loader
from paceline.data.reader import Reader
from paceline.data.sources.stream import Stream, StreamFeed, stream_of
from paceline.data.spec import BatchSpec
from paceline.data.workers.pool import TIMEOUT
from paceline.timeline import shuffle
from paceline.timeline.checks import Indices, by_epoch, integer
from paceline.timeline.counts import ENDLESS, UNKNOWN_LENGTH, Limits, Timeline
from paceline.timeline.describe import describe, fold
from paceline.timeline.fingerprint import Fingerprint
from paceline.timeline.intervals import Interval

ByEpoch = int | Sequence[int | None] | Callable[[int], int | None] | None


class Plan:
    """Which samples every step holds. It is immutable, and all its counts are exact.

    `data` is arrays, a dataset, a function from the epoch to either, or a `Stream`. `epochs`,
    `steps` or both bound the plan: the smaller wins, and neither means one epoch. `batch_size`,
    `sampler` and `max_steps_per_epoch` each take one value, a list by epoch whose last entry stays
    in force, or a function of the epoch. `batch_size` counts the samples of all ranks together.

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

    # Underscored names are shared with the floors above, and with nobody else.
    __slots__ = ("__weakref__", "_feed", "_reader", "_seed")

    def __init__(
        self,
        data: Any,
        *,
        batch_size: ByEpoch = None,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int = 0,
        sampler: Any = None,
        drop_last: bool = False,
        span_epochs: bool = False,
        max_steps_per_epoch: ByEpoch = None,
        transform: Callable[[Any], Any] | None = None,
        collate: Callable[[Any], Any] | None = None,
    ) -> None:
        self._seed = integer("seed", seed, least=None)
        if data is None:
            raise TypeError("the data is None; it must be arrays, a dataset or a Stream")
        for name, function in (("transform", transform), ("collate", collate)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} is {function!r}; it must be a function")
        if epochs is None and steps is None:
            epochs = 1
        limits = Limits(
            None if epochs is None else integer("epochs", epochs),
            None if steps is None else integer("steps", steps),
            bool(drop_last),
            bool(span_epochs),
        )
        sizes = by_epoch("batch_size", batch_size)
        caps = by_epoch("max_steps_per_epoch", max_steps_per_epoch)
        if isinstance(data, IterableDataset):
            data = stream_of(data)
        self._reader = Reader(
            None if isinstance(data, Stream) else data, transform, collate, self._seed
        )
        self._feed: IndexFeed | StreamFeed
        if not isinstance(data, Stream):
            self._feed = IndexFeed(self._reader, sampler, sizes, caps, limits, self._seed)
        elif sampler is None:
            self._feed = StreamFeed(data, sizes, caps, limits, self._seed)
        else:
            raise ValueError("a stream takes no sampler; to shuffle it, use Stream(shuffle=1000)")

    @property
    def seed(self) -> int:
        """The seed that every random choice follows from."""
        return self._seed

    @property
    def total_steps(self) -> int:
        """The number of steps: what a scheduler needs to know."""
        limits = self._timeline.limits
        if limits.steps and not limits.epochs:
            return limits.steps
        return self._counted("total_steps").total_steps

    @property
    def epochs(self) -> int:
        """The number of epochs. The last may be cut short by `steps`."""
        limits = self._timeline.limits
        if limits.epochs and not limits.steps:
            return limits.epochs
        return len(self._counted("epochs").epochs)

    def steps_in_epoch(self, epoch: int) -> int:
        """The number of steps that belong to this epoch."""
        epochs = self._counted("steps_in_epoch").epochs
        return epochs[_within("epoch", epoch, len(epochs))].steps

    def steps_before_epoch(self, epoch: int) -> int:
        """The number of this epoch's first step. `plan.epochs` gives `total_steps`."""
        timeline = self._counted("steps_before_epoch")
        if epoch == len(timeline.epochs):
            return timeline.total_steps
        return timeline.epochs[_within("epoch", epoch, len(timeline.epochs))].first_step

    def samples_in_epoch(self, epoch: int) -> int:
        """The number of samples in the steps that belong to this epoch."""
        epochs = self._counted("samples_in_epoch").epochs
        return epochs[_within("epoch", epoch, len(epochs))].samples

    def samples_before_step(self, step: int) -> int:
        """The number of samples in all earlier steps. `plan.total_steps` gives the total."""
        timeline = self._counted("samples_before_step")
        if step == timeline.total_steps:
            return timeline.samples_before(timeline.total_steps)
        return timeline.samples_before(_within("step", step, timeline.total_steps))

    def locate(self, step: int) -> tuple[int, int]:
        """The epoch of this step, and its index in that epoch."""
        timeline = self._counted("locate")
        return timeline.locate(_within("step", step, timeline.total_steps))

    def indices(self, step: int) -> Indices:
        """The dataset indices of this step."""
        if isinstance(self._feed, StreamFeed):
            raise TypeError("a stream has no indices; plan.batch(step) gives its samples")
        return self._job(step).items.copy()  # type: ignore[no-any-return]

    def batch(self, step: int) -> Any:
        """The very batch that a run sees at this step, augmentation included."""
        return self._reader.read(self._job(step))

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
        """The batches of one epoch, or of the whole plan, less the first `start` of them.

        It is sized and can be iterated again. With `world_size`, it gives this rank's slice of
        each batch, which has no rows where a batch has fewer samples than there are ranks.

        >>> loader = Plan(torch.arange(10), batch_size=4, epochs=3).loader(epoch=2)
        >>> len(loader), [len(batch) for batch in loader]
        (3, [4, 4, 2])
        """
        start = integer("start", start, least=0)
        if not integer("rank", rank, least=0) < integer("world_size", world_size):
            raise ValueError(f"rank is {rank}; it must be below world_size, which is {world_size}")
        length = None
        if not self._timeline.provisional:
            steps = self.total_steps if epoch is None else self.steps_in_epoch(epoch)
            if start > steps:
                raise ValueError(f"start is {start}, but there are only {steps} steps to skip")
            length = steps - start
        elif epoch is None and not self._timeline.limits.epochs:
            length = max(self.total_steps - start, 0)
        return Loader(
            lambda: self._jobs(epoch, start),
            self._reader,
            length,
            (rank, world_size),
            integer("workers", workers, least=0),
            worker_timeout,
        )

    def describe(self, **intervals: Interval | str) -> str:
        """A table by epoch, with equal rows folded, and when each of these intervals fires.

        >>> print(Plan(torch.arange(20), batch_size=2, epochs=9).describe(validate="2/epoch"))
        20 samples: 9 x 10 = 90 steps
        epoch  samples  batch size  steps  step numbers  validate (2/epoch)
          0-8       20           2     10          0-89                 4 9
        Intervals are listed by their step within the epoch, from 0.
        """
        parsed = {name: Interval.parse(interval) for name, interval in intervals.items()}
        return describe(self._timeline, parsed)

    def __str__(self) -> str:
        return self.describe()

    def __repr__(self) -> str:
        return f"<Plan of {self.describe().splitlines()[0]}>"

    @property
    def _timeline(self) -> Timeline:
        return self._feed.timeline

    def _counted(self, question: str) -> Timeline:
        if self._timeline.provisional:
            raise ValueError(f"{question} cannot be told: {UNKNOWN_LENGTH}")
        return self._timeline

    def _job(self, step: int) -> BatchSpec:
        if not self._timeline.provisional:
            _within("step", step, self._timeline.total_steps)
        step = integer("step", step, least=0)
        for job in self._feed.jobs(step, step + 1):
            return job
        raise IndexError(
            f"there is no step {step}; the plan has {self._timeline.total_steps} steps"
        )

    def _jobs(self, epoch: int | None = None, start: int = 0) -> Iterator[BatchSpec]:
        """The jobs of one epoch or of the whole plan, less the first `start`."""
        if epoch is None:
            return self._feed.jobs(start, ENDLESS)
        if isinstance(self._feed, StreamFeed):
            self._feed.discover(lambda _: epoch)
        epochs = self._timeline.epochs
        own = epochs[_within("epoch", epoch, len(epochs))]
        if isinstance(self._feed, StreamFeed):
            return self._feed.jobs(own.first_step + start, own.first_step + own.steps, epoch)
        return self._feed.jobs(own.first_step + start, own.first_step + own.steps)

    def _fingerprint(self) -> Fingerprint:
        timeline, feed = self._timeline, self._feed
        limits = timeline.limits
        epochs, steps = len(timeline.epochs), timeline.total_steps
        # Of a stream that is bounded by steps alone, only the first epoch is sure to come.
        described = limits.epochs or 1 if timeline.provisional else epochs

        def settings(number: int) -> dict[str, Any]:
            size, cap = feed.batch_size(number), feed.max_steps(number)
            counts = {"batch_size": size and int(size), "max_steps_per_epoch": cap and int(cap)}
            return counts | feed.settings(number)

        return {
            "seed": self._seed,
            "shuffle_version": shuffle.VERSION,
            "drop_last": limits.drop_last,
            "span_epochs": limits.span_epochs,
            "epochs": limits.epochs if timeline.provisional else epochs,
            "steps": limits.steps if timeline.provisional else steps,
            "by_epoch": [
                {"epochs": len(span), **row} for span, row in fold(map(settings, range(described)))
            ],
        }


def _within(unit: str, value: int, count: int) -> int:
    number = integer(unit, value, least=None)
    if not 0 <= number < count:
        raise IndexError(f"there is no {unit} {number}; the plan has {unit}s 0 to {count - 1}")
    return number
