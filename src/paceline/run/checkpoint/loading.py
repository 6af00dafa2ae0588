"""`paceline.load`: a run's checkpoint into live objects, outside any run."""

from collections.abc import Mapping
from typing import Any

from paceline.run.checkpoint.saver import wait_for_saves
from paceline.run.checkpoint.state import check, read, restore
from paceline.store import aliases, checkpoints
from paceline.store.folder import Folder, PathLike
from paceline.timeline.checks import integer


def load(path: PathLike, state: Mapping[str, Any], at: int | str | None = None) -> int:
    """Load a run's newest checkpoint, or a step or a named snapshot, and return its step.

    Args:
        path: The run's folder. Nothing is written to it.
        state: The objects to load into, by their names in the run. Some may be left out.
        at: A step, or the name of a snapshot such as "best". By default, the newest.

    >>> with Run("runs/loaded", Plan(torch.arange(6), batch_size=2), {"seen": {}}) as run:
    ...     for step in run:
    ...         run.state["seen"]["last"] = step.index
    >>> seen = {}
    >>> load("runs/loaded", {"seen": seen}), seen
    (3, {'last': 2})
    """
    check(state)
    if not isinstance(at, str | None):
        at = integer("at", at, least=0)
    folder = Folder.at(path)
    folder.read_manifest()
    # A loop that goes back to its best snapshot must not get the one before, by being too quick.
    wait_for_saves(folder)
    for attempts_left in (2, 1, 0):
        saved = aliases.listed(folder)
        try:
            found = checkpoints.newest_valid(
                c for c in saved if at is None or at in (c.step, c.name)
            )
            entries = found and read(found[0].path, state)
            break
        except (FileNotFoundError, ValueError):
            # A live run may have pruned or replaced it meanwhile.
            if not attempts_left or saved == aliases.listed(folder):
                raise
    if found is None:
        held = ", ".join(repr(c.name or c.step) for c in saved) or "none"
        wanted = "checkpoint" if at is None else f"checkpoint or snapshot {at!r}"
        raise FileNotFoundError(f"{folder.path} has no {wanted} (it has: {held})")
    restore(state, entries or {}, found[1]["kept"])
    return found[0].step
