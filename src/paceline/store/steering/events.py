"""The journal's events. Each owns its check, its effect and its JSON.

A command is an event that somebody asks for: the loop, a rule, a signal or another process. All of
them take one path, `steer`, whether the run is live or not. To add one, subclass `Command`.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Protocol, Self

from paceline.store import skipping
from paceline.store.checkpoints import check_name
from paceline.store.journal import Entry
from paceline.store.steering.in_force import Steering, with_ahead
from paceline.store.steering.lifecycle import Lifecycle
from paceline.store.steering.settable import Settable, merged

_KINDS: dict[str, type["Event"]] = {}


class Steered(Protocol):
    """A run, live or not, as a command sees it."""

    @property
    def step(self) -> int: ...
    @property
    def steering(self) -> Steering: ...
    @property
    def lifecycle(self) -> Lifecycle: ...

    def settable(self) -> Settable: ...

    def stored(self, values: dict[str, Any]) -> dict[str, Any]:
        """The values as the journal holds them, with their long arrays in files."""

    def plan_under(self, steering: Steering) -> Any:
        """The plan with the newest change or skip. A ValueError says why it cannot be made."""

    def record(self, events: Sequence["Event"]) -> None:
        """Write to the journal. If this raises, the events do not count."""

    def follow(self, steering: Steering, plan: Any) -> None: ...

    def destination(self, latest: int | None) -> dict[str, Any]:
        """A rewind's fields for the newest valid checkpoint up to that step."""

    def go_back(self) -> None:
        """Carry out the rewind that has just been recorded."""

    def save(self, name: str | None, *, snapshot: bool) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Event:
    """A line of the journal. `step` is how many steps were finished at that time."""

    event: ClassVar[str]
    step: int = 0
    time: float | None = field(default=None, compare=False)

    def __init_subclass__(cls, event: str = "") -> None:
        if event:
            cls.event, _KINDS[event] = event, cls

    @property
    def lasts(self) -> bool:
        """Whether it holds after a resume or a rewind. If so, it is synced to the disk."""
        return False

    def folded(self, steering: Steering) -> Steering:
        """Its effect on the settings and the plan."""
        return steering

    def as_entry(self) -> Entry:
        """A field that has its default is left out, unless that is `by`, `name` or `reason`."""
        given = {
            each.name: value
            for each in fields(self)
            if (value := getattr(self, each.name)) is not each.default
            or each.metadata.get("always")
        }
        when = given.pop("time", round(time.time(), 3))
        return {"step": self.step, "event": self.event, **given, "time": when}


def _always(default: Any) -> Any:
    return field(default=default, metadata={"always": True})


@dataclass(frozen=True, kw_only=True)
class Command(Event):
    """`by` is "loop", "outside", "signal" or "error". Only a sender outside has an `id`."""

    by: str = _always("loop")
    id: str | None = None

    is_journalled: ClassVar[bool] = True
    changes_plan: ClassVar[bool] = False  # so it comes first, for it may put off the end
    works_offline: ClassVar[bool] = False
    works_after_end: ClassVar[bool] = False

    @classmethod
    def asked(cls, /, **arguments: Any) -> Self:
        """From a user's arguments, as far as they can be checked without the run."""
        return cls(**arguments)

    def checked(self, run: Steered) -> Sequence["Command"]:
        """What to journal and carry out for it. A ValueError says why the run refuses it."""
        return [self]

    def applied(self, steering: Steering) -> Steering:
        """Its effect on a run that stands at its step."""
        return self.folded(steering)

    def carry_out(self, run: Steered) -> None:
        """Its effect, beyond that on the settings and the plan."""


@dataclass(frozen=True, kw_only=True)
class ValueChange(Command):
    """What the loop changes, it will change again by itself, unless that came with a rewind."""

    values: dict[str, Any]
    again: bool = False

    works_offline = True

    @property
    def lasts(self) -> bool:
        return self.again or self.by == "outside"


@dataclass(frozen=True, kw_only=True)
class Set(ValueChange, event="set"):
    @classmethod
    def asked(cls, /, **values: Any) -> Self:
        return cls(values=values)

    def checked(self, run: Steered) -> Sequence[Command]:
        values, before = run.settable().checked(self.values), run.steering.settings
        is_news = self.lasts or merged(before, values) != before
        return [replace(self, values=values)] if is_news else []

    def folded(self, steering: Steering) -> Steering:
        if not self.lasts:
            return steering.with_settings(self.values)
        ahead = with_ahead(steering.settings_ahead, self.step, self.values)
        return replace(steering, settings_ahead=ahead)


