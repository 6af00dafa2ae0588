"""Copying one consistent state of a live folder to the mirror.

The mirror prunes by `keep` and by the journal's rewinds, never because a file is missing from the
folder. So a folder that is being deleted takes nothing with it.
"""

import json
import time
import zlib
from contextlib import ExitStack
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import IO

from paceline.followers.mirror.contents import (
    JOURNAL,
    Contents,
    Files,
    Parts,
    Save,
    decisions,
    is_abandoned,
    kept,
    rewinds,
)
from paceline.followers.mirror.remote import Remote
from paceline.followers.task import Progress
from paceline.store import arrays, checkpoints, journal, media_log, metrics
from paceline.store.checkpoints import DAMAGED, INDEX, Checkpoint
from paceline.store.files import read_json
from paceline.store.folder import Folder
from paceline.store.journal import Entry
from paceline.store.secrets import masked

_PART = 2**25  # bytes
_LOG_PART = 2**22
_MOST_OPEN = 256  # files that are opened ahead of their upload
# Only what is named is uploaded, so never the user's source code, nor debug/.
_SMALL = ("config*.yaml", "hyperparameters.json", "digests.json", "provenance.json")

Opened = dict[str, IO[bytes]]


class Changed(Exception):
    """The run has saved, pruned or rewound meanwhile."""


