"""Where a run is, and all that it remembers beside the user's state."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from paceline.data.feed import Feed
from paceline.data.plan import Plan, feed_of, plan_of
from paceline.run.checkpoint.user_state import UserState
from paceline.run.clock import Clock
from paceline.run.distributed.ranks import Ranks
from paceline.run.lifecycle import Lifecycle
from paceline.run.steering.settings import Settings
from paceline.store.journal import PendingSettings


class RunState:
    """The same on every rank. `index` is how a checkpoint holds it, and `load` reads that back."""

    def __init__(self, plan: Plan, user: UserState) -> None:
        self.plan, self.feed = plan, feed_of(plan)
        self.user, self.state = user, user.state
        self.next_step = 0
        self.lifecycle = Lifecycle()
        self.rules: dict[str, Any] = {}  # what each stop rule remembers
        self.clock = Clock()
        self.settings = Settings(user.state)
        self.pending = PendingSettings()

    @property
    def at_end(self) -> bool:
        """Whether every step of the plan is finished."""
        return self.next_step == self.feed.timeline.total_steps

    def __str__(self) -> str:
        because = f" ({self.lifecycle.reason})" if self.lifecycle.reason else ""
        return f"{self.lifecycle.status} at step {self.next_step}{because}"

    def follow(self, feed: Feed) -> None:
        """Take the next steps from this feed. The plan that the user made stays as it is."""
        if feed is not self.feed:
            self.plan, self.feed = plan_of(feed), feed

    def index(self, ranks: Ranks) -> dict[str, Any]:
        """The contents of checkpoint.json."""
        step, timeline = self.next_step, self.feed.timeline
        return {
            "step": step,
            "samples": timeline.samples_before(step),
            "epochs": timeline.epochs_touched(step),
            "stopped": self.lifecycle.stopped_itself,
            "reason": self.lifecycle.reason,
            "ranks": ranks.size,
            "settings": dict(self.settings.values),
            "knobs": dict(self.settings.knobs),
            "rules": deepcopy(self.rules),
            "clock": self.clock.saved(),
            "stream": self.feed.learned(step),
            **self.user.index(step),
        }

    def load(self, checkpoint: Path, index: dict[str, Any], ranks: Ranks, *, reopen: bool) -> None:
        """Go to a checkpoint, with the user's state."""
        self.user.load(checkpoint, index, ranks, reopen=reopen)
        self.next_step, self.rules = index["step"], index["rules"]
        self.clock = Clock(**index["clock"])
        self.settings.knobs = index["knobs"]
        self.settings.apply(index["settings"])
        self.follow(self.feed.knowing(index["stream"]))
