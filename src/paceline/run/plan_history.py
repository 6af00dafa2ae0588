"""The plan in force: the one that the script gave, after the run's changes and skips."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from paceline.data.plan.feed import Feed, Learned
from paceline.data.plan.plan import Plan, feed_of, plan_of
from paceline.store import arrays
from paceline.store.folder import Folder
from paceline.store.steering.in_force import Steering
from paceline.timeline.timeline import Timeline


class PlanHistory:
    """A plan never changes: each change makes a new feed.

    The feed knows nothing of the changes that are ahead. If it did, the steps before them would
    not repeat as they were made, since intervals and schedules look at the plan's end.
    """

    def __init__(self, plan: Plan, folder: Folder | None) -> None:
        self.plan = self._first_plan = plan
        self.feed = self.first = feed_of(plan)
        self.steering = Steering()
        self._load = partial(arrays.loaded, folder)
        self._expected: tuple[object, Timeline] | None = None  # and what it was made from

    def restored(self, steering: Steering, learned: Learned) -> Feed:
        """The feed of a checkpoint."""
        feed = self.first.replanned(list(steering.changes), self._load).knowing(learned)
        skips = [self._load(skip) for skip in steering.skips]
        return feed.skipping(skips) if skips else feed

    def advanced(self, feed: Feed, before: Steering, after: Steering) -> Feed:
        """The feed with the change or the skips that are new. A ValueError says why not."""
        if after.changes is not before.changes:
            feed = feed.changed(after.changes[-1], self._load)
        for skip in map(self._load, after.skips[len(before.skips) :]):
            feed.check_skip(skip)
            feed = feed.skipping([skip])
        return feed

    def follow(self, steering: Steering, feed: Feed) -> None:
        self.steering = steering
        if feed is not self.feed:
            self.plan, self.feed = self._first_plan if feed is self.first else plan_of(feed), feed

    def forget_unused_sampler(self) -> None:
        """If no epoch began under the sampler before the newest, let its arrays be pruned."""
        changes, touched = list(self.steering.changes), self.feed.timeline.epochs_touched
        earlier = (n for n in reversed(range(len(changes) - 1)) if "sampler" in changes[n])
        n = next(earlier, None)
        if n is not None and touched(changes[n]["step"]) == touched(changes[-1]["step"]):
            changes[n] = {key: value for key, value in changes[n].items() if key != "sampler"}
            self.steering = replace(self.steering, changes=tuple(changes))

    def with_ahead(self, feed: Feed, steering: Steering) -> Feed:
        """What will happen: the feed with the changes ahead, but for any that it cannot take."""
        for ahead in steering.changes_ahead:
            with suppress(ValueError):
                feed = feed.changed(ahead.as_change(), self._load)
        return feed

    def expected(self) -> Timeline:
        """The timeline with the changes ahead."""
        given = self.feed.timeline, self.steering.changes_ahead
        if self._expected is None or self._expected[0] != given:
            self._expected = given, self.with_ahead(self.feed, self.steering).timeline
        return self._expected[1]
