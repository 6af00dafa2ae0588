"""Which trials are run, in which order, and what is concluded from them."""

import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline.cli.verify import causes, records, report
from paceline.cli.verify.compare import Difference, Measurements, differences
from paceline.cli.verify.records import Record
from paceline.store.scratch import Instructions

# Runs the script once, with its output going to a file. It gives the exit status, or None if hung.
Launch = Callable[[Instructions, Path], int | None]


class Failed(Exception):
    """A start of the script left nothing to compare."""

    def __init__(self, when: str, what: str, advice: str, output: str) -> None:
        self.when, self.what, self.advice, self.output = when, what, advice, output


def check(launch: Launch, steps: int) -> bool:
    """Run the trials and print the report. Say whether the script is exact."""
    with tempfile.TemporaryDirectory(prefix="paceline-verify-") as scratch:
        trials = Trials(launch, Path(scratch).resolve())
        try:
            exact = trials.compare(steps)
        except Failed as failed:
            report.failure(f"{failed.when} script {failed.what}.", failed.advice, failed.output)
            exact = False
    if trials.warnings or trials.notes:
        report.say()
    for warning in trials.warnings.values():
        report.say(warning, "NotExact warning: ")
    for note in trials.notes:
        report.say(note, "- ")
    return exact


def resume_steps(unbroken: Record) -> list[int]:
    """Where to interrupt: after one step, at an epoch's end, and late in mid-epoch.

    One step is part of the way through any cycle, such as that of accumulated gradients.
    """
    epochs = {step: line["epoch"] for (step, _), line in unbroken.steps.items()}
    steps = range(1, unbroken.end["next_step"])
    ends = [step for step in steps if epochs[step] != epochs[step - 1]]
    others = [step for step in steps if step not in ends]
    late = sorted(others, key=lambda step: abs(step - 0.75 * steps.stop - 0.1))
    return sorted({*steps[:1], *ends[:1], *late[:1]})


