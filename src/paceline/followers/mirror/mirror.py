"""The mirror as a run uses it: restored from at the start, and then kept level with the folder."""

import os
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from paceline.followers.mirror import download
from paceline.followers.mirror.contents import first_step_difference, leader
from paceline.followers.mirror.remote import Corrupt, Refused, Remote
from paceline.followers.mirror.upload import Changed, Uploader
from paceline.followers.task import News, Progress
from paceline.store import configs, provenance
from paceline.store.configs import Config
from paceline.store.files import retried
from paceline.store.folder import Folder, FolderGone, PathLike
from paceline.store.secrets import masked

# All in seconds.
_REST = 1.0  # between two uploads
_RECHECK = 300.0  # with nothing new, before looking whether the mirror has lost parts


class Identity(NamedTuple):
    """What tells the runs of a sweep apart."""

    config: Config
    optimizers: dict[str, Any]  # their settings, as the script made them


class Mirror:
    """`keep` is that of the run."""

    def __init__(self, url: PathLike, folder: Folder, keep: int | None = None) -> None:
        if not isinstance(url, str | os.PathLike) or not (url := os.fspath(url)):
            raise ValueError("mirror must be a URL, such as 's3://bucket/run', or None")
        if "://" not in (path := url.removeprefix("file://")):
            if ":/" in path[2:]:
                raise ValueError(f"mirror is {masked(url)}; give a URL as a str, with both slashes")
            here, there = folder.path.resolve(), Path(path).expanduser().resolve()
            if here.is_relative_to(there) or there.is_relative_to(here):
                raise ValueError(f"the mirror {url} and the run's folder {here} must not overlap")
            url = str(there)  # wherever the process moves later
        self.folder, self.remote, self.progress = folder, Remote(url), Progress()
        self.name = f"the mirror {self.remote.name}"
        self._keep, self._uploader = keep, Uploader(folder, self.remote, keep)
        self._is_checked = False  # whether the mirror is known not to be ahead, or another run's
        self._uploaded = 0.0  # when

    def has_run(self) -> bool:
        """Whether a start in an empty folder would restore one."""
        try:
            retried(self.remote.read, remote=True)
        except (Refused, Corrupt):
            raise
        except Exception as error:
            raise ConnectionError(
                f"{self.name} cannot be read: {self.remote.explain(error)}"
            ) from None
        return bool(self.remote.contents.manifest)

    def restore(self, fingerprint: dict[str, Any], identity: Identity | None) -> None:
        """The folder is locked, and may be empty. Bring it up to the mirror if that is ahead.

        `identity` is that of the run, or None if it may differ from the mirror's in any way.
        """
        download.move_in(self.folder, self._keep)
        is_behind = self.folder.is_vacant()

        def attempt() -> None:
            nonlocal is_behind
            self.remote.disconnect()
            if is_behind := self._is_ahead():
                self._download(fingerprint, identity)

        try:
            retried(attempt, remote=True)
        except (Refused, Warning):
            raise
        except Corrupt as fault:
            raise Corrupt(
                f"{self.name} cannot be restored, and nothing was changed: {fault}; to go on "
                "without it, give mirror= a new URL"
            ) from None
        except Exception as error:  # each of fsspec's backends has errors of its own
            cause = self.progress.error = self.remote.explain(error)
            if is_behind:
                raise ConnectionError(
                    f"the run cannot be restored from its mirror {self.remote.name} ({cause}), and "
                    f"{self.folder.path} may be behind it, so it does not start; check the URL, "
                    "the bucket and the credentials, and start again"
                ) from None
            self._warn_of_outage()
        else:
            self._is_checked, self.progress.checkpoint = True, self.remote.contents.step
        download.move_in(self.folder, self._keep)

    def catch_up(self, news: News) -> bool:
        progress, idle = self.progress, time.monotonic() - self._uploaded
        level = progress.level_with
        if not (news.ending or progress.error):
            if level and level.saves == news.saves and idle < _RECHECK:
                progress.level_with = news
                return False
            if idle < _REST:
                return False
        try:
            is_all = self._upload()
        except Changed:
            time.sleep(0.02)
            return True
        if is_all:
            progress.level_with, self._uploaded = news, time.monotonic()
        return not is_all

    def note_failure(self, error: Exception, news: News) -> None:
        progress = self.progress
        progress.error, progress.is_refused = self.remote.explain(error), isinstance(error, Refused)
        progress.is_done = bool(news.ending) and (progress.is_refused or self._is_folder_gone())
        self.remote.disconnect()
        if progress.is_refused:
            self._warn_of_outage()

    def _is_ahead(self) -> bool:
        """Read the mirror. Refuse one that is not this folder's."""
        folder, remote = self.folder, self.remote
        remote.read()
        if not (theirs := remote.contents.manifest) or folder.is_vacant():
            return bool(theirs)
        if theirs["id"] != folder.read_manifest().get("id"):
            raise Refused(
                f"{remote.name} is the mirror of another run than the one in {folder.path}; give "
                "mirror= a new URL or, to go on with the mirror's run, use an empty folder"
            )
        with download.records(remote) as records:
            ahead = leader(folder, remote.contents, records)
        if ahead == "neither":
            raise Refused(
                f"{folder.path} and its mirror {remote.name} have diverged: each has steps or "
                "changes that the other lacks; move the folder away to go on from the mirror, or "
                "give mirror= a new URL to go on from the folder"
            )
        return ahead == "mirror"

    def _download(self, fingerprint: dict[str, Any], identity: Identity | None) -> None:
        folder, remote = self.folder, self.remote
        with download.records(remote) as records:
            plan = records.read_manifest()["plan"]
            if remote.contents.step and (change := first_step_difference(plan, fingerprint)):
                raise Refused(
                    f"{remote.name} is the mirror of a run with another plan: {change}; give "
                    "mirror= a new URL, or the run its old plan"
                )
            if identity and folder.is_vacant():
                self._check_is_same_run(records, identity)
            try:
                download.fetch(folder, remote)
                # Without its corrupt checkpoints, the mirror may be ahead no longer.
                if folder.is_vacant() or leader(folder, remote.contents, records) == "mirror":
                    download.accept(folder)
                    step = remote.contents.step or 0
                    print(f"paceline: restored from {remote.name}, to step {step}", file=sys.stderr)
            finally:
                download.discard(folder)

    def _check_is_same_run(self, records: Folder, ours: Identity) -> None:
        """Another folder with other hyperparameters is another run, as in a sweep."""
        there, here = self.remote.contents.path, str(self.folder.path)
        if there in ("", here):
            return
        old, new = configs.flat(configs.read(records)), configs.flat(masked(ours.config))
        if not new:
            starts = provenance.read(records)
            old = starts[-1]["optimizers"] if starts else {}
            new = old | {key: value for key, value in ours.optimizers.items() if key in old}
        for key in old.keys() & new.keys():  # a job that has moved names its new folder
            if _names_part_of(old[key], there) and _names_part_of(new[key], here):
                new[key] = old[key]
        if changes := configs.changes(old, new):
            raise Refused(
                f"{self.remote.name} is the mirror of the run in {there}, whose config differs: "
                f"{changes}; give each run a mirror of its own or, if this is the same run, pass "
                "reopen=True"
            )

    def _upload(self) -> bool:
        """Say whether the mirror now has all."""
        remote, progress = self.remote, self.progress
        if not self._is_checked and self._is_ahead():
            raise Refused(
                f"{remote.name} could not be reached at the start, and is ahead of "
                f"{self.folder.path}; start the run again to go on from the mirror"
            )
        self._is_checked = True
        remote.refresh()
        contents, is_all = self._uploader.upload(progress)
        remote.commit(contents)
        progress.checkpoint = contents.step
        return is_all

    def _is_folder_gone(self) -> bool:
        try:
            return not self.folder.manifest.exists()
        except FolderGone:
            return True

    def _warn_of_outage(self) -> None:
        self.progress.warn(
            f"outage {self.progress.is_refused}",
            f"the run is not being mirrored to {self.remote.name} ({self.progress.error}); "
            "training goes on, and uploads are retried",
        )


def _names_part_of(value: Any, path: str) -> bool:
    return isinstance(value, str) and "/" in value and os.path.normpath(value) in path