class Uploader:
    def __init__(self, folder: Folder, remote: Remote, keep: int | None) -> None:
        self._folder, self._remote, self._keep = folder, remote, keep
        self._corrupt: set[Save] = set()
        self._progress = Progress()

    def upload(self, progress: Progress) -> tuple[Contents, bool]:
        """Upload the snapshots, the logs and the newest checkpoint that the mirror lacks.

        Return what to commit, and whether that leaves no older checkpoint to upload.
        """
        folder, self._progress = self._folder, progress
        # No checkpoint may be ahead of the manifest or the journal, so they are read after it.
        local = self._local()
        manifest, entries = folder.read_manifest(), journal.read(folder.journal)
        mirrored = {save: save for save in self._mirrored(local)}
        rewound = rewinds(entries)
        known = [save for save in [*mirrored, *local] if not is_abandoned(save, rewound)]
        wanted = [s for s in kept(known, self._keep) if not s.name and s not in mirrored]
        chosen = kept([*wanted[:1], *(s for s in known if s.name or s in mirrored)], self._keep)
        with ExitStack() as stack:
            # An open file outlasts its name, so slow uploads get through however often it saves.
            opened: dict[Save, Opened] = {}
            for save in chosen:
                if save not in mirrored and sum(map(len, opened.values())) < _MOST_OPEN:
                    opened[save] = self._open(save, local[save], stack)
            for save in (save for save in chosen if save not in mirrored):
                with ExitStack() as own:
                    sources = opened.get(save) or self._open(save, local[save], own)
                    try:
                        mirrored[save] = self._put_save(save, sources)
                    except ValueError as fault:
                        self._corrupt.add(save)
                        text = f"{local[save].path} is corrupt, and is not mirrored: {fault}"
                        progress.warn(text, text)
                        raise Changed from None
        saves = [mirrored[save] for save in chosen]
        files = self._put_others(entries, saves[0].step if saves else 0)
        if rewinds(journal.read(folder.journal)) != rewound:
            raise Changed
        contents = Contents(manifest, str(folder.path), saves, files)
        return contents, len(wanted) <= 1

    def _local(self) -> dict[Save, Checkpoint]:
        def listing() -> list[Checkpoint]:
            return [*checkpoints.listed(self._folder), *checkpoints.superseded(self._folder)]

        found, listed = {}, listing()
        for each in listed:
            try:
                checksum = checkpoints.read_index(each.path)["crc32"]
            except ValueError:
                continue
            save = Save(each.step, each.serial, each.name, each.snapshot, checksum, each.finite)
            if save not in self._corrupt and not (each.path / DAMAGED).exists():
                found[save] = each
        if listed != listing():
            raise Changed
        return found

    def _mirrored(self, local: dict[Save, Checkpoint]) -> list[Save]:
        """The mirror's intact saves, but for those of another process that this one has redone."""
        remote = self._remote
        superseded = self._folder.superseded
        current = {s.name or s.step: s for s, c in local.items() if c.path.parent != superseded}
        return [
            save
            for save in remote.contents.saves
            if all(map(remote.has, [*save.files.values(), *save.arrays.values()]))
            and (
                save in local
                or (own := current.get(save.name or save.step)) is None
                or save.order < own.order
            )
        ]

    def _open(self, save: Save, checkpoint: Checkpoint, stack: ExitStack) -> Opened:
        """A checkpoint's files and, as "arrays/...", those that it names."""

        def add(name: str, path: Path) -> None:
            opened[name] = stack.enter_context(open(path, "rb"))  # noqa: SIM115

        opened: Opened = {}
        try:
            for path in checkpoint.path.iterdir():
                add(path.name, path)
            if checkpoints.read_index(checkpoint.path)["crc32"] != save.checksum:
                raise Changed
        except (FileNotFoundError, ValueError):
            raise Changed from None
        for name in set(arrays.names(checkpoints.changes_in(checkpoint.path))):
            add(f"arrays/{name}", self._folder.arrays / name)
        return opened

    def _put_save(self, save: Save, opened: Opened) -> Save:
        index = opened[INDEX].read()
        files = {INDEX: [self._put(index)]}
        for name, expected in json.loads(index)["files"].items():
            if name not in opened:
                raise ValueError(f"{name} is missing")
            files[name], checksum = self._put_file(opened[name])
            if checksum != expected:
                raise ValueError(f"{name} does not match its checksum")
        named = {n: self._put_file(f)[0] for n, f in opened.items() if n.startswith("arrays/")}
        return replace(save, files=files, arrays=named)

    def _put_file(self, file: IO[bytes]) -> tuple[Parts, int]:
        parts, checksum = [], 0
        while data := file.read(_PART):
            parts.append(self._put(data))
            checksum = zlib.crc32(data, checksum)
        return parts, checksum

    def _put_others(self, entries: list[Entry], step: int) -> Files:
        folder, remote = self._folder, self._remote
        files = {n: parts for n, parts in remote.contents.files.items() if remote.has(parts)}
        named = {f"arrays/{name}" for name in arrays.names(decisions(entries))}
        named |= {f"{folder.media.name}/{name}" for name in media_log.images(folder, step)}
        for name in named - set(files):
            with open(folder.path / name, "rb") as file:
                files[name] = self._put_file(file)[0]
        for path in (path for pattern in _SMALL for path in folder.path.glob(pattern)):
            text = path.read_bytes().decode(errors="surrogateescape")
            text = json.dumps(masked(read_json(path))) if path.suffix == ".json" else masked(text)
            files[path.name] = [self._put(text.encode(errors="surrogateescape"))]
        with open(folder.journal, "rb") as file:
            files[JOURNAL] = self._put_log(JOURNAL, file, file.read().rfind(b"\n") + 1)
        for path in (folder.metrics, *folder.path.glob(folder.media_index.name)):
            with open(path, "rb") as file:  # a resume would truncate the later rows
                files[path.name] = self._put_log(path.name, file, metrics.offset_of(file, step))
        for path in folder.path.glob(folder.times.name):
            with open(path, "rb") as file:
                files[path.name] = self._put_log(path.name, file, file.read().rfind(b"\n") + 1)
        return files

    def _put_log(self, name: str, file: IO[bytes], end: int) -> Parts:
        """The first `end` bytes of a file of lines. Only what has changed is uploaded."""
        file.seek(0)
        if file.read(1) == b"\0":  # it was deleted, and then written to again
            raise FileNotFoundError(f"the start of {self._folder.path / name} has been deleted")
        parts: Parts = []
        start = file.seek(0)
        for part in self._remote.contents.files.get(name, ()):
            is_same = start + part[1] <= end and sha256(file.read(part[1])).hexdigest() == part[0]
            if not (is_same and self._remote.has([part])):
                break
            parts.append(part)
            start += part[1]
        # A small part is merged with what follows once that is as large, so parts stay few.
        while parts and parts[-1][1] <= end - start and parts[-1][1] < _LOG_PART:
            start -= parts.pop()[1]
        file.seek(start)
        while (left := end - file.tell()) > 0:
            data = file.read(min(left, _LOG_PART))
            data += b"" if data.endswith(b"\n") else file.readline()
            if not data.endswith(b"\n"):
                raise Changed
            parts.append(self._put(data))
        return parts

    def _put(self, data: bytes) -> tuple[str, int]:
        if not self._remote.has([part := (sha256(data).hexdigest(), len(data))]):
            self._remote.put(part[0], data)
            self._progress.moved = time.monotonic()
        return part
