"""The plan in force: the one that the script gave, after the run's changes and skips."""

from functools import partial
from typing import Any

from paceline.data.plan.feed import Feed, Learned
from paceline.data.plan.plan import Plan, feed_of, plan_of
from paceline.store import arrays
from paceline.store.folder import Folder
from paceline.timeline.changes import Change
from paceline.timeline.skips import Skip


class PlanHistory:
    """Checkpoints hold the `changes`, and the journal the skips, which outlast a rewind."""

    def __init__(self, plan: Plan, folder: Folder | None) -> None:
        self.plan = self._first_plan = plan
        self.feed = self.first = feed_of(plan)
        self.changes: list[Change] = []
        self._load = partial(arrays.loaded, folder)
        self._last_sampler: int | None = None  # the place in `changes` of the last that has one

    @property
    def has_sampler(self) -> bool:
        """Whether any change has given one."""
        return self._last_sampler is not None

    def restored(self, changes: list[Change], skips: list[Skip], learned: Learned) -> Feed:
        """The feed of a checkpoint."""
        feed = self.first.replanned(changes, self._load).knowing(learned)
        return feed.skipping([self._load(skip) for skip in skips]) if skips else feed

    def restore(self, changes: list[Change], skips: list[Skip], learned: Learned) -> None:
        self._follow(self.restored(changes, skips, learned))
        self.changes = list(changes)
        self._last_sampler = max((n for n, c in enumerate(changes) if "sampler" in c), default=None)

    def with_change(self, change: Change) -> Feed:
        """The feed that a change would give. A ValueError says why it cannot be made."""
        return self.feed.changed(self._load(change))

    def change(self, change: Change) -> None:
        """Make a change that `with_change` has accepted."""
        timeline, step = self.feed.timeline, change["step"]
        self._follow(self.feed.replanned([change], self._load))
        if "sampler" in change and self._last_sampler is not None:
            unused = self.changes[self._last_sampler]
            if timeline.epochs_touched(unused["step"]) == timeline.epochs_touched(step):
                # No epoch began under it, so its arrays can be pruned.
                self.changes[self._last_sampler] = {
                    k: v for k, v in unused.items() if k != "sampler"
                }
        if self.changes and self.changes[-1]["step"] == step:
            change = self.changes.pop() | change
        self.changes.append(change)
        if "sampler" in change:
            self._last_sampler = len(self.changes) - 1

    def skip(self, skip: Skip) -> None:
        self._follow(self.feed.skipping([self._load(skip)]))

    def summary(self, step: int) -> dict[str, Any]:
        """For `status`."""
        timeline, skips = self.feed.timeline, self.feed.skips
        segment = timeline.segment_at(step)
        return {
            "batch_size": segment.batch_size or None,
            "sampler": str(segment.shape.sampler),
            "weights": self.feed.weights(step),
            "epochs": timeline.known_epochs,
            "changed_at": self.changes[-1]["step"] if self.changes else None,
            "skipped_steps": skips.step_count,
            "skipped_samples": len(skips.samples),
        }

    def _follow(self, feed: Feed) -> None:
        self.plan, self.feed = self._first_plan if feed is self.first else plan_of(feed), feed
