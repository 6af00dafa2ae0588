"""Whether a replay logs what its parent did."""

import os
import shlex
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from paceline.store import journal, metrics, provenance
from paceline.store.folder import Folder
from paceline.store.metrics import Row


class ParentCheck:
    """Reads the metrics of a replay as they grow, beside its parent's. Other runs have no news."""

    def __init__(self, folder: Folder) -> None:
        origins = (each for each in journal.read(folder.journal) if each["event"] == "replay")
        paths = [Path(os.path.normpath(folder.path / each["parent"])) for each in origins]
        self._folder, self._parent = folder, Folder(paths[-1]) if paths else None
        self._last: int | None = None  # the last step that was compared; its row can still grow

    def news(self, *, has_ended: bool) -> str | None:
        """One line at the first difference, or at the end if there was none. Then nothing more."""
        if (parent := self._parent) is None:
            return None
        for own, theirs in _pairs(self._folder, parent, self._last or 0):
            self._last = own["step"]
            # As text, so that NaN equals NaN.
            shared = (name for name in own if name in theirs and own[name] != theirs[name])
            if names := [name for name in shared if repr(own[name]) != repr(theirs[name])]:
                self._parent = None
                return self._difference(parent, names, own, theirs)
        if not has_ended:
            return None
        self._parent = None
        if self._last is None:
            return f"this replay was not compared with {parent.path}, which has no such metrics"
        return f"up to step {self._last}, this replay has logged the same as {parent.path}"

    def _difference(self, parent: Folder, names: list[str], own: Row, theirs: Row) -> str:
        values = ", ".join(f"{name} is {own[name]} and was {theirs[name]}" for name in names[:3])
        causes = provenance.changes(parent, self._folder, own["step"])
        more = shlex.join(["paceline", "diff", str(parent.path), str(self._folder.path)])
        return (
            f"this replay first differs from its parent at step {own['step']}: {values}"
            + f" ({'; '.join(causes[:3])})" * bool(causes)
            + f". For all that differs: {more}"
        )


def _pairs(folder: Folder, parent: Folder, since: int) -> Iterator[tuple[Row, Row]]:
    """The rows of the steps that both have logged."""
    others = chain.from_iterable(metrics.read(parent.metrics, since))
    theirs = next(others, None)
    for own in chain.from_iterable(metrics.read(folder.metrics, since)):
        while theirs is not None and theirs["step"] < own["step"]:
            theirs = next(others, None)
        if theirs is None:
            return
        if theirs["step"] == own["step"]:
            yield own, theirs
