"""Stop rules. They are plain values: what they remember is kept, and saved, by the run."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from paceline.store.checkpoints import check_name
from paceline.store.checkpoints.aliases import slot
from paceline.store.checkpoints.writer import CheckpointWriter
from paceline.store.direction import higher_is_better
from paceline.timeline.checks import integer, real
from paceline.timeline.intervals import interval_for

Mode = Literal["min", "max"]


@dataclass(frozen=True)
class RuleInput:
    """What a rule is shown: one step's value of its metric."""

    ask: Callable[..., None]  # for something to be done when the step is finished
    step: int
    epoch: int
    value: float
    memory: dict[str, Any]  # saved in checkpoints, so a rewind takes it back
    spikes: Sequence[int]  # the steps at which the run has been rewound before


def _improves(given: RuleInput, mode: Mode | None, margin: float = 0.0) -> bool:
    sign, best = -1 if mode == "min" else 1, given.memory.get("best")
    if math.isnan(given.value) or (best is not None and not sign * (given.value - best) > margin):
        return False
    given.memory["best"] = given.value
    return True


def _check(metric: str) -> None:
    if not isinstance(metric, str):
        raise TypeError(f'metric is {metric!r}; it must be the name of a logged value, as "loss"')


def _mode(metric: str, given: Mode | None) -> Mode:
    """The one that is given, or else what the metric's name says."""
    _check(metric)
    if given is not None:
        if given not in ("min", "max"):
            raise ValueError(f'mode is {given!r}; it must be "min" or "max"')
        return given
    if (is_rising := higher_is_better(metric)) is None:
        raise ValueError(
            f"the name {metric!r} does not say whether lower or higher is better; "
            'give the rule mode="min" or mode="max"'
        )
    return "max" if is_rising else "min"


@dataclass(frozen=True)
class EarlyStopping:
    """Stop when `patience` values in a row fail to beat the best by more than `min_delta`.

    Args:
        metric: The name under which the value is logged.
        patience: How many values without a gain end the run.
        mode: "min" if lower is better, and "max" if higher is. By default the metric's name
            decides, as "val_loss" and "val_accuracy" do. A name that does not say is refused.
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
    mode: Mode | None = None
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        integer("patience", self.patience)
        real("min_delta", self.min_delta)
        object.__setattr__(self, "mode", _mode(self.metric, self.mode))

    def _apply(self, given: RuleInput) -> None:
        if given.memory.get("step") == given.step:
            return  # a second check must not count the same value as a miss
        given.memory["step"] = given.step
        gained = _improves(given, self.mode, self.min_delta)
        given.memory["waited"] = 0 if gained else given.memory.get("waited", 0) + 1
        if given.memory["waited"] >= self.patience:
            given.memory["waited"] = 0  # a run that is reopened gets its patience back
            given.ask("stop", reason=f"{self.metric} has not improved in {self.patience} checks")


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
        for name, bound in (("below", self.below), ("above", self.above)):
            real(name, 0 if bound is None else bound)
        _check(self.metric)
        integer("from_epoch", self.from_epoch, least=0)

    def _apply(self, given: RuleInput) -> None:
        if given.epoch < self.from_epoch:
            return
        if self.below is not None and given.value < self.below:
            given.ask("stop", reason=f"{self.metric} is {given.value:g}, below {self.below:g}")
        elif self.above is not None and given.value > self.above:
            given.ask("stop", reason=f"{self.metric} is {given.value:g}, above {self.above:g}")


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
        interval = interval_for(
            "time", self.time if isinstance(self.time, str) else f"{self.time} s"
        )
        if interval._unit != "seconds" or interval._period is None:
            raise ValueError(f'time is {self.time!r}; it must be a time, such as "90 min"')
        return float(interval._period)

    def _apply(self, given: RuleInput) -> None:
        if given.value >= self._seconds():
            given.ask("stop", reason=f"the time limit of {self._seconds():g} s is reached")


@dataclass(frozen=True)
class RequireFinite:
    """Raise FloatingPointError on a NaN or an infinity, so that ruined weights are never saved.

    A finite loss can have a NaN gradient, so the weights are checked too, before each save.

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

    def __post_init__(self) -> None:
        _check(self.metric)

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
        mode: "min" if lower is better, and "max" if higher is. By default the metric's name
            decides, as "val_loss" and "val_accuracy" do. A name that does not say is refused.
        name: The snapshot's name, for `load(path, state, at=name)`.
        k: How many to keep. With 3, they are "best", "best-2" and "best-3", in that order.

    >>> with Run("runs/best", Plan(torch.arange(4), batch_size=1), {}) as run:
    ...     for step in run:
    ...         run.log(accuracy=[0.5, 0.9, 0.7, 0.8][step.index])
    ...         run.check(KeepBest("accuracy"))
    >>> load("runs/best", {}, at="best")  # saved when two steps were finished
    2
    """

    metric: str
    _: KW_ONLY
    mode: Mode | None = None
    name: str = "best"
    k: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "mode", _mode(self.metric, self.mode))
        if self.name is None:
            raise TypeError('name is None; the best snapshot needs one, such as "best"')
        check_name(self.name)
        if integer("k", self.k) > 1:
            check_name(slot(self.name, self.k))

    def _apply(self, given: RuleInput) -> None:
        if self.k > 1 or "ranking" in given.memory:
            self._rank(given)
        elif _improves(given, self.mode):
            given.memory["snapshot"] = self.name
            given.ask("snapshot", name=self.name)

    def _rank(self, given: RuleInput) -> None:
        """The ranking has (value, slot, step), best first. A new one takes the last one's slot."""
        memory, saved_at, sign = given.memory, given.step + 1, 1 if self.mode == "min" else -1
        ranking = memory.get("ranking", [])[: self.k]
        place = sum(sign * value <= sign * given.value for value, _, _ in ranking)
        if place == self.k or math.isnan(given.value) or any(e[2] == saved_at for e in ranking):
            return
        ranking = ranking[: self.k - 1]
        slots = (slot(self.name, number) for number in range(1, self.k + 1))
        free = next(name for name in slots if all(name != taken for _, taken, _ in ranking))
        ranking.insert(place, [given.value, free, saved_at])
        memory.update(best=ranking[0][0], snapshot=self.name, ranking=ranking)
        given.ask("snapshot", name=free)


