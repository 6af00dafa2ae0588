"""From paths, globs and URLs to files.

The globs are matched here. fsspec's skip linked folders and take hidden files, and both fsspec's
and Python's pass over a folder that fails to be listed, so that its files are lost in silence.
"""

import os
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatch, fnmatchcase
from functools import cache, partial
from itertools import pairwise
from typing import Any

from fsspec.implementations.local import LocalFileSystem

from paceline.data.shards.shard_file import ShardFile, Unreadable, asked
from paceline.store.secrets import masked

Listing = dict[str, dict[str, Any]]  # fsspec's details of each entry of a folder, by its last name

# What Spark, Hadoop, Delta Lake, macOS and Linux leave beside the data.
_BOOKKEEPING = re.compile(
    r"_(temporary|SUCCESS|(common_|spark_)?metadata|delta_log|(started|committed)_.*)"
    r"|__MACOSX|lost\+found"
)
# What file systems call a file's version, from the surest to the least sure.
_VERSIONS = (
    *("ETag", "etag", "md5Hash", "Content-MD5", "blob_id", "xet_hash", "CRC"),
    *("mtime", "LastModified", "Last-Modified", "last_modified", "updated", "created"),
)
_USER = re.compile(r"(?<=://)[^/]*@|(?<=://)[^/:]*:(?!\d*/)[^@]*@")
# The parts of a query that S3, CloudFront, Google Cloud, Azure and their like sign a URL with.
_SIGNATURE = re.compile(
    r"(?<=[?&])(x-amz-[^=&]*|x-goog-[^=&]*|[^=&]*(sig|signature|token|expires|accesskeyid|accessid)"
    r"|policy|key-pair-id|s[eptv]|sk(oid|tid|[etsv]))=[^&]*?(&|(?=::)|$)",
    re.IGNORECASE,
)


def find(patterns: list[str]) -> tuple[list[str], list[ShardFile]]:
    """The patterns in their absolute form, and the files that they name, in sorted order."""
    systems: set[Any] = set()

    def prepare(system: Any, path: str) -> str | None:
        if system not in systems:
            systems.add(system)
            system.invalidate_cache()
        return path if type(system) is LocalFileSystem else None

    absolute: list[str] = []
    files: list[ShardFile] = []
    for pattern in patterns:
        path = asked(pattern, prepare, masked(pattern))
        absolute.append(path or pattern)
        found = _local(path) if path else asked(pattern, partial(_remote, pattern), masked(pattern))
        if not any(found):
            hint = "; it is a folder, so add a pattern such as /*.tar or /**/*.parquet"
            hint = (
                "; write * or [0-9] in place of the braces"
                if "{" in pattern
                else hint * bool(found)
            )
            raise FileNotFoundError(f"no file matches {masked(absolute[-1])}{hint}")
        files += filter(None, found)
    files.sort(key=lambda file: file.address)
    for file, following in pairwise(files):
        if file.address == following.address:
            raise ValueError(f"paths names {file.name} twice; to repeat data, weight it in a Mix")
    return absolute, files


def address_of(url: str) -> str:
    """A URL without what is renewed while the file stays the same. A path stays as it is."""
    return _SIGNATURE.sub("", _USER.sub("", url)).rstrip("?&") if "://" in url else url


def _local(pattern: str) -> list[ShardFile | None]:
    """The matches, with None for each folder."""

    def listing(folder: str) -> Listing:
        if not os.path.isdir(folder):
            return {}
        with os.scandir(folder) as entries:
            kinds = {each.name: "directory" if each.is_dir() else "file" for each in entries}
        return {name: {"name": folder + name, "type": kind} for name, kind in kinds.items()}

    def file(path: str) -> ShardFile:
        status = os.stat(path)  # a copy can be given any modification time, but not any ctime
        version = f"{status.st_mtime_ns} {status.st_ctime_ns}"
        return ShardFile(masked(path), status.st_size, version, path, path, None)

    try:
        if re.search(r"[*?[]", pattern):
            paths = list(_glob(pattern, r"[*?[]", listing, fnmatch))
        else:
            paths = [pattern] * os.path.lexists(pattern)
        return [None if os.path.isdir(path) else file(path) for path in paths]
    except OSError as error:
        raise Unreadable(masked(f"{error.filename} cannot be read ({error.strerror})")) from None


def _remote(url: str, system: Any, pattern: str) -> list[ShardFile | None]:
    """The matches, with None for each folder."""

    def listing(folder: str) -> Listing:
        entries = _unless_missing(partial(system.ls, folder, detail=True)) or []
        names = (each["name"].removeprefix(folder).rstrip("/") for each in entries)
        return {  # S3 lists a folder's own marker, and a web page links to anything
            name.rpartition("/")[2]: each
            for name, each in zip(names, entries, strict=True)
            if name and not (each["name"].startswith(folder) and "/" in name)
            if each["name"] + "/" != folder
        }

    def file(path: str, details: dict[str, Any]) -> ShardFile:
        details = system.info(path) if details.get("size") is None else details
        if details["size"] is None:
            raise ValueError(f"the server gives no size for {path}, so it cannot be read in parts")
        name = "::".join([system.unstrip_protocol(path), *url.split("::")[1:]])
        versions = (str(details[each]) for each in _VERSIONS if details.get(each))
        version = next(versions, None) or os.urandom(8).hex()  # so no earlier index is trusted
        return ShardFile(masked(name), details["size"], version, address_of(name), path, url)

    magic = r"^[^?]*[*[]" if pattern.startswith(("http://", "https://")) else r"[*?[]"
    if re.search(magic, pattern):
        found = _glob(pattern, magic, listing, fnmatchcase)
    else:
        details = _unless_missing(partial(system.info, pattern))
        found = {pattern: details} if details else {}
    return [None if each["type"] == "directory" else file(at, each) for at, each in found.items()]


def _unless_missing(request: Callable[[], Any]) -> Any:
    try:
        return request()
    except FileNotFoundError as error:
        if error.__cause__ is None or getattr(error.__cause__, "status", None) == 404:
            return None
        raise


def _glob(
    pattern: str,
    magic: str,
    list_folder: Callable[[str], Listing],
    fits: Callable[[str, str], bool],
) -> Listing:
    """The entries that match, by their paths."""
    listing = cache(list_folder)
    hidden = (".", "_") if pattern.endswith((".parquet", ".pq")) else (".",)  # as for pyarrow

    def is_left_out(name: str, part: str) -> bool:
        return name[0] != part[0] and (
            name.startswith(hidden) or bool(_BOOKKEEPING.fullmatch(name))
        )

    def matches(folder: str, parts: list[str]) -> Iterator[dict[str, Any]]:
        part, *rest = parts
        if rest and not re.search(magic, part):
            yield from matches(f"{folder}{part}/", rest)
            return
        if part == "**":
            yield from matches(folder, rest or ["*"])
            part, rest = "*", parts
        entries = listing(folder)
        if part in entries:  # a name such as run[1] stands for itself
            names = [part]
        else:
            names = [name for name in entries if fits(name, part) and not is_left_out(name, part)]
        for name in names:
            if not rest:
                yield entries[name]
            elif entries[name]["type"] == "directory":
                yield from matches(f"{folder}{name}/", rest)

    return {entry["name"]: entry for entry in matches("", pattern.split("/"))}
