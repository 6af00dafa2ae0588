"""What a journal folds into: the settings, changes and skips in force, and what is still ahead."""

import json
import zlib
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

from paceline.store.steering.settable import merged, without

_STEP = attrgetter("step")


class Ahead(NamedTuple):
    """The values of a `set` or a `replan`, and the step at which they will apply."""

    step: int
    values: dict[str, Any]

    def as_change(self) -> dict[str, Any]:
        return {"step": self.step, **self.values}


@dataclass(frozen=True)
class Steering:
    """How a run has been steered, as seen from one of its steps."""

    settings: Mapping[str, Any] = field(default_factory=dict)  # None lifts what a wider key has set
    changes: tuple[dict[str, Any], ...] = ()  # of the plan, each with its step
    skips: tuple[dict[str, Any], ...] = ()  # each with the step from which it holds
    settings_ahead: tuple[Ahead, ...] = ()
    changes_ahead: tuple[Ahead, ...] = ()
    spikes: tuple[int, ...] = ()  # the steps at which a rule has rewound

    @property
    def revision(self) -> int:
        """A number that changes whenever the plan's steps do, so that a preview can go stale."""
        by_step: dict[int, dict[str, Any]] = {}
        for change in (*self.changes, *map(Ahead.as_change, self.changes_ahead)):
            if counts := {k: v for k, v in change.items() if k in ("batch_size", "end")}:
                by_step.setdefault(change["step"], {}).update(counts)
        return zlib.crc32(json.dumps(by_step, sort_keys=True).encode())

    @property
    def skipped_errors(self) -> int:
        """How many samples `skip_errors` has skipped."""
        return sum("error" in skip for skip in self.skips)

    def with_settings(self, values: Mapping[str, Any]) -> "Steering":
        return replace(self, settings=merged(self.settings, values))

    def with_change(self, step: int, values: Mapping[str, Any]) -> "Steering":
        """Changes at one step become one."""
        if self.changes and self.changes[-1]["step"] == step:
            return replace(self, changes=(*self.changes[:-1], {**self.changes[-1], **values}))
        return replace(self, changes=(*self.changes, {"step": step, **values}))

    def settings_due(self, step: int) -> "Steering":
        """With the settings that are ahead for this step in force."""
        if not self.settings_ahead or self.settings_ahead[0].step > step:
            return self
        rest = replace(self, settings_ahead=self.settings_ahead[1:])
        return rest.with_settings(self.settings_ahead[0].values)

    def changes_due(self, step: int) -> "Steering":
        """With the change that is ahead for this step in force."""
        if not self.changes_ahead or self.changes_ahead[0].step > step:
            return self
        rest = replace(self, changes_ahead=self.changes_ahead[1:])
        return rest.with_change(*self.changes_ahead[0])

    def from_step(self, step: int) -> "Steering":
        """Without what was ahead for earlier steps."""
        settings, changes = (
            ahead[bisect_left(ahead, step, key=_STEP) :]
            for ahead in (self.settings_ahead, self.changes_ahead)
        )
        return replace(self, settings_ahead=settings, changes_ahead=changes)


def with_ahead(ahead: tuple[Ahead, ...], step: int, values: Mapping[str, Any]) -> tuple[Ahead, ...]:
    """With these values at this step. They cancel those for the same keys at later steps."""
    place = bisect_left(ahead, step, key=_STEP)
    later = dict(ahead[place:])
    own = Ahead(step, merged(later.pop(step, {}), values))
    kept = (Ahead(at, without(theirs, values)) for at, theirs in later.items())
    return (*ahead[:place], own, *(each for each in kept if each.values))
