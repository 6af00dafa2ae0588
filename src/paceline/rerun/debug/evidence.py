"""A run and its rerun side by side, and whether the one can speak for the other."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from paceline.rerun import records
from paceline.rerun.debug.history import History
from paceline.rerun.debug.task import ROUNDING, Task, is_bad
from paceline.rerun.records import Line, Record
from paceline.store import provenance
from paceline.store.control import Control
from paceline.store.debug_reports import Differing, Gradient
from paceline.store.folder import Folder
from paceline.store.metrics import Row
from paceline.store.steering.lifecycle import LEFT_IN_MID_STEP, LIVE


class Original:
    """The run, as its folder shows it now. `ignore` has globs of the values not to compare."""

    def __init__(self, path: Path, ignore: Sequence[str] = ()) -> None:
        self.path, self.folder, self.ignore = path, Folder.at(path), ignore
        control = Control(path)
        self.status = status = control.status()
        self.is_live = status.status in LIVE
        self.rows = control.metrics()
        self.history = History(self.rows)
        # The last step that it may have begun, and the one in which it failed.
        begun = max([status.next_step, *(row["step"] for row in self.rows[-1:])])
        self.reached = min(begun, (status.total_steps or begun + 1) - 1)
        has_failed = status.status == "failed" and status.next_step <= self.reached
        self.failed_at = status.next_step if has_failed else None
        self.left_at = status.next_step if status.reason == LEFT_IN_MID_STEP else None


class Evidence:
    """What the starts of the script have recorded, from one checkpoint on."""

    def __init__(self, run: Original, copy: Path, task: Task, is_asked: bool) -> None:
        self.run, self.copy, self.task, self.is_asked = run, copy, task, is_asked
        self.start = 0  # the step of that checkpoint
        self.rows: dict[int, Row] = {}
        self._lines: dict[int, list[Line]] = defaultdict(list)  # by rank

    def add(self, by_rank: list[Record], rows: list[Row]) -> None:
        for rank, record in enumerate(by_rank):
            self._lines[rank] += record.lines
        self.rows = {row["step"]: row for row in rows} | self.rows

    @property
    def ranks(self) -> int:
        return len(self._lines)

    @property
    def restarts(self) -> bool:
        """Whether the command, given again, would start the run anew."""
        return self._latest("if_exists").get("if_exists") == "restart"

    @property
    def finding(self) -> Line | None:
        """What the examination of a step has found."""
        return self._latest("finding").get("finding")

    @property
    def spoilt(self) -> str | None:
        """A tensor of the state that was not finite even before the watched steps."""
        return self._latest("spoilt").get("spoilt")

    @property
    def spoilt_at(self) -> int | None:
        return self._latest("spoilt").get("at")

    @property
    def is_accumulated(self) -> bool:
        """Whether gradients have carried the fault from one step to a later one."""
        return self.task["gradients"] or bool(self._latest("is_accumulated"))

    @property
    def step(self) -> int:
        """The one that the report is about."""
        step: int = self.finding["step"] if self.finding else self._latest("spoilt")["at"]
        return step

    def differing(self) -> list[Differing]:
        """For each value that both have logged, the first step at which they differ."""
        found: dict[str, Differing] = {}
        for each in self._differences():
            found.setdefault(each["name"], each)
        return list(found.values())

    def is_sure(self) -> bool:
        """Whether the rerun has been the very run, so that what it has found is true of that."""
        last = self.step if self.is_asked else self.task["last"]
        return self.agrees_until(last) and not self.other_course()

    def agrees_until(self, step: int) -> bool:
        """Whether the loss is the run's. Other values may be times, or totals since the start."""
        return not self.disagreements(step)

    def disagreements(self, step: int) -> list[Differing]:
        """Up to this step: in the loss or, if that is not logged there, in any telling value."""
        history, tolerance = self.run.history, ROUNDING * bool(self._latest("gpu").get("gpu"))
        rows = (row for at, row in self.rows.items() if at <= step)
        losses = (row.get(history.loss or "", math.nan) for row in rows)
        names = [history.loss] if any(map(math.isfinite, losses)) else history.telling
        return [
            each
            for each in self._differences()
            if each["step"] <= step and each["name"] in names
            if not math.isclose(float(each["expected"]), float(each["found"]), rel_tol=tolerance)
        ]

    def logged_not_finite(self) -> list[str]:
        """The values that should be finite, but are not in the rerun's row of the step."""
        row = self.rows.get(self.step, {})
        return [name for name in self.task["names"] if not math.isfinite(row.get(name, 0))]

    def other_course(self) -> str | None:
        """How the rerun went otherwise than the run, apart from what it logged."""
        changed = {each.section for each in self._provenance or ()}
        if "weights" in changed and not self.start:
            return "the script makes other first weights"
        # One NaN is like another, so only a finite loss can show that the change does not matter.
        losses = (row.get(self.task["loss"] or "", math.nan) for row in self.rows.values())
        if "data" in changed and not any(map(math.isfinite, losses)):
            return "the script has other data"
        if self.finding is None:
            return None
        outcome, status = self.finding["outcome"], self.run.status
        error, has_failed = outcome["error"], self.run.failed_at == self.step
        if error and status.next_step > self.step:
            return f"the run finished step {self.step}, and the rerun ended there ({error})"
        if has_failed and not error:
            return f"the run failed at step {self.step} ({status.reason}), and the rerun did not"
        # On several ranks, the one that reports may have seen only that another had gone.
        if has_failed and self.ranks == 1 and _kind(error) != _kind(status.reason or ""):
            return f"the run failed with {status.reason}, and the rerun with {error}"
        if not (self.is_asked or is_bad(outcome) or self.logged_not_finite()):
            return f"nothing went wrong in steps {self.start} to {self.step} of the rerun"
        return None

    def changes(self) -> list[str] | None:
        """What is otherwise than when the run made the step, if its provenance can tell."""
        if (found := self._provenance) is None:
            return None
        # The first weights count only if the rerun has trained on from them.
        found = [each for each in found if each.section != "weights" or not self.start]
        return provenance.phrases(found) + [str(d) for d in found if d.section == "command"]

    def gradients(self, rank: int) -> list[Gradient]:
        """The norm for each layer, in the step and in the one before."""
        norms, before = (self._norms(rank, step) for step in (self.step, self.step - 1))
        return [Gradient(layer=k, norm=v, before=before.get(k)) for k, v in norms.items()]

    def trace(self) -> list[dict[str, Any]]:
        """The checksums of all that the step has read and made, in the order of time."""
        return [
            {"kind": kind, "name": name, "checksum": checksum, "summary": summary, "rank": rank}
            for rank in self._lines
            for line in [self._latest("trace", rank, self.step)]
            for kind, name, checksum, summary in line.get("trace", ())
        ]

    @cached_property
    def _provenance(self) -> list[provenance.Difference] | None:
        then = provenance.at(provenance.read(self.run.folder), self.step)
        now = provenance.at(provenance.read(Folder(self.copy)), None)
        return provenance.differences(then, now) if then and now else None

    def _norms(self, rank: int, step: int) -> dict[str, float]:
        by_layer = defaultdict(list)
        for name, norm in self._latest("gradients", rank, step).get("gradients", {}).items():
            by_layer[name.rpartition(".")[0]].append(norm)
        return {
            layer: math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)
            for layer, norms in by_layer.items()
        }

    def _differences(self) -> list[Differing]:
        run = {row["step"]: row for row in self.run.rows if row["step"] in self.rows}
        expected, found = records.logged(run.values()), records.logged(self.rows.values())
        return [
            Differing(step=step, name=name, expected=row[name], found=self.rows[step][name])
            for step, row in run.items()
            for name, *values in records.changed(expected[step], found[step])
            if None not in values and not records.is_ignored(name, self.run.ignore)
        ]

    def _latest(self, key: str, rank: int = 0, step: int | None = None) -> Line:
        lines = (line for line in reversed(self._lines[rank]) if key in line)
        return next((line for line in lines if step in (None, line.get("at"))), {})


def _kind(error: str) -> str:
    return error.partition(":")[0]