class Trials:
    """The starts of one script, and what they have shown beside the verdict."""

    def __init__(self, launch: Launch, scratch: Path) -> None:
        self._launch, self._scratch = launch, scratch
        self._count = 0
        self.warnings: dict[str, str] = {}
        self.notes: list[str] = []

    def compare(self, steps: int) -> bool:
        self._unbroken = unbroken = self._start("unbroken", steps)
        end, self._resumes = unbroken[0].end, resume_steps(unbroken[0])
        # A loop that ends by `break` is followed into the step in which it does.
        broke = end["status"] == "left" and end["next_step"] - 1 not in unbroken[0].stretch_ends
        self._stop = end["next_step"] + broke
        self.notes += report.scope(unbroken[0], self._resumes)

        own = unbroken[0].start["workers"]
        trial = f"with workers={0 if own else 2} instead of {own}"
        other = self._with_other_workers(trial)
        by_workers = self._differences(other) if other else []
        again = other
        if by_workers or not again:  # otherwise that was an unbroken run again, and equal
            again = self._start("unbroken again", self._stop, resumes=self._resumes, reread=True)
        self._measurements = Measurements(unbroken[0], self._differences(again))
        if unbroken[0].start["path"] != again[0].start["path"]:
            self.notes.append(
                "The Run's folder has another name at each start. To resume, it must be the same."
            )

        if found := self._measurements.without(self._differences(again)):
            exact = self._differs("unbroken again", found, causes.of_repeat, again)
        elif found := self._measurements.without(by_workers):
            exact = self._differs(trial, found, causes.of_workers, again)
        elif exact := self._resumes_exactly(again):
            report.say()
            report.say("Exact: every batch, entry of the state and logged value was the same.")
        if excused := self._measurements.excused:
            self.notes.append(
                f"Taken for measurements of time, speed or memory, and allowed to differ: "
                f"{report.listed(excused, 20)}. If one is no such thing, it is not exact."
            )
        return exact

    def _with_other_workers(self, trial: str) -> list[Record] | None:
        try:
            return self._start(
                f"unbroken again, {trial}", self._stop, other_workers=True, resumes=self._resumes
            )
        except Failed as failed:  # which does not keep it from resuming with its own number
            self.notes.append(f"Not checked {trial}: there the script {failed.what}.")
            return None

    def _resumes_exactly(self, again: list[Record]) -> bool:
        """Interrupt one run several times, and compare after each start."""
        resumed = [Record([]) for _ in again]
        stops = [*self._resumes, self._stop] if self._resumes else []
        for begin, stop in zip([0, *self._resumes], stops, strict=False):
            trial = f"resumed at step {begin}" if begin else "started anew"
            then = f", and interrupted before step {stop}" if stop != self._stop else ""
            more = self._start(trial + then, stop, begin=begin)
            resumed = [Record(a.lines + b.lines) for a, b in zip(resumed, more, strict=True)]
            if found := self._measurements.without(self._differences(resumed, stop)):
                return self._differs(trial, found, causes.of_resume, self._unbroken, again, resumed)
        return True

    def _differences(self, found: list[Record], stop: int | None = None) -> list[Difference]:
        return differences(self._unbroken, found, stop or self._stop)

    def _differs(
        self,
        trial: str,
        found: list[Difference],
        cause: Callable[..., causes.Cause],
        *evidence: list[Record],
    ) -> bool:
        of_rank = [each[found[0].rank] for each in evidence]
        report.difference(trial, found, len(self._unbroken), cause(found[0], *of_rank))
        return False

    def _start(self, trial: str, stop: int, *, begin: int = 0, **options: Any) -> list[Record]:
        """Run the script once: from nothing or, with `begin`, from where it was last stopped."""
        self._count += 1
        report.say(trial, f"Start {self._count}: ")
        runs, folder = self._scratch / "runs", self._scratch / f"start-{self._count}"
        if not begin and runs.exists():
            shutil.rmtree(runs)
        (folder / "records").mkdir(parents=True)
        given = Instructions(str(runs), str(folder / "records"), stop, **options)
        status = self._launch(given, folder / "output")
        output = (folder / "output").read_text(errors="replace")
        for warning in re.findall(r"\bNotExact: (.*)", output):
            self.warnings.setdefault(re.sub(r"\d+", "", warning), warning)
        found = records.read(given)
        if fault := _fault(found, status, begin, output):
            when = f"NOT EXACT: when resumed at step {begin}, the" if begin else "NOT CHECKED: the"
            raise Failed(when, *fault, output)
        return found


def _fault(found: list[Record], status: int | None, begin: int, out: str) -> tuple[str, str] | None:
    """What kept this start from giving a record to compare, and what to do about it."""
    if status is None:
        return "hung, or was too slow", "If it needs longer to reach a step, raise --timeout."
    if found and all(record.lines and "status" in record.end for record in found):
        if (first := found[0].start["first_step"]) != begin:
            return f"began at step {first}", "It must not delete its run folder, or restart it."
        if not begin and not found[0].steps:
            return "finished no step", "A step is finished when the loop asks for the next one."
        return None
    if "EOFError: EOF when reading a line" in out:
        return "asked for input", "It gets none here. Pass the answer as an argument."
    errors = [line["error"] for record in found for line in record.lines if "error" in line]
    if errors or status:
        advice = (
            "If the loop grows the state, as by a wider head, a parameter group or a new entry, "
            "pass Run(rebuild=...). Whatever an earlier step made must be in the state, and the "
            "plan must be the same at each start."
        )
        how = f"with {errors[0]}" if errors else f"with exit status {status}"
        return f"failed {how}", advice if begin else ""
    if found:
        return "ended without closing its Run", "Every rank must run on this machine."
    return (
        "never iterated over a paceline Run",
        "Only a loop over a Run can be checked: with Run(...) as run: for step in run: ...",
    )
