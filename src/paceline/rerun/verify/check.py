"""Which starts `verify` makes, in which order, and what it concludes from them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from paceline.rerun.launch import Failed, Launch, Script, script
from paceline.rerun.records import Record, is_ignored
from paceline.rerun.verify import causes, report
from paceline.rerun.verify.compare import Difference, differences, stretch_ends
from paceline.rerun.verify.task import RECORDER, Task
from paceline.rerun.words import listed

_REBUILD = (
    "If the loop grows the state, as by a wider head, a parameter group or a new entry, pass "
    "Run(rebuild=...). Whatever an earlier step made must be in the state, and the plan must be "
    "the same at each start."
)


def verify(launch: Launch, steps: int, ignore: Sequence[str] = ()) -> bool:
    """Start the script several times and print the report. Say whether the script is exact."""
    with script(launch) as own:
        check = _Check(own, ignore)
        try:
            exact = check.compare(steps)
        except Failed as failed:
            report.failure(failed, check.resumed_at)
            exact = False
    if check.ignored:
        check.notes.append(f"Ignored, and not the same: {listed(check.ignored, 20)}.")
    if check.warnings or check.notes:
        report.say()
    for warning in check.warnings.values():
        report.say(warning, "NotExact warning: ")
    for note in check.notes:
        report.say(note, "- ")
    return exact


def _resume_steps(unbroken: Record) -> list[int]:
    """Where to interrupt: after one step, at an epoch's end, and late in mid-epoch.

    One step is part of the way through any cycle, such as that of accumulated gradients.
    """
    epochs = {step: line["epoch"] for (step, _), line in unbroken.steps.items()}
    steps = range(1, unbroken.end["next_step"])
    ends = [step for step in steps if epochs[step] != epochs[step - 1]]
    others = [step for step in steps if step not in ends]
    late = sorted(others, key=lambda step: abs(step - 0.75 * steps.stop - 0.1))
    return sorted({*steps[:1], *ends[:1], *late[:1]})


class _Check:
    """The starts of one script, and what they have shown beside the verdict."""

    def __init__(self, script: Script, ignore: Sequence[str]) -> None:
        self._script, self._ignore = script, ignore
        self.resumed_at = 0  # in the latest start
        self.warnings: dict[str, str] = {}
        self.ignored: dict[str, None] = {}  # in order
        self.notes: list[str] = []

    def compare(self, steps: int) -> bool:
        self._unbroken = unbroken = self._start("unbroken", steps)
        end, self._resumes = unbroken[0].end, _resume_steps(unbroken[0])
        # A loop that ends by `break` is followed into the step in which it does.
        broke = end["status"] == "left" and end["next_step"] - 1 not in stretch_ends(unbroken[0])
        self._stop = end["next_step"] + broke
        self.notes += report.scope(unbroken[0], self._resumes)

        own = unbroken[0].start["workers"]
        title = f"with workers={0 if own else 2} instead of {own}"
        other = self._with_other_workers(title)
        by_workers = self._differences(other) if other else []
        again = other
        if by_workers or not again:  # otherwise that was an unbroken run again, and equal
            again = self._start("unbroken again", self._stop, resumes=self._resumes, reread=True)
        if found := self._differences(again):
            return self._differs("unbroken again", found, causes.of_repeat, again)
        if by_workers:
            return self._differs(title, by_workers, causes.of_workers, again)
        if cause := causes.of_never_resuming(unbroken[0], again[0]):
            report.never_resumes(cause)
            return False
        if exact := self._resumes_exactly(again):
            report.exact(has_folder=unbroken[0].start["path"] is not None)
        return exact

    def _with_other_workers(self, title: str) -> list[Record] | None:
        try:
            return self._start(
                f"unbroken again, {title}", self._stop, other_workers=True, resumes=self._resumes
            )
        except Failed as failed:  # which does not keep it from resuming with its own number
            self.notes.append(f"Not checked {title}: there the script {failed.what}.")
            return None

    def _resumes_exactly(self, again: list[Record]) -> bool:
        """Interrupt one run several times, and compare after each start."""
        resumed = [Record([]) for _ in again]
        stops = [*self._resumes, self._stop] if self._resumes else []
        for begin, stop in zip([0, *self._resumes], stops, strict=False):
            title = f"resumed at step {begin}" if begin else "started anew"
            then = f", and interrupted before step {stop}" if stop != self._stop else ""
            more = self._start(title + then, stop, begin=begin)
            resumed = [Record(a.lines + b.lines) for a, b in zip(resumed, more, strict=True)]
            if found := self._differences(resumed, stop):
                return self._differs(title, found, causes.of_resume, self._unbroken, again, resumed)
        return True

    def _differences(self, found: list[Record], stop: int | None = None) -> list[Difference]:
        counted = []
        for each in differences(self._unbroken, found, stop or self._stop):
            if each.name and is_ignored(each.name, self._ignore):
                self.ignored[re.sub(r"\[\d+\]", "[...]", each.name)] = None
            else:
                counted.append(each)
        return counted

    def _differs(
        self,
        title: str,
        found: list[Difference],
        cause: Callable[..., causes.Cause],
        *evidence: list[Record],
    ) -> bool:
        of_rank = [each[found[0].rank] for each in evidence]
        report.difference(title, found, len(self._unbroken), cause(found[0], *of_rank))
        return False

    def _start(self, title: str, stop: int, *, begin: int = 0, **options: Any) -> list[Record]:
        """Run the script once: from nothing or, with `begin`, from where it was last stopped."""
        report.say(title, f"Start {self._script.starts + 1}: ")
        self.resumed_at = begin
        if not begin:
            self._script.forget_runs()
        start = self._script.start(RECORDER, asdict(Task(stop, **options)))
        for warning in re.findall(r"\bNotExact: (.*)", start.output):
            self.warnings.setdefault(re.sub(r"\d+", "", warning), warning)
        if not start.is_complete:
            failed = start.failure()
            failed.advice = failed.advice or _REBUILD * bool(begin)
            raise failed
        if (first := start.records[0].start["first_step"]) != begin:
            advice = "It must not delete its run folder."
            raise Failed(f"began at step {first}", advice, start.output)
        if not begin and not start.records[0].steps:
            advice = "A step is finished when the loop asks for the next one."
            raise Failed("finished no step", advice, start.output)
        return start.records
