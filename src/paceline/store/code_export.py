"""A run's code as it was, in a folder from which it can be run again."""

import shlex
import shutil
from pathlib import Path, PurePath

from paceline.store import provenance, sources
from paceline.store.checkpoints import aliases
from paceline.store.folder import Folder
from paceline.store.provenance import Record


def export_code(folder: Folder, target: Path, at: int | str | None = None) -> list[str]:
    """Write the sources, requirements.txt and command.txt. Return what the user should know.

    Args:
        at: The step whose code is wanted, or the name of a snapshot. By default, the last start's.
    """
    folder.read_manifest()
    records = provenance.read(folder)
    record = provenance.at(records, _last_step_in(folder, at) if isinstance(at, str) else at)
    if record is None:
        raise ValueError(f"{folder.path} has no record of its code, which a run makes as it starts")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{target} is not empty; choose a new folder")
    if outside := [n for n in record["sources"] if PurePath(n).anchor or ".." in PurePath(n).parts]:
        raise ValueError(f"{folder.provenance} is corrupt: it lists {outside[0]!r}")
    target.mkdir(parents=True, exist_ok=True)
    notes, texts = [], sources.read(folder)
    for name, checksum in record["sources"].items():
        if checksum not in texts:
            notes.append(f"{name} is missing: it was too large to keep, or this folder is a copy")
            continue
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(content := sources.as_bytes(texts[checksum]))
        if sources.checksum(content) != checksum:
            notes.append(f"{name} has *** where it may have held a secret")
    if folder.config.is_file():
        shutil.copyfile(folder.config, target / folder.config.name)
    (target / "requirements.txt").write_text(_requirements(record), "utf-8")
    (target / "command.txt").write_text(_command(record), "utf-8", "surrogateescape")
    others = sorted({each["step"] for each in records if each["sources"] != record["sources"]})
    if others and at is None:
        notes.append(f"the run had other code from step {others[0]}; --at {others[0]} gives that")
    return notes


def _last_step_in(folder: Folder, snapshot: str) -> int:
    for each in aliases.listed(folder):
        if each.name == snapshot:
            return max(each.step - 1, 0)
    raise FileNotFoundError(f"{folder.path} has no snapshot {snapshot!r}")


def _requirements(record: Record) -> str:
    versions = dict(record["packages"])
    # The name paceline on PyPI is not this project, so pip must not look for it.
    lines = [f"# Python {versions.pop('python')}, with paceline {versions.pop('paceline')}"]
    return "\n".join([*lines, *(f"{name}=={version}" for name, version in versions.items()), ""])


def _command(record: Record) -> str:
    lines = [f"# in {record['folder']}"]
    if git := record["git"]:
        lines.append(f"# at commit {git['commit']}" + ", with changes" * (not git["clean"]))
    if (ranks := record["hardware"]["ranks"]) > 1:
        lines.append(f"# as the first of {ranks} ranks")
    return "\n".join([*lines, shlex.join(record["command"]), ""])