@dataclass(frozen=True, kw_only=True)
class Replan(ValueChange, event="replan"):
    revision: int | None = None  # of the plan on which it was previewed

    changes_plan = True

    @classmethod
    def asked(cls, /, revision: int | None = None, **changes: Any) -> Self:
        from paceline.timeline.changes import checked  # here, so that commands need no NumPy

        return cls(values=checked(changes), revision=revision)

    def checked(self, run: Steered) -> Sequence[Command]:
        if self.revision not in (None, run.steering.revision):
            raise ValueError("the plan has changed since this was previewed; preview it again")
        return [replace(self, values=run.stored(self.values), revision=None)]

    def folded(self, steering: Steering) -> Steering:
        if not self.lasts:
            return steering.with_change(self.step, self.values)
        ahead = with_ahead(steering.changes_ahead, self.step, self.values)
        return replace(steering, changes_ahead=ahead)

    def applied(self, steering: Steering) -> Steering:
        steering = self.folded(steering)
        return steering.changes_due(self.step) if self.lasts else steering


@dataclass(frozen=True, kw_only=True)
class Skip(Command, event="skip"):
    steps: Any = None  # [start, stop] pairs
    samples: Any = None
    draw: int | None = None  # how often the substitutes have been drawn again
    error: str | None = None  # what reading the sample raised, under `skip_errors`
    keep_batches: bool = False  # whether a batch sampler's batches stay whole

    changes_plan = works_offline = True

    @classmethod
    def asked(cls, /, steps: Any = (), samples: Any = (), **details: Any) -> Self:
        given = skipping.as_data([range(*span) for span in steps], samples)
        return cls(**given, **details, keep_batches=True)

    @property
    def lasts(self) -> bool:
        return True

    def checked(self, run: Steered) -> Sequence[Command]:
        return [replace(self, **run.stored({"steps": self.steps, "samples": self.samples}))]

    def folded(self, steering: Steering) -> Steering:
        return replace(steering, skips=(*steering.skips, self.as_entry()))


@dataclass(frozen=True, kw_only=True)
class Rewind(Command, event="rewind"):
    to: int | None = None  # the latest step that will do, and once checked the checkpoint's
    serials: list[int] | None = None  # of that checkpoint, and of the newest
    kept_in: str | None = None  # the folder in abandoned/
    spike: int | None = None  # the step at which a rule asked for it
    exact: bool = False  # whether only a checkpoint of that very step will do
    skip: Skip | None = None  # that is made with it, or refused with it

    works_offline = True

    @classmethod
    def asked(cls, /, step: Any = None, skip_steps: Any = (), **details: Any) -> Self:
        to = None if step is None else skipping.natural("step", step)
        return cls(to=to, skip=Skip.asked(skip_steps) if skip_steps else None, **details)

    @property
    def lasts(self) -> bool:
        return True

    def checked(self, run: Steered) -> Sequence[Command]:
        found = run.destination(self.to)
        if self.exact and found["to"] != self.to:
            raise ValueError(
                f"there is no checkpoint at step {self.to} any more; the newest before it is at "
                f"step {found['to']}"
            )
        rewind = replace(self, **found, exact=False, skip=None)
        if self.skip is None:
            return [rewind]
        return [*replace(self.skip, step=self.step, by=self.by).checked(run), rewind]

    def folded(self, steering: Steering) -> Steering:
        """Skips are carried back. The rest goes back by folding from the checkpoint."""
        skips = tuple(s | {"step": self.to} if s["step"] > self.to else s for s in steering.skips)
        spikes = steering.spikes if self.spike is None else (*steering.spikes, self.spike)
        return replace(steering, skips=skips, spikes=spikes)

    def carry_out(self, run: Steered) -> None:
        run.go_back()


@dataclass(frozen=True, kw_only=True)
class Pause(Command, event="pause"):
    def checked(self, run: Steered) -> Sequence[Command]:
        return [self] if run.lifecycle.status == "running" else []

    def carry_out(self, run: Steered) -> None:
        run.lifecycle.pause()


@dataclass(frozen=True, kw_only=True)
class Resume(Command, event="resume"):
    def checked(self, run: Steered) -> Sequence[Command]:
        return [self] if run.lifecycle.status == "paused" else []

    def carry_out(self, run: Steered) -> None:
        run.lifecycle.resume()


