"""Where a run is, and all that it remembers beside the user's state."""

from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline.checkpoint.user_state import UserState
from paceline.data.plan.feed import Feed
from paceline.distributed.ranks import Ranks
from paceline.run.clock import Clock
from paceline.run.lifecycle import Lifecycle
from paceline.run.schedules import Schedules
from paceline.run.steering.plan_history import PlanHistory
from paceline.run.steering.settings import Settings
from paceline.store import journal
from paceline.store.journal import Entry, Pending
from paceline.timeline.changes import Change


@dataclass(frozen=True)
class Start:
    """Where a run goes on from, after a restart or a rewind."""

    checkpoint: Path | None = None
    index: dict[str, Any] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)  # the journal
    new_plan: bool = False  # whether the script's plan is another than the checkpoint's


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
        self.pending_settings, self.pending_changes = Pending("set"), Pending("replan")
        # What outlasts a rewind is counted in the journal.
        self.skipped_errors = 0
        self.spikes: list[int] = []  # the steps at which a rule has rewound
        self.late_skip: int | None = None  # a finished step that the loop has skipped in vain
        self.loads = 0  # how often it has gone to a checkpoint

    @property
    def feed(self) -> Feed:
        """That of the plan in force."""
        return self.plans.feed

    @property
    def at_end(self) -> bool:
        """Whether every step of the plan is finished."""
        return self.next_step == self.feed.timeline.total_steps

    def __str__(self) -> str:
        because = f" ({self.lifecycle.reason})" if self.lifecycle.reason else ""
        return f"{self.lifecycle.status} at step {self.next_step}{because}"

    def index(self, ranks: Ranks) -> dict[str, Any]:
        """The contents of checkpoint.json. A collective."""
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
            "schedules": dict(self.schedules.ramps),
            **self.user.index(step, ranks),
        }

    def load(self, start: Start, ranks: Ranks, *, reopen: bool) -> None:
        """Go to a checkpoint with the user's state, and take up what the journal has ahead."""
        index, entries = start.index, start.entries
        self.plans.restore(start.changes, journal.skips(entries), index.get("stream", []))
        if start.checkpoint is not None:
            self.user.load(start.checkpoint, index, ranks, reopen=reopen, new_plan=start.new_plan)
            self.next_step, self.rules = index["step"], index["rules"]
            # A rewind does not give back the time that was spent.
            spent = (
                {"seconds": self.clock.seconds, "before": self.clock.seconds} if self.loads else {}
            )
            self.clock = Clock(**index["clock"] | spent)
            self.settings.knobs = index["knobs"] | self.settings.knobs
            self.settings.values.clear()
            self.settings.apply(index["settings"])
            self.schedules.ramps = index.get("schedules", {})
        self.pending_settings = Pending("set", entries, self.next_step)
        self.pending_changes = Pending("replan", entries, self.next_step)
        self.skipped_errors = sum(e["event"] == "skip" and e["by"] == "error" for e in entries)
        self.spikes = [e["spike"] for e in entries if e["event"] == "rewind" and "spike" in e]
        self.late_skip, self.loads = None, self.loads + 1
