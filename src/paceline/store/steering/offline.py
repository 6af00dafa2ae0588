"""A run that is not live. It takes the same commands, as it stands at its newest checkpoint.

The timeline needs NumPy, so it is imported late: commands to a live run should not wait for that.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from paceline.store import arrays, media_log, skipping
from paceline.store.files import read_json, write_json
from paceline.store.folder import Folder
from paceline.store.lock import Lock
from paceline.store.steering import events, summary
from paceline.store.steering.events import Command, Event, Replan
from paceline.store.steering.held import HeldFolder, Start, likely_start
from paceline.store.steering.in_force import Steering
from paceline.store.steering.lifecycle import Lifecycle
from paceline.store.steering.settable import Settable

if TYPE_CHECKING:
    from paceline.timeline.skips import Skips
    from paceline.timeline.timeline import Timeline


class StoredRun:
    """Making one only reads the folder."""

    _held: HeldFolder  # while it is being steered

    def __init__(self, folder: Folder, start: Start | None = None) -> None:
        self._folder, self._manifest = folder, folder.read_manifest()
        self._load = partial(arrays.loaded, folder)
        self._start = start or likely_start(folder)
        self.steering, self.lifecycle = self._start.steering, Lifecycle()
        self._status = read_json(folder.status) or {"status": "new", "next_step": self.step}

    @property
    def step(self) -> int:
        """Where it will go on."""
        return self._start.index["step"]

    def timeline(self, steering: Steering | None = None) -> "Timeline | None":
        """With the changes that are ahead, or None if only the script can tell."""
        from paceline.timeline.stored import timeline_of

        steering = steering or self.steering
        ahead = (each.as_change() for each in steering.changes_ahead)
        return timeline_of(self._manifest["layout"], steering.changes, ahead, self._load)

    def skips(self) -> "Skips":
        from paceline.timeline.skips import Skips

        return Skips().adding([self._load(skip) for skip in self.steering.skips])

    def check_skip(self, skip: dict[str, Any]) -> None:
        """Refuse steps and samples that the plan does not have."""
        skipping.check_bounds(self._load(skip), self._total(self.timeline()), self._samples())

    def _samples(self) -> int | None:
        """How many the data has, or None for a stream."""
        plan = self._manifest["plan"]
        if plan["by_epoch"][0]["sampler"].startswith("Stream("):
            return None
        return int(plan.get("indices") or max(row["data size"] for row in plan["by_epoch"]))

    def preview(self, replan: Replan) -> dict[str, Any]:
        """What the plan would be after this change."""
        from paceline.timeline.describe import describe, outline

        timeline = self.plan_under(
            replace(replan, step=self.step, by="outside").applied(self.steering)
        )
        return {
            "step": self.step,
            "epochs": outline(timeline) if timeline else [],
            "text": describe(timeline, {}) if timeline else "Its script will count the steps.",
            "warnings": [],
            "revision": self.steering.revision,
        }

    def report(self) -> None:
        """Bring status.json and the manifest's outline up to date."""
        from paceline.timeline.describe import outline

        timeline, status = self.timeline(), self._status
        plan = summary.of_plan(timeline, self.steering, self.skips(), self.step)
        status |= summary.of_steering(self.steering, self.step)
        status |= {"total_steps": self._total(timeline), "plan": status.get("plan", {}) | plan}
        status["knobs"] = (self._manifest["settable"] or status).get("knobs", {})
        if timeline or self.steering.changes or self.steering.changes_ahead:
            manifest = self._folder.read_manifest()
            self._folder.write_manifest(
                manifest | {"epochs": outline(timeline) if timeline else []}
            )
        if status["status"] == "finished" and status["total_steps"] != self.step:
            status |= {"status": "stopped", "reason": "its plan was made longer"}
        write_json(self._folder.status, status)

    def _total(self, timeline: "Timeline | None") -> int | None:
        if timeline is not None:
            return timeline.total_steps
        if self.steering.revision == Steering().revision:
            return self._manifest["plan"]["steps"]  # type: ignore[no-any-return]
        return None

    @classmethod
    def steer(cls, folder: Folder, command: Command) -> int:
        """Carry out a command under the folder's lock, and return the step from which it holds."""
        lock = Lock(folder, takes_commands=False)
        try:
            held = HeldFolder(folder)
            run = cls(folder, held.start())
            run._held = held
            events.steer(run, command)
            run.report()
            return run.step
        finally:
            lock.release()

    # The rest is what `events.steer` needs.

    def settable(self) -> Settable:
        if (known := self._manifest["settable"]) is None:
            raise ValueError("the folder does not say what can be set; start its script once")
        return Settable(**known)

    def stored(self, values: dict[str, Any]) -> dict[str, Any]:
        return self._held.stored(values)

    def plan_under(self, steering: Steering) -> "Timeline | None":
        for skip in steering.skips[len(self.steering.skips) :]:
            self.check_skip(skip)
        if steering.changes is not self.steering.changes:
            self._check_change(steering.changes[-1])
        return self.timeline(steering)

    def _check_change(self, change: dict[str, Any]) -> None:
        """What only the script can check, as its scheduler, is checked when the run starts."""
        from paceline.timeline import changes, samplers, weights

        index, plan = self._start.index, self._manifest["plan"]
        done = {"epochs": index["epochs"], "steps": self.step, "samples": index["samples"]}
        changes.check_end(change, done)
        known = [weights.PREFIX + path for mix in plan.get("weights", {}).values() for path in mix]
        for key in (key for key in change if key.startswith(weights.PREFIX) and key not in known):
            raise ValueError(
                f"{key} names no source of a Mix; there are: {', '.join(known) or None}"
            )
        if "sampler" in change:
            if (samples := self._samples()) is None:
                raise ValueError("a stream takes no sampler")
            data = self._load(change["sampler"])
            if data["arguments"]["indices"] is not None:
                samplers.from_data(data)._draw(samples, 0)  # which refuses indices beyond the data
        if "batch_size" in change and not any(row["batch_size"] for row in plan["by_epoch"]):
            raise ValueError("the sampler fixes its own batches; change that, not batch_size")

    def record(self, new: Sequence[Event]) -> None:
        self._held.claim()
        self._held.commit(new)

    def follow(self, steering: Steering, plan: Any) -> None:
        self.steering = steering

    def destination(self, latest: int | None) -> dict[str, Any]:
        return self._held.destination(2**63 if latest is None else latest, can_restart=True)

    def go_back(self) -> None:
        from paceline.store.metrics.log import MetricsLog

        self._held.finish_rewind()
        self._start = self._held.start()
        self.steering, index = self._start.steering, self._start.index
        MetricsLog(self._folder, self.step).export()
        media_log.Writer(self._folder, self.step)
        if (reached := self._status["next_step"]) != self.step:
            self._status |= {
                "status": "stopped",
                "reason": f"rewound from step {reached}",
                "next_step": self.step,
                "epoch": None,
                "checkpoint": self._start.checkpoint and self.step,
                "started": time.time(),
                "metrics": index["metrics"],
                "rates": {},
                "not_finite_since": index["not_finite_since"],
            }

    def save(self, name: str | None, *, snapshot: bool) -> None:
        raise RuntimeError("only a live run can save")
