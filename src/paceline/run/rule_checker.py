"""`run.check`: showing each rule its value and its memory, and refusing rules that collide."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from paceline.run.reporting.log import Log
from paceline.run.rules import (
    KeepBest,
    RewindOnSpike,
    Rule,
    RuleInput,
    TimeLimit,
    memory_key,
    ranked_name,
)
from paceline.run.run_state import RunState
from paceline.run.step import Step
from paceline.store.direction import higher_is_better
from paceline.store.metrics import Row
from paceline.timeline.checks import ENDLESS


class RuleChecker:
    """Applies a run's rules. Every rank decides alike.

    Args:
        shared: Combines some of this step's values over the ranks, given this rank's weight.
        ask: `ask(command, **arguments)` has something done when the step is finished. The commands
            are stop(reason), save(), snapshot(name), rewind(step, spike) and skip(steps, draw).
    """

    def __init__(
        self,
        current: RunState,
        log: Log,
        shared: Callable[[Row, float], Row],
        ask: Callable[..., None],
        *,
        has_folder: bool,
    ) -> None:
        self._current, self._log, self._shared, self._ask = current, log, shared, ask
        self._has_folder = has_folder
        self._admitted: dict[str, Rule] = {}  # by the keys of their memories
        self._keepers: dict[str, KeepBest] = {}  # by the names of their snapshots

    def check(self, rules: Sequence[Rule], step: Step | None) -> None:
        """Apply the rules to what this step has logged so far. A collective."""
        if step is None:
            raise RuntimeError("run.check looks at a step's values; call it inside the loop")
        for rule in rules:
            self._admit(rule)
        current, row = self._current, self._values(rules, step)
        # The others must not act on a step that is about to be taken back.
        for rule in sorted(rules, key=lambda rule: not isinstance(rule, RewindOnSpike)):
            value = current.clock.seconds if isinstance(rule, TimeLimit) else row.get(rule.metric)
            if value is not None:
                memory = current.rules.setdefault(memory_key(rule), {})
                given = RuleInput(
                    self._ask, step.index, step.epoch, value, memory, current.steering.spikes
                )
                if rule._apply(given):
                    return

    def warn_of_idle_rules(self) -> None:
        """For a run that has ended. Until then, a metric may still come."""
        idle = (rule for key, rule in self._admitted.items() if key not in self._current.rules)
        for metric in sorted({rule.metric for rule in idle if not isinstance(rule, TimeLimit)}):
            warnings.warn(
                f"a rule watched {metric!r}, which was never logged before run.check in its step",
                stacklevel=3,
            )

    def _values(self, rules: Sequence[Rule], step: Step) -> Row:
        watched = {rule.metric for rule in rules if not isinstance(rule, TimeLimit)}
        row = self._log.row(step.index)
        if not watched.isdisjoint(row):
            self._log.fetch()
        own = {name: value for name, value in row.items() if name in watched}
        return self._shared(own, step.weight) if watched else own

    def _admit(self, rule: Any) -> None:
        """Refuse a rule that cannot work at its first check, long before its metric may come."""
        if not isinstance(rule, Rule):
            raise TypeError(f"rules holds {rule!r}; pass rules one by one, as in check(*rules)")
        key = memory_key(rule)
        if key in self._current.rules and self._admitted.get(key) == rule:
            return
        if isinstance(rule, RewindOnSpike):
            if not self._has_folder:
                raise ValueError(
                    "RewindOnSpike needs checkpoints, and the run has no folder; give a path"
                )
            self._current.feed.check_skip({"step": ENDLESS})
        if isinstance(rule, KeepBest):
            self._claim_names(rule)
            self._check_earlier_best(rule)
        self._admitted[key] = rule

    def _claim_names(self, rule: KeepBest) -> None:
        for name in (ranked_name(rule.name, place + 1) for place in range(rule.k)):
            if memory_key(other := self._keepers.setdefault(name, rule)) != memory_key(rule):
                raise ValueError(
                    f"KeepBest of {other.metric!r} and KeepBest of {rule.metric!r} would replace "
                    f'each other\'s snapshot {name!r}; give one of them a name, as name="other"'
                )

    def _check_earlier_best(self, rule: KeepBest) -> None:
        """A snapshot of this name from before a resume must have been ranked in the same way."""
        memories = self._current.rules
        lowest = KeepBest(rule.metric, mode="min", name=rule.name)
        is_corrected = rule.mode == "max" and higher_is_better(rule.metric)
        if is_corrected and memories.pop(memory_key(lowest), None):
            warnings.warn(
                f"so far this run has kept the lowest {rule.metric} as {rule.name!r}; from here on "
                "it keeps the highest, beginning with the next value",
                stacklevel=5,
            )
        remedy = 'to keep that one too, give this rule another name, as name="other"'
        for key, memory in memories.items():
            if memory.get("snapshot") != rule.name:
                continue
            if key != memory_key(rule):
                ranked_by = key.removeprefix("KeepBest ").removesuffix(f" {rule.name}")
                metric, _, mode = ranked_by.rpartition(" ")
                raise ValueError(
                    f"this run's {rule.name!r} has the {mode} of {metric!r}, and KeepBest would "
                    f"replace it by the {rule.mode} of {rule.metric!r}; {remedy}"
                )
            if rule.k > 1 and "ranking" not in memory:
                raise ValueError(
                    f"KeepBest has k={rule.k}, but this run has kept only one {rule.name!r} so "
                    f"far; {remedy}"
                )
