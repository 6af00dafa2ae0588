"""Where a run is, and all that it remembers beside the user's state."""

from copy import deepcopy
from typing import Any

from paceline.checkpoint.user_state import UserState
from paceline.data.plan.feed import Feed
from paceline.distributed.ranks import Ranks
from paceline.run.clock import Clock
from paceline.run.plan_history import PlanHistory
from paceline.run.schedules import Schedules
from paceline.run.settings import Settings
from paceline.store.secrets import masked
from paceline.store.steering.held import Start
from paceline.store.steering.in_force import Steering
from paceline.store.steering.lifecycle import Lifecycle


class RunState:
    """The same on every rank. `index` is how a checkpoint holds it, and `load` reads that back."""

    def __init__(self, plans: PlanHistory, user: UserState) -> None:
        self.plans, self.user, self.state = plans, user, user.state
        self.next_step = 0
        self.lifecycle = Lifecycle()
        self.rules: dict[str, Any] = {}  # what each rule remembers
        self.clock = Clock()
        self.settings = Settings(self.state)
        self.schedules = Schedules(self.state, plans.first.timeline)
        self.not_finite_since: int | None = None
        self.loads = 0  # how often it has gone to a checkpoint

    @property
    def feed(self) -> Feed:
        """That of the plan in force."""
        return self.plans.feed

    @property
    def steering(self) -> Steering:
        return self.plans.steering

    @property
    def at_end(self) -> bool:
        """Whether every step of the plan is finished."""
        return self.next_step == self.feed.timeline.total_steps

    def __str__(self) -> str:
        because = f" ({self.lifecycle.reason})" if self.lifecycle.reason else ""
        return f"{self.lifecycle.status} at step {self.next_step}{because}"

    def plan_under(self, steering: Steering, feed: Feed | None = None) -> Feed:
        """With its newest change or skips. A ValueError says why it cannot be made."""
        feed = self.plans.advanced(feed or self.feed, self.steering, steering)
        if steering.changes is not self.steering.changes:
            self.schedules.check(feed.timeline)
        return feed

    def follow(self, steering: Steering, feed: Feed) -> None:
        """Put these settings in force, and this feed, which is the plan under their changes."""
        self.plans.follow(steering, feed)
        self.settings.follow(steering.settings)

    def index(self, ranks: Ranks) -> dict[str, Any]:
        """Its part of checkpoint.json. A collective."""
        step, timeline = self.next_step, self.feed.timeline
        return {
            "step": step,
            "samples": timeline.samples_before(step),
            "epochs": timeline.epochs_touched(step),
            "stopped": self.lifecycle.stopped_itself,
            "reason": self.lifecycle.reason,
            "ranks": ranks.size,
            "settings": dict(self.steering.settings),
            "knobs": masked(self.settings.knobs),
            "rules": deepcopy(self.rules),
            "clock": self.clock.saved(),
            "stream": self.feed.learned(step),
            "schedules": dict(self.schedules.ramps),
            **self.user.index(step, ranks),
        }

    def load(self, start: Start, ranks: Ranks, *, reopen: bool) -> None:
        """Go to a checkpoint with the user's state, and take up what the journal has ahead."""
        index = start.index
        self.follow(start.steering, self.plans.restored(start.steering, index["stream"]))
        if start.path is not None:
            self.user.load(start.path, index, ranks, reopen=reopen, new_plan=start.new_plan)
            self.next_step, self.rules = index["step"], index["rules"]
            # A rewind does not give back the time that was spent.
            spent = (
                {"seconds": self.clock.seconds, "before": self.clock.seconds} if self.loads else {}
            )
            self.clock = Clock(**index["clock"] | spent)
            self.settings.knobs = index["knobs"] | self.settings.knobs
            self.schedules.ramps = index["schedules"]
            self.not_finite_since = index["not_finite_since"]
        self.loads += 1
