"""The files at a mirror's URL. None is ever changed, so a store needs no rename and no lock.

Parts are named by their checksum. An index says which files they make up, and is written after
them. The index with the highest number that is not corrupt is the state of the mirror.
"""

import json
import os
import re
import socket
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from hashlib import sha256
from typing import Any

from paceline.followers.mirror.contents import Contents, Files, Parts, Save
from paceline.store.extras import missing_extra
from paceline.store.secrets import masked

_FORMAT = 2
_INDEXES, _PARTS = "paceline-index", "paceline-parts"
_LITTER = {"", ".DS_Store", "Thumbs.db", "lost+found"}


class Refused(FileExistsError):
    """The mirror holds something that this process must not overwrite."""


class Corrupt(ValueError):
    """Something in the mirror is missing, or does not match its checksum."""


class Remote:
    """One process's view of the mirror. It makes no request until `read`."""

    def __init__(self, url: str) -> None:
        self._url, self.name = url, masked(url)
        self.contents = Contents()
        self._connection: tuple[Any, str] | None = None
        self._token = os.urandom(8).hex()
        self._newest = ""  # the name of the last index that was read or written
        self._sizes: dict[str, int] = {}  # of the parts that are there; a kill can cut one short
        self._corrupt: set[str] = set()
        try:
            import fsspec
        except ImportError:
            raise ImportError(missing_extra("Run(mirror=)", "remote")) from None
        protocols = [fsspec.core.split_protocol(link)[0] or "file" for link in url.split("::")]
        try:
            classes = {protocol: fsspec.get_filesystem_class(protocol) for protocol in protocols}
        except (ImportError, ValueError) as error:
            kind = ImportError if isinstance(error, ImportError) else ValueError
            raise kind(f"mirror={self.name!r} cannot be used: {self.explain(error)}") from None
        # What the script has set or registered is unknown to fsspec in another process.
        self._options = {protocol: fsspec.config.conf.get(protocol, {}) for protocol in protocols}
        self.is_portable = all(_is_installed(*each) for each in classes.items())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None}

    def explain(self, error: BaseException) -> str:
        """An error in one line, without the URL's credentials."""
        text = str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}"
        return " ".join(masked(text, url=self._url).split())

    def read(self) -> None:
        """Learn what the mirror holds."""
        if others := sorted(self._list("").keys() - {_INDEXES, _PARTS}):
            raise Refused(
                f"{self.name} holds something other than a paceline mirror, such as "
                f"{others[0]!r}; give mirror= a URL that is empty or does not exist"
            )
        names = self._indexes()
        if not names and self._fs.async_impl:
            with suppress(PermissionError):  # access may be limited to the prefix
                self._fs.ls(self._path().partition("/")[0])  # a missing bucket is no empty mirror
        self._read_newest(names)
        self._sizes = self._list(_PARTS)

    def refresh(self) -> None:
        """Before an upload: notice what an earlier helper process wrote, and what was deleted."""
        if max(names := self._own_indexes(), default="") != self._newest:
            self._read_newest(names)
        self._sizes = self._list(_PARTS)

    def _read_newest(self, names: list[str]) -> None:
        index = next(filter(None, map(self._index, reversed(names))), None)
        if index is None and (newer := set(self._indexes()).difference(names)):
            raise self._conflict(max(newer))
        if index is None and any(_number(name) > 1 for name in names):  # a kill can tear the first
            raise Corrupt(f"its {_INDEXES} is corrupt")
        self.contents = _contents(index["contents"]) if index else Contents()
        self._newest = max(names, default="")

    def _own_indexes(self) -> list[str]:
        """The names of the indexes, unless another run has written one since this one started."""
        names = self._indexes()
        for name in names:
            if name > self._newest and self._token not in name:
                raise self._conflict(name)
        return names

    def disconnect(self) -> None:
        """Have the next request connect again, for backends that keep one connection, as SFTP."""
        if self._connection is not None and not self._connection[0].async_impl:
            self._connection = None

    def put(self, digest: str, data: bytes) -> None:
        """Upload a part."""
        self._write(_PARTS, digest, data)
        self._sizes[digest] = len(data)
        self._corrupt.discard(digest)

    def has(self, parts: Parts) -> bool:
        return all(
            self._sizes.get(name) == size and name not in self._corrupt for name, size in parts
        )

    def get(self, parts: Parts) -> Iterator[bytes]:
        for digest, _ in parts:
            try:
                data = self._fs.cat_file(self._path(_PARTS, digest))
            except FileNotFoundError:
                self._own_indexes()  # that one may have pruned it
                data = b""
            if sha256(data).hexdigest() != digest:
                self._corrupt.add(digest)
                raise Corrupt(f"the part {digest[:12]} is missing or does not match its checksum")
            yield data

    def forget(self, corrupt: Iterable[Save]) -> None:
        """Count these no longer."""
        lost = set(corrupt)
        saves = [save for save in self.contents.saves if save not in lost]
        self.contents = replace(self.contents, saves=saves)

    def commit(self, contents: Contents) -> None:
        """Make these the mirror's contents, and then delete what they do not need."""
        before = self._own_indexes()
        needed, present = contents.digests(), self._list(_PARTS).keys()
        if not needed <= present:
            raise FileNotFoundError("files of the mirror were deleted during an upload")
        name = f"{_number(max(before, default='0')) + 1:012d}-{self._token}.json"
        writer = f"process {os.getpid()} on {socket.gethostname()}"
        index = {"format": _FORMAT, "writer": writer, "contents": asdict(contents)}
        self._write(_INDEXES, name, json.dumps(index | {"crc32": _checksum(index)}).encode())
        # Of two processes that write at once, at least one sees the other here, and backs off.
        if rivals := set(self._indexes()) - {*before, name}:
            self._remove(_INDEXES, name)
            raise self._conflict(max(rivals))
        self.contents, self._newest = contents, name
        for old in before:
            self._remove(_INDEXES, old)
        for digest in present - needed:
            self._remove(_PARTS, digest)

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
        if not isinstance(index, dict) or index.pop("crc32", None) != _checksum(index):
            return None
        if index["format"] > _FORMAT:
            raise Refused(f"{self.name} was written by a newer paceline; upgrade paceline")
        return index

    def _connected(self) -> tuple[Any, str]:
        import fsspec

        fsspec.config.conf |= {name: options for name, options in self._options.items() if options}
        # Not the instance that fsspec shares with the user's code, which may cache listings.
        options = {"skip_instance_cache": True, "use_listings_cache": False}
        self._connection = self._connection or fsspec.core.url_to_fs(self._url, **options)
        return self._connection

    @property
    def _fs(self) -> Any:
        return self._connected()[0]

    def _path(self, *names: str) -> str:
        return "/".join([self._connected()[1].rstrip("/"), *filter(None, names)])

    def _list(self, directory: str) -> dict[str, int]:
        """Its entries' names and sizes."""
        path = self._path(directory)
        try:
            entries = self._fs.ls(path, detail=True)
        except FileNotFoundError:
            return {}
        # Some stores list a directory's own marker. A file at the URL lists itself too, and counts.
        listed = (e for e in entries if e["name"].rstrip("/") != path or e["size"])
        sizes = {e["name"].rstrip("/").rpartition("/")[2]: e["size"] for e in listed}
        return {name: size for name, size in sizes.items() if name not in _LITTER}

    def _write(self, directory: str, name: str, data: bytes) -> None:
        if not self._fs.async_impl:  # object stores have no directories, and would make a bucket
            self._fs.makedirs(self._path(directory), exist_ok=True)
        self._fs.pipe_file(self._path(directory, name), data)

    def _remove(self, directory: str, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(directory, name))


def _is_installed(protocol: str, system: type) -> bool:
    """Whether this protocol means the same files in any process."""
    from fsspec.registry import known_implementations

    package = known_implementations.get(protocol, {}).get("class", "").partition(".")[0]
    return protocol != "memory" and system.__module__.partition(".")[0] == package


def _checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index).encode())


def _number(name: str) -> int:
    return int(name.partition("-")[0])


def _contents(data: dict[str, Any]) -> Contents:
    def files(listed: dict[str, Any]) -> Files:
        return {name: [(digest, size) for digest, size in parts] for name, parts in listed.items()}

    saves = [
        Save(**save | {key: files(save[key]) for key in ("files", "arrays")})
        for save in data["saves"]
    ]
    return Contents(data["manifest"], data.get("path", ""), saves, files(data["files"]))
