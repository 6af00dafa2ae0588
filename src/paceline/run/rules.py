"""Stop rules. They are plain values: what they remember is kept, and saved, by the run."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Protocol

from paceline.store.checkpoints import check_name
from paceline.timeline.checks import integer
from paceline.timeline.intervals import Interval


class Steerable(Protocol):
    """What a rule can do to the run."""

    def stop(self, reason: str | None = None) -> None: ...
    def snapshot(self, name: str | None = None) -> None: ...


@dataclass(frozen=True)
class RuleInput:
    """What a rule is shown: one step's value of its metric."""

    run: Steerable
    step: int
    epoch: int
    value: float
    memory: dict[str, Any]


def _improves(given: RuleInput, mode: str, margin: float = 0.0) -> bool:
    sign, best = -1 if mode == "min" else 1, given.memory.get("best")
    if math.isnan(given.value) or (best is not None and not sign * (given.value - best) > margin):
        return False
    given.memory["best"] = given.value
    return True


def _check_mode(mode: str) -> None:
    if mode not in ("min", "max"):
        raise ValueError(f'mode is {mode!r}; it must be "min" or "max"')


@dataclass(frozen=True)
class EarlyStopping:
    """Stop when `patience` values in a row fail to beat the best by more than `min_delta`.

    Args:
        metric: The name under which the value is logged.
        patience: How many values without a gain end the run.
        mode: "min" if lower is better, and "max" if higher is.
        min_delta: The least change that counts as a gain.

    >>> with Run(None, Plan(torch.arange(9), batch_size=1), {}) as run:
    ...     for step in run:
    ...         run.log(error=[5, 3, 4, 3, 2][step.index])
    ...         run.check(EarlyStopping("error", patience=2))
    >>> run.status, run.next_step
    ('stopped', 4)
    """

    metric: str
    patience: int = 3
    _: KW_ONLY
    mode: Literal["min", "max"] = "min"
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        integer("patience", self.patience)
        _check_mode(self.mode)

    def _apply(self, given: RuleInput) -> None:
        if given.memory.get("step") == given.step:
            return  # a second check must not count the same value as a miss
        given.memory["step"] = given.step
        gained = _improves(given, self.mode, self.min_delta)
        given.memory["waited"] = 0 if gained else given.memory.get("waited", 0) + 1
        if given.memory["waited"] >= self.patience:
            given.memory["waited"] = 0  # a run that is reopened gets its patience back
            given.run.stop(f"{self.metric} has not improved in {self.patience} checks")


@dataclass(frozen=True)
class Threshold:
    """Stop when a metric gets `below` or `above` a value, in epoch `from_epoch` or later.

    Args:
        metric: The name under which the value is logged.
        below, above: The values to stop at. Give one or both.
        from_epoch: The first epoch in which it applies, as after a curriculum's easy epochs.

    >>> with Run(None, Plan(torch.arange(9), batch_size=1), {}) as run:
    ...     for step in run:
    ...         run.log(loss=1 / (step.index + 1))
    ...         run.check(Threshold("loss", below=0.3))
    >>> run.status, run.next_step
    ('stopped', 4)
    """

    metric: str
    _: KW_ONLY
    below: float | None = None
    above: float | None = None
    from_epoch: int = 0

    def __post_init__(self) -> None:
        if self.below is None and self.above is None:
            raise TypeError("Threshold needs a value to stop below or above")
        integer("from_epoch", self.from_epoch, least=0)

    def _apply(self, given: RuleInput) -> None:
        if given.epoch < self.from_epoch:
            return
        if self.below is not None and given.value < self.below:
            given.run.stop(f"{self.metric} is {given.value:g}, below {self.below:g}")
        elif self.above is not None and given.value > self.above:
            given.run.stop(f"{self.metric} is {given.value:g}, above {self.above:g}")


@dataclass(frozen=True)
class TimeLimit:
    """Stop after so much training, counted over all restarts and without pauses.

    Args:
        time: Text such as "90 min" or "2 h", or a number of seconds.

    >>> import time
    >>> with Run(None, Plan(range(10**9), batch_size=1), {}) as run:
    ...     for step in run:
    ...         time.sleep(0.01)
    ...         run.check(TimeLimit("0.05 s"))
    >>> run.status
    'stopped'
    """

    time: str | float

    def __post_init__(self) -> None:
        self._seconds()

    def _seconds(self) -> float:
        interval = Interval.parse(self.time if isinstance(self.time, str) else f"{self.time} s")
        if interval._unit != "seconds" or interval._period is None:
            raise ValueError(f'time is {self.time!r}; it must be a time, such as "90 min"')
        return float(interval._period)

    def _apply(self, given: RuleInput) -> None:
        if given.value >= self._seconds():
            given.run.stop(f"the time limit of {self._seconds():g} s is reached")


@dataclass(frozen=True)
class RequireFinite:
    """Raise FloatingPointError on a NaN or an infinity, so that ruined weights are never saved.

    Args:
        metric: The name under which the value is logged.

    >>> with Run(None, Plan(torch.arange(9), batch_size=1), {}) as run:
    ...     for step in run:
    ...         run.log(loss=1 / torch.tensor(2 - step.index))
    ...         run.check(RequireFinite("loss"))
    Traceback (most recent call last):
    FloatingPointError: loss is inf at step 2, in epoch 0; plan.batch(2) gives its batch
    """

    metric: str = "loss"

    def _apply(self, given: RuleInput) -> None:
        if not math.isfinite(given.value):
            raise FloatingPointError(
                f"{self.metric} is {given.value} at step {given.step}, in epoch {given.epoch}; "
                f"plan.batch({given.step}) gives its batch"
            )


@dataclass(frozen=True)
class KeepBest:
    """Take a snapshot under `name` each time a metric is the best so far.

    Args:
        metric: The name under which the value is logged.
        mode: "min" if lower is better, and "max" if higher is.
        name: The snapshot's name, for `load(path, state, at=name)`.

    >>> with Run("runs/best", Plan(torch.arange(4), batch_size=1), {}) as run:
    ...     for step in run:
    ...         run.log(accuracy=[0.5, 0.9, 0.7, 0.8][step.index])
    ...         run.check(KeepBest("accuracy", mode="max"))
    >>> load("runs/best", {}, at="best")  # saved when two steps were finished
    2
    """

    metric: str
    _: KW_ONLY
    mode: Literal["min", "max"] = "min"
    name: str = "best"

    def __post_init__(self) -> None:
        _check_mode(self.mode)
        check_name(self.name)

    def _apply(self, given: RuleInput) -> None:
        if _improves(given, self.mode):
            given.run.snapshot(self.name)


Rule = EarlyStopping | Threshold | TimeLimit | RequireFinite | KeepBest


def memory_key(rule: Rule) -> str:
    """Leaves out patience and thresholds, so that editing those keeps the best value so far."""
    identity = (getattr(rule, field, None) for field in ("metric", "mode", "name"))
    return " ".join([type(rule).__name__, *filter(None, identity)])
