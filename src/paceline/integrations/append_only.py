"""What the sinks share whose trackers only append: a copy of what was sent, and safe names."""

import zlib
from itertools import chain, takewhile
from pathlib import Path

from paceline.followers.tracker import RunInfo
from paceline.store import metrics
from paceline.store.metrics import Row


class Sent:
    """The rows that one tracker run holds, kept in the run's folder to compare repeated steps with.

    `tracker` is its name in warnings, `key` tells it from other runs, and `held` is its last step.
    `is_own` says whether it was made for this run, and not named by the user.
    """

    def __init__(
        self, run: RunInfo, start: int, tracker: str, key: str, held: int | None, *, is_own: bool
    ) -> None:
        self._run, self._tracker, self._key = run, tracker, key
        self._file = self._writer = None
        self._last: Row = {"step": -1}
        self._latest = -1  # the step of the run's own last row
        if (folder := run.folder) is not None:
            name = Path(f"sent-{zlib.crc32(key.encode()):08x}.jsonl")
            self._file = folder.following(name)
            is_own |= Path(self._file).exists()
            self._writer = metrics.Writer(self._file, 0 if held is None else held + 1)
            if (step := self._writer.last_step) is not None:
                self._last = self._between(step, step)[step]
        if held is not None and start == 0 and not is_own:
            self.warn(
                "foreign",
                f"already holds steps up to {held} from another run, and keeps those values; give "
                "each run an id of its own, or none",
            )

    def wanted_from(self, start: int) -> int:
        """The first step to offer: the last that was sent can have gained values."""
        return max(min(int(self._last["step"]), start - 1), 0)

    def added(self, rows: list[Row]) -> list[Row]:
        """The values that steps which were sent before have gained. Changed ones get a warning."""
        repeated = [row for row in rows if row["step"] <= self._last["step"]]
        before = self._between(repeated[0]["step"], repeated[-1]["step"]) if repeated else {}
        gained = []
        for row in repeated:
            old = before.get(row["step"], {})
            for name in sorted(row.keys() & old.keys()):
                if row[name] != old[name] and repr(row[name]) != repr(old[name]):  # as NaN is
                    self.differs(row["step"], f"has {name}={old[name]} there, not {row[name]}")
            if new := {name: value for name, value in row.items() if name not in old}:
                gained.append({"step": row["step"], **new})
        return gained

    def add(self, rows: list[Row]) -> None:
        """The tracker has been offered these, and keeps the first value of each name and step."""
        self._latest = rows[-1]["step"] if rows else self._latest
        if rows := [row for row in rows if row["step"] >= self._last["step"]]:
            if rows[0]["step"] == self._last["step"]:
                rows[0] = rows[0] | self._last
            if self._writer is not None:
                self._writer.append(rows)
            self._last = rows[-1]

    def close(self) -> None:
        if self._run.status in ("finished", "stopped") and self._latest < self._last["step"]:
            self.differs(self._latest + 1, "has steps that the run has abandoned")

    def differs(self, step: int, how: str) -> None:
        self.warn(
            "differs",
            f"differs from the run at step {step}: it {how}. It cannot replace what it has been "
            f"sent, so it keeps its first values up to step {self._last['step']}; run.history() "
            "and metrics.csv have the true ones",
        )

    def warn(self, cause: str, text: str) -> None:
        self._run.warn(f"{self._key} {cause}", f"{self._tracker} {text}")

    def _between(self, first: int, last: int) -> dict[int, Row]:
        if self._file is None:
            return {self._last["step"]: self._last}
        rows = chain.from_iterable(metrics.read(Path(self._file), first))
        return {row["step"]: row for row in takewhile(lambda row: row["step"] <= last, rows)}


def renamed(name: str, safe: str) -> str:
    """A name for one that a tracker refuses. The checksum keeps `a@1` and `a#1` apart."""
    return f"{safe}-{zlib.crc32(name.encode()):08x}"[:-4]