@dataclass(frozen=True, kw_only=True)
class Snapshot(Command, event="snapshot"):
    name: str | None = _always(None)

    works_after_end = True

    @classmethod
    def asked(cls, /, name: Any = None, **details: Any) -> Self:
        check_name(name)
        return cls(name=name, **details)

    def carry_out(self, run: Steered) -> None:
        run.save(self.name, snapshot=True)


@dataclass(frozen=True, kw_only=True)
class Save(Command, event="save"):
    is_journalled = False

    def carry_out(self, run: Steered) -> None:
        run.save(None, snapshot=False)


@dataclass(frozen=True, kw_only=True)
class Stop(Command, event="stop"):
    reason: str | None = None

    is_journalled = False  # the ending is, once it is saved
    works_after_end = True

    def carry_out(self, run: Steered) -> None:
        run.lifecycle.stop(self.reason, by_loop=self.by != "outside")


@dataclass(frozen=True, kw_only=True)
class Interrupt(Command):
    signal: int

    is_journalled = False

    def carry_out(self, run: Steered) -> None:
        run.lifecycle.signalled(self.signal)


@dataclass(frozen=True, kw_only=True)
class Started(Event, event="start"):
    ranks: int


@dataclass(frozen=True, kw_only=True)
class Rewound(Event, event="rewound"):
    """The files of the rewind before it have been moved."""

    @property
    def lasts(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Reopened(Event, event="reopen"):
    change: str  # in words
    serial: int  # of the last save under the old plan
    before: dict[str, Any]  # what run.json said of the old plan

    @property
    def lasts(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Replayed(Event, event="replay"):
    parent: str
    reopened_at: list[int] | None = None  # the later steps at which the parent got another plan


class Forked(Replayed, event="fork"): ...


@dataclass(frozen=True, kw_only=True)
class Ended(Event):
    reason: str | None = _always(None)


class Finished(Ended, event="finished"): ...


class Stopped(Ended, event="stopped"): ...


class Interrupted(Ended, event="interrupted"): ...


class Failed(Ended, event="failed"): ...


def fold(
    events: Iterable[Event],
    step: int = 0,
    settings: Mapping[str, Any] | None = None,
    changes: Iterable[dict[str, Any]] = (),
) -> Steering:
    """What holds for a run that goes on from a checkpoint, given its step, settings and changes."""
    steering = Steering(settings or {}, tuple(changes))
    for event in events:
        if event.lasts:
            steering = event.folded(steering).from_step(step)
    return steering


def steer(run: Steered, command: Command) -> None:
    """Check a command, journal it and carry it out. One that is refused changes nothing."""
    events = replace(command, step=run.step).checked(run)
    steering = run.steering
    for event in events:
        steering = event.applied(steering)
    plan = run.plan_under(steering)
    run.record([event for event in events if event.is_journalled])
    run.follow(steering, plan)
    for event in events:
        event.carry_out(run)


def command_named(name: str, arguments: Mapping[str, Any], by: str = "loop") -> Command:
    """The command of this name, from a user's arguments."""
    return replace(_command(name).asked(**arguments), by=by)


def works_offline(name: str) -> bool:
    """Whether the command of this name needs no live run."""
    return _command(name).works_offline


def _command(name: str) -> type[Command]:
    if not issubclass(kind := _KINDS.get(name, Event), Command):
        raise ValueError(f"{name!r} is not a command")
    return kind


def ending(step: int, lifecycle: Lifecycle) -> Event:
    return parsed([{"step": step, "event": lifecycle.status, "reason": lifecycle.reason}])[0]


def parsed(entries: Iterable[Entry]) -> list[Event]:
    """The journal's entries as events. One of a later release is refused, unless it is harmless."""
    events = []
    for entry in entries:
        what = f"the event {entry['event']!r} at step {entry['step']}"
        if (kind := _KINDS.get(entry["event"])) is not None:
            try:
                events.append(
                    kind(**{f.name: entry[f.name] for f in fields(kind) if f.name in entry})
                )
            except TypeError:
                raise ValueError(f"the journal is corrupt: {what} lacks a field") from None
        elif entry.get("affects_training", True):
            raise ValueError(
                f"the journal has {what}, which this paceline does not know and which may change "
                "the training; upgrade paceline"
            )
    return events
