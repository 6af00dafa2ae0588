"""A run's journal as the page tells it: what still holds, and what later entries took back."""

import os
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from paceline.dashboard.texts import as_text
from paceline.store.journal import Entry
from paceline.store.steering import events
from paceline.store.steering.settable import without

Span = tuple[int, int, int]  # a first step, the step after the last, and an entry's number

_CHANGES = ("set", "replan")
_STATUS_CHANGES = {
    "start",
    "pause",
    "resume",
    "rewind",
    "finished",
    "stopped",
    "interrupted",
    "failed",
}
_MOST_MARKS = 150  # of one kind across a chart or the timeline; entries that lie close share one
_MOST_IN_MARK = 4
_STEP, _START, _STOP = itemgetter("step"), itemgetter(0), itemgetter(1)


class Entries:
    """Each entry gains its `number`, and a change may gain `superseded` keys, or be `undone`."""

    def __init__(self) -> None:
        self.all: list[Entry] = []
        self.origin: Entry | None = None  # of a fork or a replay
        self.last_status_change = -1  # the number of the last entry that changed the run's status
        self.furthest = 0  # step of any entry
        self.revision = os.urandom(4).hex()  # it changes whenever an earlier entry does
        # By event and key, the entries that hold, in the order of their steps.
        self._holding: dict[str, dict[str, list[Entry]]] = {e: defaultdict(list) for e in _CHANGES}
        self._spans: dict[str, list[Span]] = defaultdict(list)  # by the kind of mark, sorted

    def add(self, entries: list[Entry]) -> None:
        for entry in entries:
            event, entry["number"] = entry["event"], len(self.all)
            self.all.append(entry)
            self.origin = entry if "parent" in entry else self.origin
            self.last_status_change = (
                entry["number"] if event in _STATUS_CHANGES else self.last_status_change
            )
            self.furthest = max(self.furthest, entry["step"])
            for kind, start, stop in _spans(entry):
                insort(self._spans[kind], (start, stop, entry["number"]))
            if event in _CHANGES:
                self._add_change(entry)
            elif event in ("start", "rewind"):
                self._go_back(entry["to" if event == "rewind" else "step"])

    def _add_change(self, entry: Entry) -> None:
        """One from outside supersedes those from outside that the run has not got past."""
        holding, entry["lasts"] = self._holding[entry["event"]], events.parsed([entry])[0].lasts
        if entry["lasts"]:
            for key in sorted(holding.keys() - without(holding, entry["values"]).keys()):
                for old in _take(holding[key], entry["step"] - 1, lasts=True):
                    self._take_back(old, superseded=[*old.get("superseded", ()), key])
        for key in entry["values"]:
            insort(holding[key], entry, key=_STEP)

    def _go_back(self, step: int) -> None:
        """What the loop did after this step is undone. It may well do it again."""
        for holding in self._holding.values():
            for entries in holding.values():
                for old in _take(entries, step, lasts=False):
                    self._take_back(old, undone=True)

    def _take_back(self, entry: Entry, **why: Any) -> None:
        """It loses its mark once none of its values holds."""
        had_mark, self.revision = _holds(entry), os.urandom(4).hex()
        entry.update(why)
        if had_mark and not _holds(entry):
            spans = self._spans[entry["event"]]
            del spans[bisect_left(spans, (entry["step"], entry["step"], entry["number"]))]

    def last_set(self, step: int) -> list[tuple[str, list[Entry]]]:
        """For each key, the last entries up to this step: the loop's, and one from outside."""
        holding = self._holding["set"].items()
        ends = ((key, own, bisect_right(own, step, key=_STEP)) for key, own in holding)
        return [(key, list(map(for_page, own[max(end - 2, 0) : end]))) for key, own, end in ends]

    def sizes_after(self, step: int) -> list[tuple[int, Any]]:
        """The changes of the batch size that a checkpoint of this step may lack."""
        return [
            (entry["step"], entry["values"]["batch_size"])
            for entry in self._holding["replan"].get("batch_size", ())
            if entry["step"] + entry["lasts"] > step
        ]

    def marks(self, first: int, last: int) -> list[dict[str, Any]]:
        """What began in these steps, as marks. Entries of one kind that lie close share one."""
        marks, width = [], (last - first) // _MOST_MARKS
        for kind, spans in self._spans.items():
            low = bisect_left(spans, first, key=_START)
            while low < len(spans) and (start := spans[low][0]) <= last:
                near = spans[low : bisect_right(spans, start + width, key=_START)]
                entries = [for_page(self.all[number]) for *_, number in near[:_MOST_IN_MARK]]
                mark = {"kind": kind, "step": start, "stop": max(map(_STOP, near))}
                marks.append(mark | {"count": len(near), "entries": entries})
                low += len(near)
        return marks


def _holds(entry: Entry) -> bool:
    return not entry.get("undone") and len(entry.get("superseded", ())) < len(entry["values"])


def for_page(entry: Entry) -> Entry:
    """An entry for the page: without what is long, and with the values of settings as text."""
    entry = {key: value for key, value in entry.items() if key not in ("before", "id", "serials")}
    if entry["event"] == "set":
        entry["values"] = {key: as_text(value) for key, value in entry["values"].items()}
    elif entry["event"] == "replan" and "sampler" in entry["values"]:
        entry["values"] = entry["values"] | {"sampler": entry["values"]["sampler"]["kind"]}
    return entry


def _take(entries: list[Entry], step: int, *, lasts: bool) -> list[Entry]:
    """Remove and return those beyond a step that do, or do not, apply again after a resume."""
    beyond = entries[(index := bisect_right(entries, step, key=_STEP)) :]
    entries[index:] = [entry for entry in beyond if entry["lasts"] != lasts]
    return [entry for entry in beyond if entry["lasts"] == lasts]


def _spans(entry: Entry) -> Iterator[tuple[str, int, int]]:
    """(kind, first step, the step after the last) of each mark for an entry."""
    event, step = entry["event"], entry["step"]
    if event in _CHANGES:
        yield event, step, step
    elif event == "rewind":
        yield "abandoned", entry["to"], step
    elif event == "skip":
        spans = entry.get("steps")
        for start, stop in spans if isinstance(spans, list) else [(step, step)]:
            yield "skip", start, stop
    elif event != "rewound" and (event, entry.get("by")) != ("snapshot", "loop"):  # as by KeepBest
        yield "replan" if event == "reopen" else "event", step, step
