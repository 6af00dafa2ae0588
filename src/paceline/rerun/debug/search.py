"""Which samples are to blame: the step is made again and again, with others in their place.

The user's loop makes each attempt, so every function that needs one is a generator of steps.
"""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from paceline.rerun.debug.task import Outcome, Spike, is_bad
from paceline.store.debug_reports import Blame, Origin

T = TypeVar("T")
Steps = Generator[Any, None, T]
# The outcome with these samples replaced by a draw of stand-ins, and whether to trace it.
Attempt = Callable[[Sequence[int], int, bool], Steps[Outcome]]

OTHERS = (0, 1)  # draws from the rest of the data
COPIES = (2, 3, 4)  # draws that are copies of one of the step's own samples

_FURTHER = (5, 6, 7, 8)  # more draws from the rest of the data
_MOST_PARTNERS = 2
_NEAR_OVERFLOW = {"float16": 65504 / 8, "bfloat16": 1e10, "float32": 1e10}


class TooMany(Exception):
    """An attempt raises this when the search has had its share."""


@dataclass(frozen=True)
class Verdict:
    blame: Blame
    samples: Sequence[int] = ()
    partners: Sequence[int] = ()  # without which those do no harm
    others_fail: bool = False  # whether stand-ins from the rest of the data have failed too


