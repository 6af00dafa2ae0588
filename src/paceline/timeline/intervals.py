"""Intervals: on which steps a periodic action is due, in exact fractions."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import islice
from numbers import Rational, Real
from typing import Any, Literal, Protocol

from paceline.timeline.checks import ENDLESS, integer
from paceline.timeline.segments import Limits, Shape
from paceline.timeline.timeline import UNKNOWN_LENGTH, Timeline

Unit = Literal["steps", "epochs", "samples", "seconds"]


class Planned(Protocol):
    """A `Plan`, as far as this layer can see."""

    @property
    def _timeline(self) -> Timeline: ...


# Stands in for the plan where an interval in steps needs none.
_ANY_PLAN = Timeline(lambda epoch: Shape(ENDLESS, 1), Limits(epochs=1))


@dataclass(frozen=True, repr=False)
class Interval:
    """When something is due. Make one with `every`, `per_epoch`, `at` or `Interval.parse`.

    It is due on the step whose end reaches or passes the next multiple, at most once per step.
    """

    _unit: Unit
    _period: Fraction | None = None
    _marks: tuple[int, ...] = ()
    _limit: int | None = None

    @staticmethod
    def parse(text: "str | Interval") -> "Interval":
        """The interval that a text names, such as "2.5 steps", "3/epoch" or "10 min".

        >>> Interval.parse("0.25 epochs") == per_epoch(4)
        True
        """
        if isinstance(text, str):
            return _parse(text)
        if not isinstance(text, Interval):
            raise TypeError(f"{text!r} is not an interval; give it a unit, as in {_EXAMPLES}")
        return text

    def due(self, step_index: int, plan: Planned | None = None) -> bool:
        """Whether it fires on this step. An interval in steps needs no plan.

        >>> every(steps=2.5).due(4)
        True
        """
        step = integer("step_index", step_index, least=0)
        if self._unit == "steps":
            return self._fires(step, _ANY_PLAN)
        timeline = self._counted(plan)
        if step >= timeline.total_steps:
            raise IndexError(f"there is no step {step}; the plan has {timeline.total_steps} steps")
        return self._fires(step, timeline)

    def steps(self, plan: Planned) -> list[int]:
        """Every step of the plan on which it fires.

        >>> per_epoch(6).steps(Plan(torch.arange(20), batch_size=1))
        [3, 6, 9, 13, 16, 19]
        """
        return list(self._firings(self._counted(plan)))

    def __str__(self) -> str:
        if self._period is None:
            text = f"at {self._unit} {' '.join(map(str, self._marks))}"
        elif self._unit == "epochs" and self._period.numerator == 1:
            text = "epoch" if self._period == 1 else f"{self._period.denominator}/epoch"
        else:
            decimal = f"{float(self._period):.12g}"
            text = f"{decimal if Fraction(decimal) == self._period else self._period} {self._unit}"
        return text if self._limit is None else f"{text}, limit {self._limit}"

    def __repr__(self) -> str:
        return f"Interval.parse({str(self)!r})"

    def _counted(self, plan: Planned | None) -> Timeline:
        if self._unit == "seconds":
            raise ValueError(f'"{self}" depends on the clock; only step.due in a Run can tell')
        if plan is None:
            raise ValueError(f'"{self}" is counted in {self._unit}; pass the plan too')
        timeline = plan._timeline
        if timeline.known_steps and timeline.counts_samples and self._unit != "epochs":
            return timeline
        return timeline.counted(f'when "{self}" fires')

    def _check(self, timeline: Timeline) -> None:
        """Raise now what its first use would: a stream of unknown length has no half epochs."""
        if self._unit == "epochs":
            self._passed(0, timeline)

    def _is_never_due(self, timeline: Timeline) -> bool:
        counted = self._unit != "seconds" and timeline.exact
        return counted and next(self._firings(timeline), None) is None

    @cached_property
    def _text(self) -> str:
        return str(self)

    @cached_property
    def _ratio(self) -> tuple[int, int]:
        return (self._period or Fraction(1)).as_integer_ratio()  # ints are far faster per step

    def _passed(self, done: int, timeline: Timeline) -> int:
        """How many multiples or marks lie behind, once `done` steps are finished."""
        above, below = self._ratio
        if self._unit == "samples":
            return timeline.samples_before(done) * below // above
        if self._unit == "steps":
            return bisect_left(self._marks, done) if self._marks else done * below // above
        if below != 1 and not timeline.exact:
            raise ValueError(f'"{self}" needs the steps in an epoch, and {UNKNOWN_LENGTH}')
        finished, per_epoch = timeline.epochs_finished(done)
        if self._marks:
            return bisect_left(self._marks, finished // per_epoch)
        return finished * below // (per_epoch * above)

    def _fires(self, step: int, timeline: Timeline) -> bool:
        if self._unit == "steps" and not (self._marks or self._limit):
            above, below = self._ratio
            return (step + 1) * below % above < below  # the same, for the most common question
        passed = self._passed(step, timeline)
        if self._passed(step + 1, timeline) == passed:
            return False
        return self._limit is None or passed < self._limit or step <= _last_firing(self, timeline)

    def _reaching(self, passed: int, timeline: Timeline, start: int, stop: int) -> int:
        """The first step from `start` whose end leaves `passed` multiples behind, or `stop`."""
        return bisect_left(
            range(stop), passed, lo=start, key=lambda step: self._passed(step + 1, timeline)
        )

    def _firings(self, timeline: Timeline) -> Iterator[int]:
        def unlimited(step: int, stop: int) -> Iterator[int]:
            while step < stop:
                step = self._reaching(self._passed(step, timeline) + 1, timeline, step, stop)
                if step < stop:
                    yield step
                step += 1

        return islice(unlimited(0, timeline.total_steps), self._limit)

    def _previous(self, step: int, timeline: Timeline) -> int:
        """The last step before this one on which it fired, or -1."""
        passed = self._passed(step, timeline)
        previous = self._reaching(passed, timeline, 0, step) if passed else -1
        if self._limit is not None and passed > self._limit:
            return min(previous, _last_firing(self, timeline))
        return previous


@lru_cache(maxsize=64)
def _last_firing(interval: Interval, timeline: Timeline) -> int:
    return max(interval._firings(timeline))


def every(
    *,
    steps: float | Fraction | None = None,
    epochs: float | Fraction | None = None,
    samples: float | Fraction | None = None,
    seconds: float | Fraction | None = None,
    limit: int | None = None,
) -> Interval:
    """Due each time so many steps, epochs, samples or seconds have passed, `limit` times at most.

    Args:
        steps, epochs, samples, seconds: The period. Give exactly one; it may be a fraction.
            Samples are counted over all ranks, and seconds only while training.
        limit: Fire only the first so many times.

    >>> every(steps=2.5).steps(Plan(torch.arange(13), batch_size=1))
    [2, 4, 7, 9, 12]
    """
    unit, amount = _one_of("every", steps=steps, epochs=epochs, samples=samples, seconds=seconds)
    return Interval(unit, _exact(unit, amount), (), _checked(limit))


def per_epoch(times: float | Fraction, *, limit: int | None = None) -> Interval:
    """Due so many times in each epoch, however long it is, and always on its last step.

    Args:
        times: How often in an epoch.
        limit: Fire only the first so many times.

    >>> per_epoch(4).steps(Plan(torch.arange(30), batch_size=[3, 5], epochs=2))
    [2, 4, 7, 9, 11, 12, 14, 15]
    """
    return every(epochs=1 / _exact("times", times), limit=limit)


def at(
    *,
    steps: Iterable[int] | int | None = None,
    epochs: Iterable[int] | int | None = None,
    limit: int | None = None,
) -> Interval:
    """Due on these steps, or on the last step of these epochs.

    Args:
        steps, epochs: One number or several, counted from 0. Give exactly one of the two.
        limit: Fire only the first so many times.

    >>> at(epochs=[0, 2]).steps(Plan(torch.arange(10), batch_size=1, epochs=3))
    [9, 29]
    """
    unit, given = _one_of("at", steps=steps, epochs=epochs)
    listed = given if isinstance(given, Iterable) else [given]
    marks = sorted({integer(f"an entry of {unit}", mark, least=0) for mark in listed})
    if not marks:
        raise ValueError(f"{unit} is empty, so the interval would never be due")
    return Interval(unit, None, tuple(marks), _checked(limit))


def interval_for(name: str, given: Any) -> Interval:
    """The interval that an argument gives. An error names the argument."""
    try:
        return Interval.parse(given)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def _checked(limit: int | None) -> int | None:
    return None if limit is None else integer("limit", limit)


def _one_of(function: str, **options: Any) -> Any:
    given = [option for option in options.items() if option[1] is not None]
    if len(given) != 1:
        raise TypeError(f"{function}() takes exactly one of {', '.join(options)}")
    return given[0]


def _exact(name: str, amount: Any) -> Fraction:
    """The simplest fraction that a number can have meant: 0.1 is 1/10, and 1/3 is a third."""
    if isinstance(amount, bool) or not isinstance(amount, Real):
        raise TypeError(f"{name} is {amount!r}; it must be a number")
    if not 0 < float(amount) < math.inf:
        raise ValueError(f"{name} is {amount}; it must be finite and above 0")
    if isinstance(amount, Rational):
        return Fraction(int(amount.numerator), int(amount.denominator))
    written = Fraction(str(amount))
    simple = written.limit_denominator(100_000)
    return simple if math.isclose(simple, written, rel_tol=1e-14) else written


_EXAMPLES = '"100 steps", "0.5 epochs", "10000 samples", "10 min", "3/epoch" or "epoch"'
_UNITS: dict[str, tuple[Unit, int]] = {
    "step": ("steps", 1),
    "epoch": ("epochs", 1),
    "sample": ("samples", 1),
    **dict.fromkeys(["s", "sec", "second"], ("seconds", 1)),
    **dict.fromkeys(["min", "minute"], ("seconds", 60)),
    **dict.fromkeys(["h", "hr", "hour"], ("seconds", 3600)),
    "day": ("seconds", 86400),
}
_NUMBER = r"\d+/\d+|(?:\d[\d_]*\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?"


@lru_cache(maxsize=1024)
def _parse(text: str) -> Interval:
    body, limited, limit = " ".join(text.lower().split()).partition(" limit ")
    body = body.removeprefix("every ").removesuffix(",")
    try:
        if match := re.fullmatch(r"at (step|epoch)s? (\d+(?:(?:, | )\d+)*)", body):
            marks = [int(mark) for mark in re.findall(r"\d+", match[2])]
            interval = at(steps=marks) if match[1] == "step" else at(epochs=marks)
        elif match := re.fullmatch(rf"({_NUMBER}) ?(?:/|per) ?epoch", body):
            interval = per_epoch(Fraction(match[1]))
        elif match := re.fullmatch(rf"({_NUMBER})? ?({'|'.join(_UNITS)})s?", body):
            unit, scale = _UNITS[match[2]]
            interval = Interval(unit, _exact(unit, Fraction(match[1] or 1) * scale))
        elif re.search(r"\d,\d", body):
            raise ValueError("a comma in a number is ambiguous; write 10000 or 2.5")
        else:
            raise ValueError(f"write it like {_EXAMPLES}")
        return replace(interval, _limit=_checked(int(limit))) if limited else interval
    except (ValueError, ZeroDivisionError) as error:
        raise ValueError(f"{text!r} is not an interval: {error}") from None
