"""Carrying out commands in a live run, between two steps and on all ranks alike."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from paceline.data.plan.feed import Feed
from paceline.run.checkpointer import Checkpointer
from paceline.run.run_folder import RunFolder
from paceline.run.run_state import RunState
from paceline.run.steering.requests import RequestQueue, Requests
from paceline.store.folder import FolderGone
from paceline.store.steering.events import (
    Command,
    Event,
    Rewind,
    Skip,
    Snapshot,
    ValueChange,
    steer,
)
from paceline.store.steering.in_force import Steering
from paceline.store.steering.settable import Settable
from paceline.timeline.not_exact import NotExact
from paceline.timeline.timeline import Timeline


class Steerer:
    """A command from outside that fails is refused, and changes nothing. The loop's own raises."""

    def __init__(
        self,
        current: RunState,
        files: RunFolder,
        checkpointer: Checkpointer,
        queue: RequestQueue,
        say: Callable[[str], None],
    ) -> None:
        self._current, self._files, self._checkpointer = current, files, checkpointer
        self._queue, self._say = queue, say
        self.lifecycle = current.lifecycle

    def carry_out(self, asked: Requests) -> list[Command]:
        """Do all but the saving, and return the commands that were not refused."""
        done: list[Command] = []
        if any(isinstance(each, Rewind) for group in asked for each in group):
            with self._checkpointer.guarded():  # a state that is being left must not be saved
                asked, done = self._rewind(asked)
        commands = [*asked.loop, *asked.rules, *asked.outside]
        # The plan changes first, for that may put off its end. The journal wins over the loop.
        done += self._each(each for each in commands if each.changes_plan and not each.lasts)
        if self.lifecycle.live:
            self._change_as_journalled()
        done += self._each(each for each in commands if each.changes_plan and each.lasts)
        if self._current.at_end:
            self.lifecycle.finish()
        return done + self._each(each for each in commands if not each.changes_plan)

    def _each(self, commands: Iterable[Command]) -> list[Command]:
        done, life = [], self.lifecycle
        for command in commands:
            was_paused = life.status == "paused"
            try:
                if command.id and not (life.live or command.works_after_end):
                    raise ValueError(f"the run is {life.status}")
                steer(self, command)
            except Exception as error:
                is_fatal = not self._checkpointer.can_save or isinstance(
                    error, Warning | FolderGone
                )
                if command.id is None or is_fatal:
                    raise
                self._queue.answer([command], refused=str(error))
            else:
                done.append(command)
            if life.live and was_paused != (life.status == "paused"):
                self._say(f"{'resumed' if was_paused else 'paused'} at step {self.step}")
        return done

    def _rewind(self, asked: Requests) -> tuple[Requests, list[Command]]:
        """Go back as far as any command asks. Return those that remain, and those that are done."""
        commands, loads = [*asked.loop, *asked.rules, *asked.outside], self._current.loads
        rewinds = [each for each in commands if isinstance(each, Rewind)]
        done = self._each(each for each in commands if isinstance(each, Skip))
        # A snapshot that the loop takes along with a rewind is of the state that it leaves.
        if self._each(each for each in asked.loop if isinstance(each, Snapshot)):
            self._checkpointer.save()
            last = self.step - 1
            rewinds = [replace(r, to=last) if r.to is None or r.to > last else r for r in rewinds]
        done += self._each(rewinds)
        loop = [each for each in asked.loop if not isinstance(each, Skip | Rewind | Snapshot)]
        rules, outside = ([c for c in own if not isinstance(c, Skip | Rewind)] for own in asked[1:])
        if self._current.loads == loads:  # it was refused
            return Requests(loop, rules, outside), done
        # What the abandoned step asked for goes with it, unless it asked for the rewind too. Then
        # it holds like a change from outside, for the loop will not ask again.
        loop *= any(isinstance(each, Rewind) for each in asked.loop)
        loop = [replace(c, again=True) if isinstance(c, ValueChange) else c for c in loop]
        return Requests(loop, [], outside), done

    def _change_as_journalled(self) -> None:
        """Make the change that is ahead for this step, as after a resume or in a replay."""
        before = self.steering
        if (steering := before.changes_due(self.step)) is not before:
            try:
                feed = self.plan_under(steering)
            except ValueError as error:
                self.follow(replace(steering, changes=before.changes), self._current.feed)
                text = f"the journal's change at step {self.step} is left out, as it cannot be made"
                warnings.warn(f"{text} now: {error}", NotExact, stacklevel=1)
            else:
                self.follow(steering, feed)

    # The rest is what `events.steer` needs.

    @property
    def step(self) -> int:
        return self._current.next_step

    @property
    def steering(self) -> Steering:
        return self._current.steering

    def settable(self) -> Settable:
        return self._current.settings.settable()

    def stored(self, values: dict[str, Any]) -> dict[str, Any]:
        return self._files.stored(values)

    def plan_under(self, steering: Steering) -> Feed:
        return self._current.plan_under(steering)

    def record(self, events: Sequence[Event]) -> None:
        self._files.record(events)

    def follow(self, steering: Steering, plan: Feed) -> None:
        current, before, old = self._current, self.steering, self._current.feed.timeline
        current.follow(steering, plan)
        if steering.changes is not before.changes:
            current.schedules.follow(plan.timeline, self.step)
            has_sampler = "sampler" in steering.changes[-1]
            # A loop that keeps giving samplers is not wrong to go on doing so in its last epoch.
            is_first = has_sampler and not any("sampler" in c for c in reversed(before.changes))
            if has_sampler:
                current.plans.forget_unused_sampler()
            _warn_of_surprises(old, plan.timeline, self.step, is_first_sampler=is_first)

    def destination(self, latest: int | None) -> dict[str, Any]:
        return self._checkpointer.destination(
            min(self.step, self.step if latest is None else latest)
        )

    def go_back(self) -> None:
        step = self.step
        self._checkpointer.go_back()
        self._say(f"rewound from step {step} to step {self.step}")

    def save(self, name: str | None, *, snapshot: bool) -> None:
        self._checkpointer.want(name, snapshot=snapshot)


def _warn_of_surprises(old: Timeline, new: Timeline, step: int, *, is_first_sampler: bool) -> None:
    if not 0 < step < new.total_steps:
        return
    if new.ends_epoch(step - 1) and not old.ends_epoch(step - 1):
        text = (
            f"no full batch of the new size is left in the epoch at step {step}, so with "
            "drop_last it has ended, and step.ends_epoch was not true on its last step"
        )
    elif is_first_sampler and new.epochs_touched(step) == new.epochs and new.exact:
        text = f"the sampler given at step {step} has no effect, as no epoch starts after it"
    else:
        return
    warnings.warn(text, NotExact, stacklevel=1)
