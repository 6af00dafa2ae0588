"""Stop rules. They are plain values: what they remember is kept, and saved, by the run."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Protocol

from paceline.store.checkpoints import check_name
from paceline.timeline.checks import integer
from paceline.timeline.intervals import Interval


class Judged(Protocol):
    """What a rule can do to the run."""

    def stop(self, reason: str | None = None) -> None: ...
    def snapshot(self, name: str | None = None) -> None: ...


@dataclass(frozen=True)
class RuleInput:
    """What a rule is shown: one step's value of its metric."""

    run: Judged
    step: int
    epoch: int
    value: float
    memory: dict[str, Any]


def _improves(case: RuleInput, mode: str, margin: float = 0.0) -> bool:
    sign, best = -1 if mode == "min" else 1, case.memory.get("best")
    if math.isnan(case.value) or (best is not None and not sign * (case.value - best) > margin):
        return False
    case.memory["best"] = case.value
    return True


def _check_mode(mode: str) -> None:
    if mode not in ("min", "max"):
        raise ValueError(f'mode is {mode!r}; it must be "min" or "max"')


@dataclass(frozen=True)
class EarlyStopping:
    """Stop when `patience` values in a row fail to beat the best by more than `min_delta`.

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

    def _judge(self, case: RuleInput) -> None:
        if case.memory.get("step") == case.step:
            return  # a second check must not count the same value as a miss
        case.memory["step"] = case.step
        gained = _improves(case, self.mode, self.min_delta)
        case.memory["waited"] = 0 if gained else case.memory.get("waited", 0) + 1
        if case.memory["waited"] >= self.patience:
            case.memory["waited"] = 0  # a run that is reopened gets its patience back
            case.run.stop(f"{self.metric} has not improved in {self.patience} checks")


@dataclass(frozen=True)
class Threshold:
    """Stop when a metric gets `below` or `above` a value, in epoch `from_epoch` or later.

    >>> rule = Threshold("loss", below=0.01, from_epoch=4)  # not on a curriculum's easy epochs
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

    def _judge(self, case: RuleInput) -> None:
        if case.epoch < self.from_epoch:
            return
        if self.below is not None and case.value < self.below:
            case.run.stop(f"{self.metric} is {case.value:g}, below {self.below:g}")
        elif self.above is not None and case.value > self.above:
            case.run.stop(f"{self.metric} is {case.value:g}, above {self.above:g}")


@dataclass(frozen=True)
class TimeLimit:
    """Stop for good after so much training, counted over all restarts and without pauses.

    >>> rule = TimeLimit("2 hours")
    """

    time: str | float  # a number is seconds

    def __post_init__(self) -> None:
        self._seconds()

    def _seconds(self) -> float:
        interval = Interval.parse(self.time if isinstance(self.time, str) else f"{self.time} s")
        if interval._unit != "seconds" or interval._period is None:
            raise ValueError(f'time is {self.time!r}; it must be a time, such as "90 min"')
        return float(interval._period)

    def _judge(self, case: RuleInput) -> None:
        if case.value >= self._seconds():
            case.run.stop(f"the time limit of {self._seconds():g} s is reached")


@dataclass(frozen=True)
class RequireFinite:
    """Raise FloatingPointError on a NaN or an infinity, so that spoilt weights are never saved.

    >>> rule = RequireFinite("loss")
    """

    metric: str = "loss"

    def _judge(self, case: RuleInput) -> None:
        if not math.isfinite(case.value):
            raise FloatingPointError(
                f"{self.metric} is {case.value} at step {case.step}, in epoch {case.epoch}; "
                f"plan.batch({case.step}) gives its batch"
            )


@dataclass(frozen=True)
class KeepBest:
    """Take a snapshot under `name` each time a metric is the best so far.

    >>> rule = KeepBest("accuracy", mode="max")  # later: load(path, {"model": model}, at="best")
    """

    metric: str
    _: KW_ONLY
    mode: Literal["min", "max"] = "min"
    name: str = "best"

    def __post_init__(self) -> None:
        _check_mode(self.mode)
        check_name(self.name)

    def _judge(self, case: RuleInput) -> None:
        if _improves(case, self.mode):
            case.run.snapshot(self.name)


Rule = EarlyStopping | Threshold | TimeLimit | RequireFinite | KeepBest


def memory_key(rule: Rule) -> str:
    """Leaves out patience and thresholds, so that editing those keeps the best value so far."""
    identity = (getattr(rule, field, None) for field in ("metric", "mode", "name"))
    return " ".join([type(rule).__name__, *filter(None, identity)])
