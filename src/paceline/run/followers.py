"""What a run tells its sinks and its mirror. None of them can end the run, or change its numbers.

Trackers and the mirror follow the run's folder from a helper process. A user's own sink, and
anything else that exists only in this process, is called between steps, with the random generators
put back afterwards.
"""

import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from paceline.data import generators
from paceline.followers.helper import CannotStart, Helper
from paceline.followers.mirror.mirror import Identity, Mirror
from paceline.followers.task import Follower, News, Task
from paceline.followers.tracker import RunInfo, Tracker, TrackerFollower
from paceline.run.signals import Signals
from paceline.store import media_log, metrics
from paceline.store.configs import Config
from paceline.store.folder import Folder
from paceline.store.metrics import Row
from paceline.store.secrets import masked
from paceline.timeline.not_exact import Warnings

# All in seconds.
_PATIENCE = 60.0  # without progress, before a warning, and before the end of a run stops waiting
_LONGEST_CLOSE = 1800.0
_GRACE = 5.0  # that trackers get after preemption or Ctrl-C
_POLL = 0.01


class Sink(Protocol):
    """Anything that wants a copy of the metrics. A `close` method is called if there is one."""

    def write(self, rows: list[dict[str, Any]]) -> None:
        """Take rows in the order of their steps. One for an earlier step again replaces it."""


class Followers:
    """Every rank makes one, which checks the arguments. Only rank 0 calls `restore` and `begin`."""

    def __init__(
        self, sinks: Iterable[Sink], mirror: str | None, folder: Folder | None, keep: int | None
    ) -> None:
        given = _checked(sinks)
        self._trackers: list[Any] = [sink for sink in given if issubclass(type(sink), Tracker)]
        self._sinks = [sink for sink in given if not issubclass(type(sink), Tracker)]
        self._folder, self._mirror = folder, None
        if mirror is not None:
            if folder is None:
                raise ValueError("mirror copies the run's folder, and path is None; give a path")
            self._mirror = Mirror(mirror, folder, keep)
        self._followers: list[Follower] = []
        self._tasks: list[Task] = []  # those that work in this process
        self._helper: Helper | None = None
        self._in_helper: list[Follower] = []
        self._temporary: _TemporaryFolder | None = None
        self._news = News()
        self._until, self._writes, self._saves = -1, 0, 0  # that are not in the news yet
        self._is_open, self._waiting_since = False, 0.0
        self._warnings = Warnings()

    def mirror_has_run(self) -> bool:
        """Whether a start in an empty folder would restore one."""
        if self._mirror is None:
            return False
        with _other_generators():
            return self._mirror.has_run()

    def restore(self, fingerprint: dict[str, Any], identity: Identity | None) -> None:
        """The folder is locked, and may be empty. Bring it up to the mirror if that is ahead."""
        if self._mirror is not None:
            with _other_generators():
                self._mirror.restore(fingerprint, identity)

    def begin(self, step: int, config: Config) -> None:
        """The run goes on from this step, at its start or after a rewind. Later rows are gone."""
        if not self._is_open:
            self._open(masked(config))
        self._until = step - 1
        self._news = replace(self._news, starts=(*self._news.starts, step), until=self._until)
        self.saved()

    def write(self, rows: list[Row], media: Sequence[media_log.Media] = ()) -> None:
        """These are in the folder now, and no checkpoint covers them yet."""
        if not self._is_open or not (rows or media):
            return
        if self._temporary is not None:
            self._call("the trackers", partial(self._temporary.write, rows, media))
        self._until = max(self._until, *(r["step"] for r in rows[-1:]), *(m.step for m in media))
        self._writes += 1
        for sink in self._sinks if rows else ():
            self._call(sink, partial(sink.write, [dict(row) for row in rows]))

    def saved(self) -> None:
        """A checkpoint or a change has been written. It may be called from any thread."""
        self._saves += 1
        if self._helper is not None:
            self._helper.wake()

    def status(self) -> dict[str, Any]:
        """Entries for status.json. It also gives the warnings that are due."""
        if self._is_open:
            self._poll()
            for each in self._followers:
                if self._stalled(each) > _PATIENCE:
                    cause = each.progress.error or "no answer"
                    text = f"has taken nothing for a minute ({cause}); training goes on"
                    self._warn(each, "stalled", f"{each.name} {text}, and it is tried again")
        return {"mirror": self._mirror_status(), "helper_pid": self._helper and self._helper.pid}

    def close(self, status: str, *, hurry: bool) -> None:
        """The run has ended with this status. `hurry` says that a signal has ended it."""
        if not self._is_open:
            return
        self._is_open, self._waiting_since = False, time.monotonic()
        self._news = replace(self._news, until=self._until, writes=self._writes, ending=status)
        self.saved()
        try:
            with Signals() as signals:
                self._wait(lambda: hurry or signals.has_ending())
            for sink in self._sinks:
                self._call(sink, getattr(sink, "close", list))
        finally:
            if self._helper is not None:
                self._helper.close()
                self._helper = None
            if self._temporary is not None:
                shutil.rmtree(self._temporary.folder.path, ignore_errors=True)
        for number in signals.take():  # they are meant for the run
            signal.raise_signal(number)
        for each in self._followers:
            if not self._has_all(each):
                cause = each.progress.error or "it took too long"
                remedy = "; start the run again to send the rest" * bool(self._folder)
                text = f"the run has ended, but {each.name} may be behind ({cause}){remedy}"
                self._warn(each, "behind", text)

    def _open(self, config: Config) -> None:
        self._is_open, self._waiting_since = True, time.monotonic()
        for sink in self._trackers:
            self._add(TrackerFollower(sink, self._info(config)), is_portable=_is_portable(sink))
        if self._mirror is not None:
            self._add(self._mirror, is_portable=self._mirror.remote.is_portable)
        if self._in_helper:
            temporary = self._temporary.folder.path if self._temporary else None
            self._helper = Helper(self._in_helper, self._latest, temporary)

    def _info(self, config: Config) -> RunInfo:
        if (folder := self._folder) is not None:
            return RunInfo(folder.read_manifest()["id"], folder.path.name, folder, config)
        self._temporary = self._temporary or _TemporaryFolder()
        return RunInfo(folder=self._temporary.folder, config=config)

    def _add(self, follower: Follower, *, is_portable: bool) -> None:
        self._followers.append(follower)
        if is_portable:
            self._in_helper.append(follower)
        else:
            self._tasks.append(Task(follower))

    def _latest(self) -> News:
        return replace(self._news, saves=self._saves)

    def _poll(self) -> None:
        # Only now, when a step's row and its images are both written.
        self._news = replace(self._news, until=self._until, writes=self._writes)
        try:
            if self._helper is not None:
                self._helper.poll()
        except CannotStart as error:
            self._helper = None
            self._tasks += map(Task, self._in_helper)
            text = f"paceline's helper process cannot start ({error}), so training will wait for"
            self._warn(self, "helper", f"{text} {' and '.join(f.name for f in self._in_helper)}")
        for task in self._tasks:
            with _other_generators():
                while task.advance(self._latest()):
                    pass
        for each in self._followers:
            for cause, text in each.progress.warnings.items():
                self._warn(each, cause, text)

    def _wait(self, must_hurry: Callable[[], bool]) -> None:
        """Until every follower has finished, but not for one that makes no progress."""
        waiting, began = self._followers, time.monotonic()
        grace_ends, says_at = float("inf"), began + _GRACE + 1
        while waiting and (now := time.monotonic()) < began + _LONGEST_CLOSE:
            waiting = [each for each in waiting if not each.progress.is_done]
            self._poll()
            if must_hurry():
                grace_ends = min(grace_ends, now + _GRACE)
            waiting = [
                each
                for each in waiting
                if self._stalled(each) < _PATIENCE and (now < grace_ends or each is self._mirror)
            ]
            if waiting and now > says_at:
                says_at = float("inf")
                print(f"paceline: waiting for {waiting[0].name}", file=sys.stderr)
            time.sleep(_POLL if waiting else 0)

    def _stalled(self, follower: Follower) -> float:
        """For how many seconds it has made no progress."""
        return time.monotonic() - max(follower.progress.moved, self._waiting_since)

    def _has_all(self, follower: Follower) -> bool:
        if (level := follower.progress.level_with) is None:
            return False
        return bool(level.ending) if self._news.ending else level.saves == self._saves

    def _mirror_status(self) -> dict[str, Any] | None:
        if self._mirror is None:
            return None
        progress = self._mirror.progress
        if progress.is_refused:
            state = "refused"
        elif self._has_all(self._mirror) and not progress.error:
            state = "current"
        else:
            state = "behind" if self._news.ending else "retrying" if progress.error else "uploading"
        status = {"url": self._mirror.remote.name, "state": state}
        details = {"checkpoint": progress.checkpoint, "error": progress.error}
        return status | {key: value for key, value in details.items() if value is not None}

    def _call(self, sink: object, method: Callable[[], object]) -> None:
        try:
            with _other_generators():
                method()
        except (Exception, SystemExit) as error:
            text = traceback.format_exception_only(error)[0].strip()
            self._warn(
                sink, "failed", f"{masked(str(sink))[:200]} failed, and may miss rows: {text}"
            )

    def _warn(self, about: object, cause: str, text: str) -> None:
        self._warnings.once(f"{id(about)} {cause}", masked(text), UserWarning)


