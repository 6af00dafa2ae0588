"""The feed: all that the layers above may ask of a plan, whether its data is indexed or a stream.

`feed_of(plan)` gives a plan's feed. `IndexFeed` and `StreamFeed` are the two kinds. The others
extend the first: to a Mix or a Zip, to a Mix with samplers by source, and to no data at all.
"""

from collections.abc import Iterator
from typing import Any, Protocol, Self

from paceline.data.read.reader import Reader
from paceline.data.spec import BatchSpec
from paceline.timeline.changes import Change, Load
from paceline.timeline.checks import ENDLESS, Indices
from paceline.timeline.fingerprint import Fingerprint
from paceline.timeline.skips import Skip, Skips
from paceline.timeline.timeline import Timeline

Learned = list[int | None]  # the length of each epoch of a stream; None if its end was not seen


class Feed(Protocol):
    """Says which samples each step holds."""

    seed: int
    reader: Reader
    skips: Skips
    timeline: Timeline  # reading a stream of unknown length replaces it, so do not keep it

    def specs(self, start: int = 0, stop: int = ENDLESS) -> Iterator[BatchSpec]:
        """The specs of the steps from `start` up to `stop`, or to the end if that comes first."""

    def epoch_specs(self, number: int, skip: int = 0) -> Iterator[BatchSpec]:
        """The specs of one epoch, without its first `skip` steps."""

    def steps_of(self, index: int) -> list[int]:
        """The steps that hold this sample, in order."""

    def last_epoch(self, wanted: int) -> int:
        """The epoch `wanted` or, if the plan ends before it, the plan's last."""

    def fingerprint(self) -> Fingerprint:
        """What a checkpoint keeps of the plan, to tell whether a later one is the same."""

    def checksums(self) -> dict[str, str]:
        """By path, what tells the data's arrays and files from others. It reads the arrays."""

    def learned(self, steps: int) -> Learned:
        """What reading the first `steps` steps has shown. A checkpoint keeps it."""

    def knowing(self, learned: Learned) -> Self:
        """A feed that need not read earlier epochs to find a step. This one is unchanged."""

    def changed(self, change: Change, load: Load | None = None) -> Self:
        """A feed with one more change. A ValueError says why that cannot be made."""

    def replanned(self, changes: list[Change], load: Load | None = None) -> Self:
        """A feed with changes that have been accepted before."""

    def check_skip(self, skip: Skip) -> None:
        """Raise a ValueError if these steps or samples cannot be skipped."""

    def skipping(self, skips: list[Skip]) -> Self:
        """A feed in which other samples take the place of these."""

    def weights(self, step: int) -> dict[str, float] | None:
        """The weights in force at a step, by the sources' names, or None if there is no Mix."""

    def sources_of(self, indices: Indices) -> list[str] | None:
        """The name of the source of each of these samples, or None if there is only one source."""

    def notes(self) -> list[str]:
        """The lines that follow the timeline in a plan's description."""

    def outdated(self, epoch: int) -> str | None:
        """The setting, if any, that would now answer otherwise for this epoch."""

    def iterates(self, value: Any) -> bool:
        """Whether this very object is the stream that it reads."""
