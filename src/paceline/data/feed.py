"""The feed: all that the layers above may ask of a plan, whether its data is indexed or a stream.

`feed_of(plan)` gives a plan's feed. `IndexFeed` and `StreamFeed` are the two kinds.
"""

from collections.abc import Iterator
from typing import Protocol, Self

from paceline.data.reader import Reader
from paceline.data.spec import BatchSpec
from paceline.timeline.checks import ENDLESS
from paceline.timeline.fingerprint import Fingerprint
from paceline.timeline.timeline import Timeline

Learned = list[int | None]  # the length of each epoch of a stream; None if its end was not seen


class Feed(Protocol):
    """Says which samples each step holds."""

    seed: int
    reader: Reader
    timeline: Timeline  # reading a stream of unknown length replaces it, so do not keep it

    def specs(self, start: int = 0, stop: int = ENDLESS) -> Iterator[BatchSpec]:
        """The specs of the steps from `start` up to `stop`, or to the end if that comes first."""

    def epoch_specs(self, number: int, skip: int = 0) -> Iterator[BatchSpec]:
        """The specs of one epoch, without its first `skip` steps."""

    def last_epoch(self, wanted: int) -> int:
        """The epoch `wanted` or, if the plan ends before it, the plan's last."""

    def fingerprint(self) -> Fingerprint:
        """What a checkpoint keeps of the plan, to tell whether a later one is the same."""

    def learned(self, steps: int) -> Learned:
        """What reading the first `steps` steps has shown. A checkpoint keeps it."""

    def knowing(self, learned: Learned) -> Self:
        """A feed that need not read earlier epochs to find a step. This one is unchanged."""
