"""The journal: what happened to a run, and what people changed at which step."""

import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from paceline.store.files import retried, sync, write_at

Entry = dict[str, Any]

FIELDS = ("lr", "lr_scale", "weight_decay")  # what can be set on an optimizer

_EVENTS = {
    *("set", "replan", "skip", "rewind", "rewound", "reopen"),
    *("start", "pause", "resume", "snapshot", "fork", "replay"),
    *("finished", "stopped", "interrupted", "failed"),
}


def read(path: Path) -> list[Entry]:
    """Every entry. An incomplete last line was never acknowledged, so it does not count."""
    return parse(_complete_lines(path), path)


def parse(data: bytes, path: Path) -> list[Entry]:
    """The entries in some complete lines of this file."""
    lines = data.splitlines()
    with suppress(ValueError):  # several times as fast as line by line
        entries: list[Entry] = json.loads(b"[" + b",".join(lines) + b"]")
        if len(entries) == len(lines) and all(map(_is_entry, entries)):
            return entries
    return [_entry(line, number, path) for number, line in enumerate(lines, 1) if line.strip()]


def _entry(line: bytes, number: int, path: Path) -> Entry:
    with suppress(ValueError):
        if _is_entry(entry := json.loads(line)):
            return dict(entry)
    raise ValueError(
        f"line {number} of {path} is corrupt; repair it, or delete it if it changed no setting"
    )


def _is_entry(value: Any) -> bool:
    return type(value) is dict and "step" in value and "event" in value


def _complete_lines(path: Path) -> bytes:
    data = path.read_bytes() if path.exists() else b""
    return data[: data.rfind(b"\n") + 1]


def check_known(entries: list[Entry], path: Path) -> None:
    """Refuse to train on if a later release has noted something that this one would ignore."""
    for entry in entries:
        if entry["event"] not in _EVENTS and entry.get("affects_training", True):
            raise ValueError(
                f"{path} has the event {entry['event']!r} at step {entry['step']}, which this "
                "paceline does not know and which may change the training; upgrade paceline"
            )


def entry(step: int, event: str, **details: Any) -> Entry:
    return {"step": step, "event": event, **details, "time": round(time.time(), 3)}


class Journal:
    """Appends entries."""

    def __init__(self, path: os.PathLike[str]) -> None:
        self._path = path
        self._size = len(_complete_lines(Path(path)))
        self._unwritten: list[Entry] = []
        self._has_remains = False  # of a write that failed

    def note(self, entry: Entry) -> None:
        """Keep an entry that is only history, for the next `flush`."""
        self._unwritten.append(entry)

    def flush(self) -> None:
        if self._unwritten or self._has_remains:
            self._write([], durable=False)

    def commit(self, *entries: Entry) -> None:
        """Write entries so that they survive a loss of power. If this raises, they do not count."""
        try:
            retried(lambda: self._write(entries, durable=True))
        except OSError:
            with suppress(OSError):
                os.truncate(self._path, self._size)
            raise

    def _write(self, entries: Iterable[Entry], *, durable: bool) -> None:
        data = "".join(json.dumps(each) + "\n" for each in [*self._unwritten, *entries]).encode()
        self._has_remains = True
        write_at(self._path, self._size, data)
        if durable:
            sync(Path(self._path))
        self._size += len(data)
        self._unwritten, self._has_remains = [], False


def applies_again(entry: Entry) -> bool:
    """Whether it is a `set` or a `replan` that applies at its step after a resume.

    What the loop changes, it will change again by itself, unless that came with a rewind.
    """
    is_change = entry["event"] in ("set", "replan")
    return is_change and (entry.get("by") == "outside" or bool(entry.get("again")))


def skips(entries: Iterable[Entry]) -> list[Entry]:
    """The skips, each with the `step` from which it holds: a rewind carries them back with it."""
    found, earliest = [], float("inf")
    for each in reversed(list(entries)):
        if each["event"] == "rewind":
            earliest = min(earliest, each["to"])
        elif each["event"] == "skip":
            found.append(each | {"step": min(each["step"], earliest)})
    return found[::-1]


def covers(key: str, other: str) -> bool:
    """Whether setting `key` replaces `other`, as "optimizer.lr" does "optimizer.0.lr"."""
    target, _, field = key.rpartition(".")
    optimizer, _, group = other.removesuffix(f".{field}").rpartition(".")
    return key == other or (
        field in FIELDS and other.endswith(f".{field}") and optimizer == target and group.isdigit()
    )


def merge(settings: dict[str, Any], values: dict[str, Any]) -> None:
    """Put `values` last in `settings`, in place of whatever they cover."""
    for key, value in values.items():
        _drop(settings, key)
        settings[key] = value


def _drop(settings: dict[str, Any], key: str) -> None:
    for old in [old for old in settings if covers(key, old)]:
        del settings[old]


class Pending:
    """The values of one kind of event that are still to be applied, by their step.

    A new value supersedes those for the same key that are still ahead of it.
    """

    def __init__(self, event: str, entries: Iterable[Entry] = (), start: int = 0) -> None:
        self.ahead: dict[int, dict[str, Any]] = {}
        self._steps: dict[str, list[int]] = defaultdict(list)  # at which each key is set, rising
        for each in entries:
            if each["event"] == event and applies_again(each):
                self.add(each["step"], each["values"])
        self.ahead = {step: values for step, values in self.ahead.items() if step >= start}

    def add(self, step: int, values: dict[str, Any]) -> None:
        for key in values:
            for other, steps in self._steps.items():
                while steps and steps[-1] > step and covers(key, other):
                    self.ahead.get(steps.pop(), {}).pop(other, None)
            self._steps[key].append(step)
        merge(self.ahead.setdefault(step, {}), values)