@dataclass
class Search:
    """The step goes wrong with these `samples`, every time that it is made."""

    samples: list[int]
    attempt: Attempt
    has_draw: Callable[[int], bool]
    origin: Origin | None
    spike: Spike | None  # if that is all that is wrong
    ceiling: float | None
    is_fatal: bool = False  # whether an attempt that goes wrong costs a new start of the script
    _draw: int = field(default=0, init=False)
    _at_best: Outcome | None = field(default=None, init=False)  # if no attempt can be all finite

    def verdict(self) -> Steps[Verdict]:
        # Copies of one sample are no usual batch, and could hide a fault of the weights. They serve
        # where the fault is plainly in a sample, and so common that other batches have it too.
        origin = self.origin
        is_plain = origin and (
            origin["phase"] == "batch" or (origin["value"] == "error" and origin["op"])
        )
        draws = list(filter(self.has_draw, OTHERS + COPIES if is_plain else OTHERS))
        if not draws:
            return Verdict("no others")
        try:
            return (yield from self._of_spike(draws) if self.spike else self._of_fault(draws))
        except TooMany:
            return Verdict("many")

    def _of_fault(self, draws: list[int]) -> Steps[Verdict]:
        for draw in draws:
            self._draw = draw
            if (yield from self._cures(self.samples)):
                break
        else:
            self._draw = draws[0]
            if not (yield from self._is_carried_over()):
                return Verdict("none")
        # A fault that comes with a count of the loop's own, as enumerate's, passes by itself.
        for count in (1,) if self.is_fatal else (1, 2):
            if self._is_cured((yield from self.attempt([], count, bool(self._at_best)))):
                return Verdict("unsteady")
        if (yield from self._has_diverged()):
            return Verdict("diverged")
        # Weights at the edge of overflow let one batch pass and not the next, by mere chance.
        for draw in filter(self.has_draw, OTHERS + _FURTHER if self._overflowing() else ()):
            if not (yield from self._cures(self.samples, draw)):
                return Verdict("unclear")
        found = yield from fewest(self.samples, self._cures, parts=8 if self.is_fatal else 2)
        if not (yield from self._is_confirmed(found, draws)):
            return Verdict("unclear")
        others_fail, rest = self._draw != draws[0], self._without(found)

        def fails_with(kept: Sequence[int]) -> Steps[bool]:
            return not (yield from self._cures(self._without([*found, *kept])))

        partners = yield from fewest(rest, fails_with, most=_MOST_PARTNERS + 1)
        if len(partners) <= _MOST_PARTNERS:
            return Verdict("samples", found, partners, others_fail)
        if len(found) > 1 or self._overflowing():  # any change cures one that is only just so
            return Verdict("unclear")
        for other in (rest[0], rest[len(rest) // 2], rest[-1]):
            if not (yield from self._cures([other])):
                return Verdict("unclear")
        return Verdict("batch", found)

    def _of_spike(self, draws: list[int]) -> Steps[Verdict]:
        assert self.spike is not None
        for draw in draws:
            if not (yield from self._cures(self.samples, draw)):
                return Verdict("none")
        found = yield from fewest(self.samples, self._cures)
        # Near the line any sample can tip the scale, so each must weigh more than usual ones do.
        least = 1.5 * self.spike["spread"] / len(self.samples) ** 0.5
        cured = yield from self._loss(found)
        for sample in found:
            if (yield from self._loss([each for each in found if each != sample])) < cured + least:
                return Verdict("many")
        return Verdict("samples", found)

    def _cures(self, replaced: Sequence[int], draw: int | None = None) -> Steps[bool]:
        if not replaced:
            return False
        draw = self._draw if draw is None else draw
        return self._is_cured((yield from self.attempt(replaced, draw, bool(self._at_best))))

    def _is_cured(self, outcome: Outcome) -> bool:
        if (best := self._at_best) and not outcome["error"]:
            is_no_worse = set(outcome["not_finite"]) <= set(best["not_finite"])
            return is_no_worse and outcome["origin"] in (None, best["origin"])
        if self.spike is None or outcome["loss"] is None or is_bad(outcome):
            return not is_bad(outcome)
        return outcome["loss"] <= self.spike["highest"] + self.spike["spread"] / 2

    def _is_carried_over(self) -> Steps[bool]:
        """Whether other samples only keep the NaN of the real step, as a running total does.

        Nothing puts back a variable outside the state. So then attempts are judged by their trace.
        """
        if self.origin is None or self.origin["value"] == "error":
            return False
        best = yield from self.attempt(self.samples, self._draw, True)
        origin = best["origin"]
        is_new = origin and (origin["made"] or origin["phase"] == "batch" or origin == self.origin)
        if best["error"] or is_new or not is_bad(best):
            return False
        self._at_best = best
        return True

    def _loss(self, replaced: Sequence[int]) -> Steps[float]:
        return (yield from self.attempt(replaced, self._draw, False))["loss"] or 0.0

    def _has_diverged(self) -> Steps[bool]:
        """Whether any batch comes close to failing, so that it is mere chance which one does."""
        if self.origin is not None and self.origin["phase"] == "batch":
            return False
        dtype = self._overflowing()
        outcome = yield from self.attempt(self.samples, self._draw, bool(dtype))
        is_high = self.ceiling is not None and self.ceiling < abs(outcome["loss"] or 0) < math.inf
        return is_high or (
            dtype is not None and outcome["peaks"].get(dtype, 0) > _NEAR_OVERFLOW[dtype]
        )

    def _overflowing(self) -> str | None:
        """The dtype whose range may be too small, if the fault can be an overflow."""
        if (origin := self.origin) is None or origin["dtype"] not in _NEAR_OVERFLOW:
            return None
        if origin["phase"] == "batch":
            return None
        is_possible = origin["value"] in ("inf", "-inf") or origin["dtype"] == "float16"
        return origin["dtype"] if is_possible else None

    def _is_confirmed(self, found: list[int], draws: list[int]) -> Steps[bool]:
        """Whether the cure is that these have gone, and not which ones have come."""
        for draw in (draw for draw in draws if draw != self._draw):
            if found and (yield from self._cures(found, draw)):
                return True
        return bool(found) and len(draws) == 1

    def _without(self, some: Sequence[int]) -> list[int]:
        return [sample for sample in self.samples if sample not in some]


def fewest(
    items: Sequence[int],
    suffice: Callable[[Sequence[int]], Steps[bool]],
    *,
    most: int | None = None,
    parts: int = 2,
) -> Steps[list[int]]:
    """Some of the items that suffice, and of which none can be spared, given that all suffice.

    The shortest prefix that suffices ends in one of them. It is found by bisection, and then the
    next one among those before it. The search ends early with `most` of them. With more `parts`
    than 2, there are more trials, but fewer that do not suffice.
    """
    found: list[int] = []
    is_dense = False  # then the next item is tried at once, as a whole batch may be bad
    while items and len(found) != most:
        short, enough = 0, len(items)
        if is_dense and not (yield from suffice([*found, *items[:-1]])):
            short = enough - 1
        elif (yield from suffice(found)):
            break
        while enough - short > 1:
            middle = enough - max((enough - short) // parts, 1)
            if (yield from suffice([*found, *items[:middle]])):
                enough = middle
            else:
                short = middle
        found.append(items[enough - 1])
        is_dense, items = enough == len(items), items[: enough - 1]
    return sorted(found)


def result(search: Steps[T]) -> T:
    """That of a search whose attempts need no loop."""
    try:
        next(search)
    except StopIteration as end:
        found: T = end.value
        return found
    raise AssertionError("it has asked for a step")
