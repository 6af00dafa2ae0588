"""The journal: what happened to a run, and what people changed at which step."""

import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paceline.store.files import sync, write_at

Entry = dict[str, Any]

FIELDS = ("lr", "lr_scale", "weight_decay")  # what can be set on an optimizer


def read(path: Path) -> list[Entry]:
    """Every entry. An incomplete last line was never acknowledged, so it does not count."""
    entries = []
    for number, line in enumerate(_complete_lines(path).splitlines(), 1):
        try:
            if line.strip():
                entries.append(json.loads(line))
        except ValueError:
            raise ValueError(
                f"line {number} of {path} is corrupt; repair it, or delete it if it was no setting"
            ) from None
    return entries


def _complete_lines(path: Path) -> bytes:
    data = path.read_bytes() if path.exists() else b""
    return data[: data.rfind(b"\n") + 1]


class Journal:
    """Appends entries."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = len(_complete_lines(path))

    def add(self, step: int, event: str, **details: Any) -> None:
        self.extend([{"step": step, "event": event, **details, "time": round(time.time(), 3)}])

    def extend(self, entries: list[Entry]) -> None:
        data = "".join(json.dumps(entry) + "\n" for entry in entries).encode()
        write_at(self._path, self._size, data)
        self._size += len(data)
        if any(map(is_setting, entries)):
            sync(self._path)


def is_setting(entry: Entry) -> bool:
    """Whether it applies again on a resume. What the loop sets, it will set again by itself."""
    return entry["event"] == "set" and entry.get("by") == "outside"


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


class PendingSettings:
    """The settings from outside that apply at `start` or later, by their step."""

    def __init__(self, entries: Iterable[Entry] = (), start: int = 0) -> None:
        self.ahead: dict[int, dict[str, Any]] = {}
        for entry in filter(is_setting, entries):
            self.add(entry["step"], entry["values"])
        self.ahead = {step: values for step, values in self.ahead.items() if step >= start}

    def add(self, step: int, values: dict[str, Any]) -> None:
        """A new setting supersedes those for the same key that are still ahead of it."""
        for later in (planned for at, planned in self.ahead.items() if at > step):
            for key in values:
                _drop(later, key)
        merge(self.ahead.setdefault(step, {}), values)
