"""The user's `state` over the life of a run: what a checkpoint notes of it, and loading it."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from paceline.run.checkpoint import script
from paceline.run.checkpoint import state as states
from paceline.run.checkpoint.dicts import Originals
from paceline.run.distributed.ranks import Ranks


class UserState:
    """Remembers how the script made the state, to tell that from what the loop has changed."""

    def __init__(self, state: dict[str, Any], rebuild: Callable[[int], object] | None) -> None:
        self.state, self._rebuild = state, rebuild
        self._script = script.hyperparameters(state)
        self._originals = Originals(state)

    def enter(self, *, saves: bool) -> None:
        """Called on every rank as the run is entered, before anything is written or loaded."""

    def index(self, step: int) -> dict[str, Any]:
        """Its part of checkpoint.json."""
        kept = self._originals.kept(self.state)
        return {"entries": list(self.state), "kept": kept, "script": self._script}

    def load(self, path: Path, index: dict[str, Any], ranks: Ranks, *, reopen: bool) -> None:
        """Load a checkpoint into the live objects."""
        if absent := [name for name in index["entries"] if name not in self.state]:
            raise KeyError(
                f"{path} holds {absent[0]!r}, which the state lacks; "
                "put it in the state before entering the run"
            )
        same_ranks = index["ranks"] == ranks.size
        if not same_ranks and any(name.startswith("rank-") for name in index["files"]):
            warnings.warn(
                f"the state differed among the {index['ranks']} ranks that saved it; "
                "every rank now goes on with that of rank 0",
                stacklevel=1,
            )
        saved = states.read(path, self.state, rank=ranks.rank if same_ranks else 0)
        resized = script.resized(self.state, saved) if reopen else []
        with ExitStack() as stack:
            for name in resized:
                stack.enter_context(script.caught_up(self.state[name], saved[name]))
            others = {name: value for name, value in self.state.items() if name not in resized}
            states.restore(others, saved, index["kept"])
        if ranks.rank == 0:
            loaded = script.hyperparameters(self.state)
            script.warn_of_edits(self._script, index["script"], loaded, path.parent.parent)
        self._script = index["script"]
