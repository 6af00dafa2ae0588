"""`Saver` for a caller that holds a FolderWriter."""

from typing import Any

from paceline.checkpoint import saving
from paceline.checkpoint.saving import wait_for_saves as wait_for_saves
from paceline.store import arrays
from paceline.store.checkpoints.index import blank


class Saver(saving.Saver):
    def __init__(self, writer: Any, ranks: Any, keep: int | None) -> None:
        super().__init__(writer.folder, ranks)
        self._writer, self._keep = writer, keep

    def save(self, state: Any, index: Any, changes: Any, names: Any, then: Any) -> None:  # type: ignore[override]
        writer = self._writer
        self.join()
        if self._ranks.rank == 0:
            index = index | writer.flush()
            with writer.tolerating("the folder of arrays"):
                writer.checkpoints.prune_arrays([*arrays.names(changes), *writer.journal_arrays])

        def after() -> None:
            then()
            writer.wake_mirror()

        super().save(state, blank() | index, changes, names, writer.checkpoints, self._keep, after)
