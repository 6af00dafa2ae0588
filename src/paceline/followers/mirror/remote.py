"""The files at a mirror's URL. None is ever changed, so a store needs no rename and no lock.

Parts are named by their checksum. An index says which files they make up, and is written after
them. The index with the highest number that is not corrupt is the state of the mirror.
"""

import json
import os
import re
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from hashlib import sha256
from typing import Any

from paceline.followers.mirror.contents import Contents, Files, Parts, Save
from paceline.store.checkpoints import index_checksum
from paceline.store.extras import missing_extra

_FORMAT = 1
_INDEXES, _PARTS = "paceline-index", "paceline-parts"
_LITTER = {"", ".DS_Store", "Thumbs.db", "lost+found"}
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/@:]*:(?!:).*|[^/@]+)(?=@)|(?<=\?).+")


class Refused(FileExistsError):
    """The mirror holds something that this process must not overwrite."""


class Corrupt(ValueError):
    """Something in the mirror is missing, or does not match its checksum."""


class Remote:
    """One process's view of the mirror. It makes no request until `read`."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.name = _CREDENTIALS.sub("***", url)
        self.contents = Contents()
        self.last_transfer = 0.0  # by the monotonic clock
        self._connection: tuple[Any, str] | None = None
        self._token = os.urandom(8).hex()
        self._newest = ""  # the name of the last index that was read or written
        self._intact: set[str] = set()  # parts that need no upload
        self._present: set[str] = set()  # those, and what killed processes have left
        try:
            import fsspec
        except ImportError:
            raise ImportError(missing_extra("Run(mirror=)", "remote")) from None
        try:
            for link in url.split("::"):
                fsspec.get_filesystem_class(fsspec.core.split_protocol(link)[0] or "file")
        except (ImportError, ValueError) as error:
            kind = ImportError if isinstance(error, ImportError) else ValueError
            raise kind(f"mirror={self.name!r} cannot be used: {self.explain(error)}") from None

    def explain(self, error: BaseException) -> str:
        """An error in one line, without the URL's credentials."""
        text = str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}"
        text = self.masked(text)
        for found in _CREDENTIALS.findall(self._url):
            for secret in re.findall(r"[:=]([^&]+)", found) or [found]:
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return " ".join(text.split())

    def masked(self, text: str) -> str:
        return text.replace(self._url, self.name)

    def read(self) -> None:
        """Learn what the mirror holds."""
        if others := sorted(self._list("") - {_INDEXES, _PARTS}):
            raise Refused(
                f"{self.name} holds something other than a paceline mirror, such as "
                f"{others[0]!r}; give mirror= a URL that is empty or does not exist"
            )
        names = self._indexes()
        if not names and self._fs.async_impl:
            with suppress(PermissionError):  # access may be limited to the prefix
                self._fs.ls(self._path().partition("/")[0])  # a missing bucket is no empty mirror
        index = next(filter(None, map(self._index, reversed(names))), None)
        if index is None and (newer := set(self._indexes()).difference(names)):
            raise self._conflict(max(newer))
        if index is None and any(_number(name) > 1 for name in names):  # a kill can tear the first
            raise Corrupt(f"its {_INDEXES} is corrupt")
        self.contents = _contents(index["contents"]) if index else Contents()
        self._present = self._list(_PARTS)
        self._intact = self.contents.digests() & self._present
        self._newest = max(names, default="")

    def check_is_sole_writer(self) -> list[str]:
        """The names of the indexes, unless another process has written since this one started."""
        names = self._indexes()
        for name in names:
            if name > self._newest and self._token not in name:
                raise self._conflict(name)
        if self._newest and self._newest not in names:  # someone has emptied it
            self.contents, self._newest, self._intact = Contents(), "", set()
        return names

    def disconnect(self) -> None:
        """Have the next request connect again, for backends that keep one connection, as SFTP."""
        if self._connection is not None and not self._connection[0].async_impl:
            self._connection = None

    def put(self, data: bytes) -> tuple[str, int]:
        """Upload a part, unless it is there."""
        if (digest := sha256(data).hexdigest()) not in self._intact:
            self._present.add(digest)
            self._write(_PARTS, digest, data)
            self._intact.add(digest)
            self.last_transfer = time.monotonic()
        return digest, len(data)

    def has(self, parts: Parts) -> bool:
        return all(digest in self._intact for digest, _ in parts)

    def get(self, parts: Parts) -> Iterator[bytes]:
        for digest, _ in parts:
            try:
                data = self._fs.cat_file(self._path(_PARTS, digest))
            except FileNotFoundError:
                self.check_is_sole_writer()  # that one may have pruned it
                data = b""
            if sha256(data).hexdigest() != digest:
                self._intact.discard(digest)
                raise Corrupt(f"the part {digest[:12]} is missing or does not match its checksum")
            yield data

    def forget(self, corrupt: Iterable[Save]) -> None:
        """Leave these out of the next index."""
        lost = set(corrupt)
        saves = [save for save in self.contents.saves if save not in lost]
        self.contents = replace(self.contents, saves=saves)

    def commit(self, contents: Contents) -> None:
        """Make these the mirror's contents, and then delete what they do not need."""
        before = self.check_is_sole_writer()
        if not contents.digests() <= self._intact:
            raise FileNotFoundError("files of the mirror were deleted during an upload")
        name = f"{_number(max(before, default='0')) + 1:012d}-{self._token}.json"
        writer = f"process {os.getpid()} on {socket.gethostname()}"
        index = {"format": _FORMAT, "writer": writer, "contents": asdict(contents)}
        self._write(_INDEXES, name, json.dumps(index | {"crc32": index_checksum(index)}).encode())
        # Of two processes that write at once, at least one sees the other here, and backs off.
        if rivals := set(self._indexes()) - {*before, name}:
            self._remove(_INDEXES, name)
            raise self._conflict(max(rivals))
        self.contents, self._newest, self.last_transfer = contents, name, time.monotonic()
        self._intact = contents.digests()
        for old in before:
            self._remove(_INDEXES, old)
        for digest in self._present - self._intact:
            self._remove(_PARTS, digest)
            self._present.remove(digest)

    def _conflict(self, name: str) -> Refused:
        writer = (self._index(name) or {}).get("writer", "another process")
        return Refused(
            f"{writer} has written to {self.name} since this process started, and a mirror can "
            "have only one writer; stop one of the two, or give each a URL of its own"
        )

    def _indexes(self) -> list[str]:
        return sorted(n for n in self._list(_INDEXES) if re.fullmatch(r"\d{12}-\w+\.json", n))

    def _index(self, name: str) -> dict[str, Any] | None:
        try:
            index: dict[str, Any] = json.loads(self._fs.cat_file(self._path(_INDEXES, name)))
        except (ValueError, FileNotFoundError):
            return None
        if not isinstance(index, dict) or index.pop("crc32", None) != index_checksum(index):
            return None
        if index["format"] > _FORMAT:
            raise Refused(f"{self.name} was written by a newer paceline; upgrade paceline")
        return index

    def _connected(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        # Not the instance that fsspec shares with the user's code, which may cache listings.
        options = {"skip_instance_cache": True, "use_listings_cache": False}
        self._connection = self._connection or url_to_fs(self._url, **options)
        return self._connection

    @property
    def _fs(self) -> Any:
        return self._connected()[0]

    def _path(self, *names: str) -> str:
        return "/".join([self._connected()[1].rstrip("/"), *filter(None, names)])

    def _list(self, directory: str) -> set[str]:
        path = self._path(directory)
        try:
            entries = self._fs.ls(path, detail=True)
        except FileNotFoundError:
            return set()
        # Some stores list a directory's own marker. A file at the URL lists itself too, and counts.
        names = (e["name"] for e in entries if e["name"].rstrip("/") != path or e["size"])
        return {name.rstrip("/").rpartition("/")[2] for name in names} - _LITTER

    def _write(self, directory: str, name: str, data: bytes) -> None:
        if not self._fs.async_impl:  # object stores have no directories, and would make a bucket
            self._fs.makedirs(self._path(directory), exist_ok=True)
        self._fs.pipe_file(self._path(directory, name), data)

    def _remove(self, directory: str, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(directory, name))


def _number(name: str) -> int:
    return int(name.partition("-")[0])


def _contents(data: dict[str, Any]) -> Contents:
    def files(listed: dict[str, Any]) -> Files:
        return {name: [(digest, size) for digest, size in parts] for name, parts in listed.items()}

    saves = [
        Save(**save | {key: files(save[key]) for key in ("files", "arrays")})
        for save in data["saves"]
    ]
    return Contents(data["manifest"], data["decisions"], saves, files(data["files"]))
