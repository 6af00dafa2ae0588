"""The mirror as a run uses it: restored from at the start, then kept up by a thread."""

import os
import sys
import threading
import time
import warnings
from collections import deque
from pathlib import Path
from typing import Any

from paceline.followers.mirror import download
from paceline.followers.mirror.contents import first_step_difference, leader
from paceline.followers.mirror.remote import Corrupt, Refused, Remote
from paceline.followers.mirror.upload import Changed, Uploader
from paceline.store.folder import Folder, FolderGone, PathLike

# All in seconds.
_START_WAITS = (1.0, 4.0)  # before each retry at the start
_REST = 1.0  # between two uploads, and before the first retry of one
_LONGEST_REST = 30.0
_PATIENCE = 60.0  # without progress, before a warning, and before the end of a run stops waiting
_LONGEST_CLOSE = 1800.0


class Mirror:
    """Every rank makes one, and only rank 0 uses it. `keep` is that of the run."""

    def __init__(self, url: PathLike, folder: Folder, keep: int | None = None) -> None:
        if not isinstance(url, str | os.PathLike) or not (url := os.fspath(url)):
            raise ValueError("mirror must be a URL, such as 's3://bucket/run', or None")
        if "://" not in (path := url.removeprefix("file://")):
            here, there = folder.path.resolve(), Path(path).expanduser().resolve()
            if here.is_relative_to(there) or there.is_relative_to(here):
                raise ValueError(f"the mirror {url} and the run's folder {here} must not overlap")
            url = str(there)  # wherever the process moves later
        self._folder, self._keep, self._remote = folder, keep, Remote(url)
        self._uploader = Uploader(folder, self._remote, keep)
        self._thread = threading.Thread(target=self._work, name="paceline-mirror", daemon=True)
        self._wanted, self._closing = threading.Event(), threading.Event()
        self._is_checked = False  # whether the mirror is known not to be ahead, or another run's
        self._has_all = self._has_given_up = False  # the two ways in which `close` ends
        self._busy_since: float | None = None  # None while there is nothing to upload
        self._error: str | None = None
        self._is_refused = self._has_warned = False
        self._notes: deque[str] = deque()  # warnings, for the run's own thread to give

    def restore(self, fingerprint: dict[str, Any]) -> None:
        """The folder is locked, and may be empty. Bring it up to the mirror if that is ahead."""
        folder, remote = self._folder, self._remote
        download.move_in(folder, self._keep)
        is_behind = folder.is_vacant()
        for wait in (*_START_WAITS, None):
            try:
                if is_behind := self._compare():
                    self._download(fingerprint)
                self._is_checked, self._error = True, None
                break
            except (Refused, Warning):
                raise
            except Corrupt as fault:
                raise Corrupt(
                    f"the mirror {remote.name} cannot be restored, and nothing was changed: "
                    f"{fault}; to go on without it, give mirror= a new URL"
                ) from None
            except Exception as error:  # each of fsspec's backends has errors of its own
                self._note_failure(error)
                time.sleep(wait or 0)
        if self._error and is_behind:
            raise ConnectionError(
                f"the run cannot be restored from its mirror {remote.name} ({self._error}), and "
                f"{folder.path} may be behind it, so it does not start; check the URL, the bucket "
                "and the credentials, and start again"
            )
        download.move_in(folder, self._keep)
        if not folder.is_vacant() and "id" not in (manifest := folder.read_manifest()):
            folder.write_manifest({"id": os.urandom(8).hex(), **manifest})
        if self._error:
            self._warn_of_outage()

    def has_run(self) -> bool:
        """Whether a start in an empty folder would restore one."""
        try:
            self._remote.read()
        except (Refused, Corrupt):
            raise
        except Exception as error:
            text = f"the mirror {self._remote.name} cannot be read: {self._remote.explain(error)}"
            raise ConnectionError(text) from None
        return bool(self._remote.contents.manifest)

    def wake(self) -> None:
        """There is something new to upload. It is called from any thread, and never waits."""
        self._busy_since = self._busy_since or time.monotonic()
        self._wanted.set()
        if self._thread.ident is None:  # the first call is from the run's own thread
            self._thread.start()

    def status(self) -> dict[str, Any]:
        """For status.json. It also gives the warnings that are due."""
        if self._is_refused or self._stalled() > _PATIENCE:
            self._warn_of_outage()
        while self._notes:
            warnings.warn(self._notes.popleft(), stacklevel=1)
        state = "retrying" if self._error else "uploading" if self._busy_since else "current"
        status = {
            "url": self._remote.name,
            "state": "refused" if self._is_refused else "behind" if self._has_given_up else state,
            "checkpoint": self._remote.contents.step if self._is_checked else None,
            "error": self._error,
        }
        return {key: value for key, value in status.items() if value is not None}

    def close(self) -> None:
        """The run has ended, and its folder is final but for status.json."""
        began = time.monotonic()
        self.wake()
        self._closing.set()
        self._wanted.set()
        try:
            self._thread.join(min(5.0, _PATIENCE))
            if self._thread.is_alive():
                print(f"paceline: waiting for uploads to {self._remote.name}", file=sys.stderr)
            while self._thread.is_alive():
                waited = time.monotonic() - began
                if waited > _LONGEST_CLOSE or min(waited, self._stalled()) > _PATIENCE:
                    break
                self._thread.join(0.1)
        finally:
            self._has_given_up = self._has_warned = not self._has_all
        if self._has_given_up:
            warnings.warn(
                f"the run has ended, but its mirror {self._remote.name} is behind "
                f"({self._error or 'the upload took too long'}); {self._holding()}. Start the run "
                "again to bring the two level",
                stacklevel=1,
            )

    def _compare(self) -> bool:
        """Read the mirror, and say whether it is ahead. Refuse one that is not this folder's."""
        folder, remote = self._folder, self._remote
        remote.read()
        if not (theirs := remote.contents.manifest) or folder.is_vacant():
            return bool(theirs)
        if theirs["id"] != folder.read_manifest().get("id"):
            raise Refused(
                f"{remote.name} is the mirror of another run than the one in {folder.path}; give "
                "mirror= a new URL or, to go on with the mirror's run, use an empty folder"
            )
        if (ahead := leader(folder, remote.contents)) == "neither":
            raise Refused(
                f"{folder.path} and its mirror {remote.name} have diverged: each has steps or "
                "changes that the other lacks; move the folder away to go on from the mirror, or "
                "give mirror= a new URL to go on from the folder"
            )
        return ahead == "mirror"

    def _download(self, fingerprint: dict[str, Any]) -> None:
        folder, remote = self._folder, self._remote
        plan = remote.contents.manifest["plan"]
        if remote.contents.step and (change := first_step_difference(plan, fingerprint)):
            raise Refused(
                f"{remote.name} is the mirror of a run with another plan: {change}; give mirror= "
                "a new URL, or the run its old plan"
            )
        try:
            download.fetch(folder, remote)
            # Without its corrupt checkpoints, the mirror may be ahead no longer.
            if folder.is_vacant() or leader(folder, remote.contents) == "mirror":
                download.accept(folder)
                print(f"paceline: restored from {remote.name}; {self._holding()}", file=sys.stderr)
        finally:
            download.discard(folder)

    def _work(self) -> None:
        rest = _REST
        while self._wanted.wait() and not self._has_given_up:
            self._wanted.clear()
            self._busy_since = self._busy_since or time.monotonic()
            is_last = self._closing.is_set()
            try:
                is_done = self._upload()
            except Changed:
                is_done = False
                time.sleep(0.02)
            except Exception as error:
                self._note_failure(error)
                if is_last and (self._is_refused or self._is_folder_gone()):
                    return
                is_done, rest = False, min(2 * rest, _LONGEST_REST)
                if self._closing.wait(rest / 2) and is_last:
                    time.sleep(_REST)
            else:
                self._error, self._is_refused, self._has_warned, rest = None, False, False, _REST
            if not is_done:
                self._wanted.set()
                continue
            self._busy_since = None
            if is_last:
                self._has_all = not self._has_given_up
                return
            if self._wanted.is_set():  # it was woken meanwhile, so it is still busy
                self.wake()
            self._closing.wait(_REST)

    def _upload(self) -> bool:
        """Say whether the mirror now has all."""
        remote = self._remote
        if not self._is_checked and self._compare():
            raise Refused(
                f"{remote.name} could not be reached at the start, and is ahead of "
                f"{self._folder.path}; start the run again to go on from the mirror"
            )
        self._is_checked = True
        remote.check_is_sole_writer()
        contents, is_all = self._uploader.upload(self._notes.append)
        if not self._has_given_up:  # or the folder is no longer this process's
            remote.commit(contents)
        return is_all

    def _note_failure(self, error: Exception) -> None:
        self._error, self._is_refused = self._remote.explain(error), isinstance(error, Refused)
        self._remote.disconnect()

    def _is_folder_gone(self) -> bool:
        try:
            return not self._folder.manifest.exists()
        except FolderGone:
            return True

    def _stalled(self) -> float:
        """For how many seconds there has been something to upload, and no progress."""
        since = self._busy_since
        return time.monotonic() - max(since, self._remote.last_transfer) if since else 0.0

    def _holding(self) -> str:
        step = self._remote.contents.step
        if not self._is_checked and step is None:
            return "what it holds is unknown"
        return (
            "it has no checkpoint" if step is None else f"its newest checkpoint is of step {step}"
        )

    def _warn_of_outage(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the run is not being mirrored to {self._remote.name} "
                f"({self._error or 'no answer'}); training goes on, and uploads are retried",
                stacklevel=1,
            )