@dataclass(frozen=True)
class RewindOnSpike:
    """On a loss spike, go back to a checkpoint and train on with other samples in that step.

    The result equals, bit for bit, a run that skipped those steps from the start. It takes a
    checkpoint at its first step, so that there is one.

    Args:
        metric: The name under which the value is logged.
        factor: A spike is a value that is not finite, or above so many times the recent median.
        window: How many values the median is taken over.
        tries: After so many rewinds without getting `window` steps further, it raises
            FloatingPointError.

    >>> data = torch.ones(40).index_fill(0, torch.tensor(25), 99)
    >>> with Run("runs/spike", Plan(data, batch_size=1, sampler=InOrder()), {}) as run:
    ...     for step in run:
    ...         run.log(loss=step.batch.mean())
    ...         run.check(RewindOnSpike("loss"))
    >>> len(run.history()), max(row["loss"] for row in run.history())
    (40, 1.0)
    """

    metric: str = "loss"
    factor: float = 3
    window: int = 50
    tries: int = 3

    def __post_init__(self) -> None:
        _check(self.metric)
        real("factor", self.factor, above=1)
        integer("window", self.window)
        integer("tries", self.tries)

    def _apply(self, given: RuleInput) -> bool:
        """Say whether it rewinds."""
        step, value, recent = given.step, given.value, given.memory.setdefault("recent", [])
        if given.memory.get("step") == step:
            return False  # a second check must not count the same value again
        given.memory["step"] = step
        median = statistics.median(recent) if recent else 0
        if math.isfinite(value) and not (
            median and value > median + (self.factor - 1) * abs(median)
        ):
            if not recent:
                given.ask("save")
            recent[:] = [*recent, value][-self.window :]
            return False
        found = f"{self.metric} is {value:g} at step {step}"
        if not recent:
            raise FloatingPointError(f"{found}, the rule's first; there is nothing to go back to")
        if sum(at > step - self.window for at in given.spikes) >= self.tries:
            raise FloatingPointError(
                f"{found}, after {self.tries} rewinds that did not get {self.window} steps "
                "further, so single batches are not the cause; go further back with `paceline "
                "rewind`, and lower the learning rate"
            )
        given.ask("rewind", step=step, spike=step)
        again = given.spikes.count(step)  # then the substitutes were bad too, and others are drawn
        given.ask("skip", steps=[[step, step + 1]], **{"draw": again} if again else {})
        return True


Rule = EarlyStopping | Threshold | TimeLimit | RequireFinite | KeepBest | RewindOnSpike


def memory_key(rule: Rule) -> str:
    """Leaves out patience and thresholds, so that editing those keeps the best value so far."""
    identity = (getattr(rule, field, None) for field in ("metric", "mode", "name"))
    return " ".join([type(rule).__name__, *filter(None, identity)])


def ranked_name(name: str, place: int) -> str:
    """The name of the best snapshot, of the second best, and so on."""
    return name if place == 1 else f"{name}-{place}"


def aliases_in(memories: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The slot and the step behind "best", "best-2" and so on."""
    return {
        ranked_name(memory["snapshot"], place): [name, step]
        for memory in memories.values()
        for place, (_, name, step) in enumerate(memory.get("ranking", ()), 1)
    }


def lacking_snapshots(memories: Mapping[str, Any], saved: CheckpointWriter | None) -> list[str]:
    """The keys of the `KeepBest` memories whose best snapshot is not there."""
    return [
        key
        for key, memory in memories.items()
        if saved is not None and key.startswith(KeepBest.__name__) and "best" in memory
        if not saved.has_snapshot(
            memory["ranking"][0][1] if "ranking" in memory else memory["snapshot"]
        )
    ]


def check_finite(memories: Mapping[str, Any], step: int, *, are_finite: bool) -> None:
    """In a run with `RequireFinite`, refuse to save weights that are not finite."""
    if not are_finite and any(key.startswith(RequireFinite.__name__) for key in memories):
        raise FloatingPointError(
            f"some weights are NaN or infinite after step {step - 1}, as after a gradient that was "
            "not finite; they are not saved, so the run resumes from its last good checkpoint"
        )
