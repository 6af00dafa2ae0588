"""What a run tells a follower, what it hears back, and keeping a follower at its work."""

import time
from dataclasses import dataclass, field
from typing import Protocol

from paceline.store.folder import Folder

_FIRST_REST, _LONGEST_REST = 0.5, 30.0  # seconds before a follower that has failed is tried again


@dataclass(frozen=True)
class News:
    """All that has happened in the run's process, so a follower needs only the latest."""

    starts: tuple[int, ...] = ()  # the steps that it went on from: at its start, and after rewinds
    until: int = -1  # the rows, texts and images up to this step are in the folder
    writes: int = 0  # how often it has added any, for the last step can still gain some
    saves: int = 0  # how many checkpoints and changes it has written
    ending: str | None = None  # its last status, once the folder is final


@dataclass
class Progress:
    """How far a follower has come."""

    level_with: News | None = None  # the latest news of which it has sent everything
    moved: float = 0.0  # when it last got on or had nothing to do, by the monotonic clock
    error: str | None = None  # of its last attempt
    is_refused: bool = False  # whether waiting will not cure that error
    is_done: bool = False
    checkpoint: int | None = None  # the newest that a mirror holds
    warnings: dict[str, str] = field(default_factory=dict)  # by cause

    def warn(self, cause: str, text: str) -> None:
        self.warnings = {cause: text} | self.warnings  # a new dict, as another thread reads it


class Follower(Protocol):
    """Something that copies from a run's folder. It keeps its place by asking where it copies to,
    so a fresh one in a new process carries on where a killed one stopped."""

    name: str
    folder: Folder
    progress: Progress

    def catch_up(self, news: News) -> bool:
        """Do a part of the work, and say whether there is more to do at once."""

    def note_failure(self, error: Exception, news: News) -> None:
        """Put the error of `catch_up` into `progress`."""


class Task:
    """A follower whose faults end nothing."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._rest, self._rests_until = _FIRST_REST, 0.0
        self._ending: str | None = None

    def advance(self, news: News) -> bool:
        """Say whether there is more to do at once."""
        progress = self._follower.progress
        if progress.is_done or (
            time.monotonic() < self._rests_until and news.ending == self._ending
        ):
            return False
        self._ending = news.ending
        try:
            has_more = self._follower.catch_up(news)
        except Exception as error:  # each library has errors of its own
            self._follower.note_failure(error, news)
            self._rests_until = time.monotonic() + (_FIRST_REST if news.ending else self._rest)
            self._rest = min(2 * self._rest, _LONGEST_REST)
            return False
        self._rest, self._rests_until = _FIRST_REST, 0.0
        progress.error, progress.is_refused, progress.moved = None, False, time.monotonic()
        progress.is_done = news.ending is not None and progress.level_with == news
        return has_more