class _TemporaryFolder:
    """Something for the trackers to follow, in a run that has no folder."""

    def __init__(self) -> None:
        self.folder = Folder(Path(tempfile.mkdtemp(prefix="paceline-")))
        self._rows, self._media = (
            metrics.Writer(self.folder.metrics, 0),
            media_log.Writer(self.folder, 0),
        )

    def write(self, rows: list[Row], media: Sequence[media_log.Media]) -> None:
        self._rows.append(rows)
        for item in media:
            self._media.append(item)


def _checked(sinks: Iterable[Sink]) -> list[Sink]:
    if not isinstance(sinks, Iterable) or isinstance(sinks, str) or hasattr(sinks, "write"):
        raise TypeError(masked(f"sinks is {sinks!r}; it must be a list of sinks"))
    for sink in (given := list(sinks)):
        if not hasattr(sink, "write"):
            raise TypeError(masked(f"sinks holds {sink!r}, which has no method write(rows)"))
    return given


def _is_portable(sink: Tracker) -> bool:
    """A subclass is the user's code, and a sink that was called by hand may hold a connection."""
    try:
        return type(sink).__module__.startswith("paceline.") and bool(pickle.dumps(sink))
    except (TypeError, AttributeError, pickle.PicklingError):
        return False


@contextmanager
def _other_generators() -> Iterator[None]:
    """What the block draws is unforeseeable, and does not count for the run."""
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    with (
        generators.keyed(int.from_bytes(os.urandom(8))),
        torch.random.fork_rng(devices, bool(devices)),
    ):
        yield
