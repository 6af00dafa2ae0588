"""Names such as "best" and "best-2", for snapshots that are stored under other names.

`KeepBest(k=3)` saves into three slots, which are snapshots like any other. A new best value fills
one slot and moves no file. Which slot has which rank is in the index of that same save, so a kill,
a rewind, a fork or a mirror can never part the ranking from the weights.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from paceline.store import checkpoints
from paceline.store.checkpoints import Checkpoint
from paceline.store.folder import Folder


def slot(name: str, number: int) -> str:
    return f"{name}.slot-{number}"


def listed(folder: Folder) -> list[Checkpoint]:
    """As `checkpoints.listed`, but under the names that users know."""
    saved = checkpoints.listed(folder)
    alias_of = in_force(saved)
    kept = (each for each in saved if each.name not in alias_of.values())
    return checkpoints.newest_first(
        replace(each, name=alias_of.get(each.name or "", each.name)) for each in kept
    )


def in_force(saved: list[Checkpoint]) -> dict[str, str]:
    """The alias of each slot. A snapshot that has since been taken under that name keeps it."""
    named = {each.name: each for each in saved}
    for newest in saved:
        try:
            aliases = checkpoints.read_index(newest.path)["aliases"]
        except ValueError:
            continue
        return {
            name: alias
            for alias, (name, step) in aliases.items()
            if name in named
            and named[name].step == step
            and named.get(alias, named[name]).order <= named[name].order
        }
    return {}


def link(folder: Folder) -> None:
    """Let snapshots/best lead to its slot, for other programs. paceline never follows the links."""
    wanted = {alias: name for name, alias in in_force(checkpoints.listed(folder)).items()}
    with suppress(OSError):  # some file systems have no links
        for path in filter(checkpoints.is_alias, list(folder.snapshots.iterdir())):
            if os.readlink(path) != wanted.get(path.name):
                path.unlink()
        for alias, name in wanted.items():
            if not os.path.lexists(path := folder.snapshots / Path(alias).name):
                path.symlink_to(name, target_is_directory=True)
