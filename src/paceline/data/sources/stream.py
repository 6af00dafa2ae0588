"""Streams: data that can only be read in order, made afresh for each epoch."""

from collections import deque
from collections.abc import Callable, Iterable, Sized
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import islice
from typing import Any, Literal

from paceline.data.held_generators import HeldGenerators
from paceline.data.sources.datasets import tell_epoch
from paceline.timeline.checks import integer
from paceline.timeline.keys import key
from paceline.timeline.shuffle import shuffle_buffer


@dataclass(frozen=True)
class Stream:
    """Data that `factory(epoch)` makes afresh for each epoch, as any iterable of samples.

    Args:
        factory: A function from the epoch to an iterable of samples. Under the same global seeds,
            it must give the same samples again.
        length: The number of samples in an epoch: an int, a function of the epoch, "count" (read
            each epoch once, when the plan is made) or None (unknown).
        shuffle: The size of a seeded shuffle buffer. With 0, the order stays as it is.

    >>> squares = Stream(lambda epoch: (n * n for n in range(5)), length=5)
    >>> [batch.tolist() for batch in Plan(squares, batch_size=3, epochs=2).loader()]
    [[0, 1, 4], [9, 16], [0, 1, 4], [9, 16]]
    """

    factory: Callable[[int], Iterable[Any]]
    length: int | Callable[[int], int] | Literal["count"] | None = None
    _: KW_ONLY
    shuffle: int = 0

    def __post_init__(self) -> None:
        if not callable(self.factory):
            raise TypeError(
                f"the factory is a {type(self.factory).__name__}; it must be a function that makes "
                "a fresh iterable for each epoch, as in Stream(lambda epoch: read_rows())"
            )
        if isinstance(self.length, str) and self.length != "count":
            raise ValueError(f'length is {self.length!r}; the only text that it takes is "count"')
        if not (isinstance(self.length, Iterable | None) or callable(self.length)):
            integer("length", self.length, least=0)
        integer("shuffle", self.shuffle, least=0)


def stream_of(dataset: Iterable[Any]) -> Stream:
    """An IterableDataset as a stream."""
    return Stream(partial(_same, dataset), len(dataset) if isinstance(dataset, Sized) else None)


def _same(dataset: Iterable[Any], epoch: int) -> Iterable[Any]:
    return dataset


class Reading:
    """One pass over one epoch, with generator states of its own that nothing else disturbs."""

    def __init__(
        self, stream: Stream, seed: int, epoch: int, before: "Reading | None" = None
    ) -> None:
        self.epoch = epoch
        self.position = 0  # of the next sample to hand out
        self.length: int | None = None  # known once the end has been seen
        self._ahead: deque[Any] = deque()
        self._held = HeldGenerators(stream=stream.factory)
        with self._held.keyed(key(seed, "stream", epoch)):
            iterable = stream.factory(epoch)
            tell_epoch(iterable, epoch)
            self._source = self._samples = iter(iterable)
            self._generators = self._held.save()
        # A file or a user's own iterator may have been rewound. Python's cannot be.
        one_shot = type(self._source).__module__ in ("builtins", "itertools")
        if before is not None and before._source is self._source and one_shot:
            raise self._spent()
        if stream.shuffle:
            order = key(seed, "order", epoch)
            self._samples = shuffle_buffer(self._source, stream.shuffle, order)

    def reach(self, stop: int, *, keep_from: int = 0) -> int:
        """Read up to position `stop`, dropping what lies before `keep_from`. Say how far it got."""
        while self._ahead and self.position < keep_from:
            self._ahead.popleft()
            self.position += 1
        if self.length is None and self.position + len(self._ahead) < stop:
            callers = self._held.save()
            self._held.restore(self._generators)
            try:
                for _ in islice(self._samples, max(keep_from - self.position, 0)):
                    self.position += 1
                self._ahead.extend(islice(self._samples, stop - self.position - len(self._ahead)))
            except Exception as error:
                place = self.position + len(self._ahead)
                error.add_note(f"while reading epoch {self.epoch}, stream position {place}")
                raise
            finally:
                self._generators = self._held.save()
                self._held.restore(callers)
            if self.position + len(self._ahead) < stop:
                self.length = self.position + len(self._ahead)
            if self.length == 0:
                raise self._spent()
        return self.position + len(self._ahead)

    def take(self, count: int) -> list[Any]:
        """Hand out samples that have been reached."""
        self.position += count
        return [self._ahead.popleft() for _ in range(count)]

    def _spent(self) -> ValueError:
        return ValueError(
            f"the stream for epoch {self.epoch} is empty or used up: its factory must make a fresh "
            "iterable on each call, and not return the same spent iterator"
        )
