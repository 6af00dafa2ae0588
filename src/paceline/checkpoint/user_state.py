"""The user's `state` over the life of a run: what a checkpoint notes of it, and loading it."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from paceline.checkpoint import flags, gradients, in_place, parameter_order, rank_files, script
from paceline.checkpoint import state as states
from paceline.checkpoint.finite import not_finite
from paceline.checkpoint.layout import difference, layout
from paceline.distributed.ranks import Ranks
from paceline.distributed.wrappers import named_parameters_in, unwrapped
from paceline.store.checkpoints.index import Index, StateIndex
from paceline.store.files import retried
from paceline.timeline.not_exact import Warnings

_REBUILD = "Run(rebuild=fn), where fn(step) makes the state as it is after so many steps"


class UserState:
    """Remembers how the script made the state, to tell that from what the loop has changed."""

    def __init__(self, state: dict[str, Any], rebuild: Callable[[int], object] | None) -> None:
        self.state, self._rebuild = state, rebuild
        self._script = script.hyperparameters(state)
        self._originals = in_place.contents(state)
        self._warnings = Warnings()
        self._gradients = gradients.Gradients(state)
        self._left: tuple[int, dict[str, bool]] | None = None

    def enter(self, *, saves: bool) -> None:
        """Called on every rank as the run is entered, before anything is written or loaded."""
        if saves:
            states.encode(self.state)
        self._entries = set(self.state)
        self._flags = flags.Flags(self.state)
        self._layout = layout(self.state) if saves else None
        self._not_finite = not_finite(self.state)  # on purpose, as a CRF's forbidden transitions

    def finish_step(self) -> None:
        self._gradients.finish_step()

    def is_finite(self) -> bool:
        """Whether training has made none of this rank's weights NaN or infinite."""
        return not_finite(self.state) <= self._not_finite

    def loop_left(self, step: int) -> None:
        """What the script switches from here on, as by `model.eval()` for a test, is not saved."""
        self._left = step, self._flags.changes()

    def index(self, step: int, ranks: Ranks) -> dict[str, Any]:
        """Its part of checkpoint.json: rank 0's, and what differs on other ranks. A collective."""
        own = dict(self._own_index(step))
        first = ranks.first(lambda: own)
        alike: dict[str, list[int]] = {}
        differing = json.dumps({key: value for key, value in own.items() if value != first[key]})
        texts, finite = zip(*ranks.gather((differing, self.is_finite())), strict=True)
        for rank, text in enumerate(texts):
            alike.setdefault(text, []).append(rank)
        others = [
            {"ranks": each, "index": json.loads(text)} for text, each in alike.items() if each[0]
        ]
        return first | {"by_rank": others, "finite": all(finite)}

    def _own_index(self, step: int) -> StateIndex:
        change = None if self._layout is None else difference(self._layout, layout(self.state))
        if change and self._rebuild is None:
            self._warnings.once(
                "rebuild",
                f"by step {step} the loop has changed the state ({change}), so its checkpoints "
                f"will not fit the objects that the script makes; to resume, pass {_REBUILD}",
            )
        return {
            "entries": list(self.state),
            "kept": in_place.kept(self.state, self._originals),
            "script": self._script,
            "classes": script.classes(self.state),
            "parameters": parameter_order.names_in(self.state),
            "changed": change,
            "flags": self._left[1]
            if self._left and self._left[0] == step
            else self._flags.changes(),
            "gradients": self._gradients.present(),
            "accumulated": self._gradients.accumulated(),
        }

    def load(self, path: Path, index: Index, ranks: Ranks, *, reopen: bool, new_plan: bool) -> None:
        """Load a checkpoint into the live objects, which may be ahead of it."""
        source = rank_files.source(index, ranks)
        first, index = index, rank_files.index_of(index, source)
        for name in self.state.keys() - self._entries - set(index["entries"]):
            del self.state[name]  # the loop has added it since
        if self._rebuild is not None:
            self._rebuild(index["step"])
        try:
            resized = self._load_entries(path, index, source, reopen=reopen, new_plan=new_plan)
        except (KeyError, RuntimeError, ValueError) as error:
            if change := index["changed"]:
                remedy = f"rebuild({index['step']}) must do the same"
                remedy = remedy if self._rebuild else f"pass {_REBUILD}"
                hint = f"the loop had changed the state ({change}), so {remedy}"
                error.args = (f"{' '.join(map(str, error.args)).rstrip('. ')}; {hint}",)
            raise
        self._flags.restore(index["flags"])
        self._gradients.restore(index["gradients"], self._saved_gradients(path, index, source))
        if ranks.rank == 0 or (ranks.replica == 0 and index["script"] != first["script"]):
            loaded = script.hyperparameters(self.state)
            script.warn_of_edits(self._script, index["script"], loaded, path.parent.parent)
        # A scheduler that was made anew has the script's arguments from now on.
        anew = {k: v for k, v in self._script.items() if k.partition(".")[0] in resized}
        self._script = self._script | index["script"] | anew
        self._left = None

    def _saved_gradients(self, path: Path, index: Index, source: int) -> Any:
        if not index["accumulated"]:
            return {}
        like = {gradients.ENTRY: named_parameters_in(self.state)}  # each is sharded as these are
        saved = retried(lambda: states.decode(rank_files.read(path, source, like), path, like))
        return saved[gradients.ENTRY]

    def _load_entries(
        self, path: Path, index: Index, source: int, *, reopen: bool, new_plan: bool
    ) -> list[str]:
        if absent := [name for name in index["entries"] if name not in self.state]:
            raise KeyError(
                f"{path} holds {absent[0]!r}, which the state lacks; "
                "put it in the state before entering the run, or add it in rebuild"
            )
        state = self.state
        if new := [name for name in state if name not in index["entries"]]:
            raise KeyError(f"state has {new[0]!r}, but {path} holds only {index['entries']}")
        saved = retried(lambda: states.decode(states.read(path, index, state, source), path, state))
        first = index["script"] if new_plan else None
        resized = script.resized(self.state, saved, first) if reopen else []
        others = {name: value for name, value in self.state.items() if name not in resized}
        script.check_classes(others, saved, index["classes"])
        with ExitStack() as stack:
            for name in resized:
                stack.enter_context(script.caught_up(unwrapped(self.state[name]), saved[name]))
            states.restore(others, saved, self._originals, index["kept"])
        return resized
