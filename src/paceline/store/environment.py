"""What a process is made of: its command, the user's files, the commit and the packages."""

import os
import platform
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from paceline.store.secrets import masked
from paceline.store.version import __version__

_GIT_TIMEOUT = 2.0  # seconds
_DISTRIBUTION = re.compile(r"([^-]+)-([^-]+)(?:-py.*)?\.(?:dist|egg)-info")
_INSTALLED = tuple(
    os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib", "scripts")
)
_theirs = {"paceline"}  # modules that are known to be installed, so that a sweep looks at each once


class Source(NamedTuple):
    """One of the user's own files."""

    path: str
    content: bytes


class Package(NamedTuple):
    """An installed distribution."""

    name: str
    version: str
    site: str  # the folder that it is installed in
    info: str  # the name of its .dist-info there


def command() -> list[str]:
    """The command line, without secrets, and without the source text that follows `python -c`."""
    words = list(sys.orig_argv)
    if sys.argv[:1] == ["-c"] and len(words) > len(sys.argv):
        words[-len(sys.argv)] = "..."
    return masked(words)


def git(folder: str) -> dict[str, Any] | None:
    """The commit that is checked out there, and whether its tracked files are unchanged."""
    status = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"]
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(status, cwd=folder, capture_output=True, timeout=_GIT_TIMEOUT)
        if commit := re.search(rb"^# branch\.oid (\w+)$", done.stdout, re.MULTILINE):
            is_clean = all(line.startswith(b"#") for line in done.stdout.splitlines())
            return {"commit": commit[1].decode(), "clean": is_clean}
    return None


def installed() -> dict[str, str]:
    """The version of Python, and of every package that it can import."""
    return _versions(list(_packages()))


def imported() -> dict[str, str]:
    """The same, for the packages that this process has imported."""
    return _versions([each for each in _packages() if any(t in sys.modules for t in _tops(each))])


def sources() -> tuple[str | None, dict[str, Source]]:
    """The script's name, and every imported file that is not installed.

    A file is named as it is imported, such as "models/unet.py", wherever the project lies.
    """
    # What a library generates, such as compiled kernels, lies elsewhere but bears its name.
    _theirs.discard("__main__")  # it can become another file, as by IPython's %run
    names = sys.modules.keys() - _theirs
    tops = {name: own["__file__"] for name, own in _modules(n for n in names if "." not in n)}
    _theirs.update(top for top, path in tops.items() if _is_installed(path))
    for package in _packages():  # as by pip install --target
        _theirs.update(top for top in _tops(package) if tops.get(top, "").startswith(package.site))
    _theirs.update(name for name in names if name.partition(".")[0] in _theirs)
    script, found = None, dict[str, Source]()
    for module, own in _modules(sorted(names - _theirs)):
        name, path = getattr(own.get("__spec__"), "name", module), own["__file__"]
        if not path.endswith(".py") or _is_installed(path) or name.partition(".")[0] in _theirs:
            continue
        if (source := _as_imported(path, own)) is not None:
            file = _file_name(name, Path(source.path))
            if found.setdefault(file, source).path != source.path:
                found[file := f"{Path(source.path).parent.name}/{file}"] = source
            script = file if module == "__main__" else script
    return script, dict(sorted(found.items()))


def _modules(names: Iterable[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the globals of each module that has a file."""
    for name in names:
        if issubclass(type(module := sys.modules.get(name)), ModuleType):
            own = object.__getattribute__(module, "__dict__")  # asking a lazy one would import it
            if isinstance(own.get("__file__"), str):
                yield name, own


def _is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path or path.startswith(_INSTALLED)


def _file_name(module: str, path: Path) -> str:
    name = module.replace(".", "/") + ("/__init__.py" if path.stem == "__init__" else ".py")
    return name if path.as_posix().endswith(f"/{name}") else path.name


_read: dict[str, tuple[object, Source]] = {}


def _as_imported(path: str, own: dict[str, Any]) -> Source | None:
    """A file is read once for each import, as a sweep goes on with its old code after an edit."""
    this_import = own.get("__spec__") or own
    if path not in _read or _read[path][0] is not this_import:
        try:
            _read[path] = this_import, Source(os.path.abspath(path), Path(path).read_bytes())
        except OSError:  # as in a zip file
            return None
    return _read[path][1]


def _packages() -> Iterator[Package]:
    for site in dict.fromkeys(os.path.abspath(entry) for entry in sys.path):
        with suppress(OSError):
            yield from filter(None, (_package(site, entry) for entry in os.listdir(site)))


@cache
def _package(site: str, entry: str) -> Package | None:
    """By its folder's name, as importlib.metadata would take several times as long as all else."""
    if not (found := entry.endswith("-info") and _DISTRIBUTION.fullmatch(entry)):
        return None
    return Package(found[1].lower().replace("_", "-").replace(".", "-"), found[2], site, entry)


@cache
def _tops(package: Package) -> frozenset[str]:
    """The names under which it is imported, such as "PIL" for pillow."""
    own = package.name.replace("-", "_")
    if os.path.isdir(os.path.join(package.site, own)):
        return frozenset([own])
    for file in ("top_level.txt", "RECORD"):
        with suppress(OSError):
            text = Path(package.site, package.info, file).read_text("utf-8", "replace")
            return frozenset(re.findall(r"^(?!__)(\w+)(?:[/.]|$)", text, re.MULTILINE) or [own])
    return frozenset([own])


def _versions(packages: list[Package]) -> dict[str, str]:
    found = {each.name: each.version for each in reversed(packages)}  # the first is imported
    found |= {"python": platform.python_version(), "paceline": __version__}
    return dict(sorted(found.items()))
