"""What a process is made of: its command, the user's files, the commit and the packages."""

import os
import platform
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from paceline.store.secrets import masked
from paceline.store.version import __version__

_GIT_TIMEOUT = 2.0  # seconds
_DISTRIBUTION = re.compile(r"([^-]+)-([^-]+)(?:-py.*)?\.(?:dist|egg)-info")
_INSTALLED = tuple(
    os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "platstdlib", "scripts")
)


class Source(NamedTuple):
    """One of the user's own files."""

    path: str
    content: bytes


class Package(NamedTuple):
    """An installed distribution."""

    name: str
    version: str
    info: Path  # its .dist-info folder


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
    modules = _modules()
    return _versions([each for each in _packages() if not modules.keys().isdisjoint(_tops(each))])


def sources() -> tuple[str | None, dict[str, Source]]:
    """The script's name, and every imported file that is not installed.

    A file is named as it is imported, such as "models/unet.py", wherever the project lies.
    """
    modules = {name: own for name, own in _modules().items() if own.get("__file__")}
    # What a library generates, such as compiled kernels, lies elsewhere but bears its name.
    tops = {name: own["__file__"] for name, own in modules.items() if "." not in name}
    theirs = {"paceline", *(top for top, path in tops.items() if _is_installed(str(path)))}
    for package in _packages():  # as by pip install --target
        beside = str(package.info.parent)
        theirs.update(top for top in _tops(package) if str(tops.get(top)).startswith(beside))
    script, found = None, dict[str, Source]()
    for module, own in modules.items():
        name, path = getattr(own.get("__spec__"), "name", module), str(own["__file__"])
        if name.partition(".")[0] in theirs or not path.endswith(".py") or _is_installed(path):
            continue
        if (source := _as_imported(path, own)) is not None:
            file = _file_name(name, Path(source.path))
            if found.setdefault(file, source).path != source.path:
                found[file := f"{Path(source.path).parent.name}/{file}"] = source
            script = file if module == "__main__" else script
    return script, dict(sorted(found.items()))


def _modules() -> dict[str, dict[str, Any]]:
    """Each module's globals. Asking a lazy module itself would import it."""
    return {
        name: object.__getattribute__(module, "__dict__")
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), type(sys))
    }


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
    """By their folders' names. importlib.metadata would take several times a start's budget."""
    for folder in dict.fromkeys(os.path.abspath(entry) for entry in sys.path):
        with suppress(OSError):
            for found in filter(None, map(_DISTRIBUTION.fullmatch, os.listdir(folder))):
                name = re.sub(r"[_.]+", "-", found[1]).lower()
                yield Package(name, found[2], Path(folder, found[0]))


@cache
def _tops(package: Package) -> frozenset[str]:
    """The names under which it is imported, such as "PIL" for pillow."""
    own = package.name.replace("-", "_")
    if (package.info.parent / own).is_dir():
        return frozenset([own])
    for file in ("top_level.txt", "RECORD"):
        with suppress(OSError):
            text = (package.info / file).read_text("utf-8", "replace")
            return frozenset(re.findall(r"^(?!__)(\w+)(?:[/.]|$)", text, re.MULTILINE) or [own])
    return frozenset([own])


def _versions(packages: list[Package]) -> dict[str, str]:
    found = {each.name: each.version for each in reversed(packages)}  # the first is imported
    found |= {"python": platform.python_version(), "paceline": __version__}
    return dict(sorted(found.items()))
