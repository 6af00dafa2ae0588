"""Between the live run and its checkpoints: saving, restoring and rewinding, on all ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from paceline.checkpoint.saver import Saver
from paceline.distributed.ranks import Ranks
from paceline.distributed.wrappers import settle_buckets
from paceline.run import rules
from paceline.run.reporting.writer import FolderWriter
from paceline.run.run_state import RunState, Start
from paceline.store import checkpoints, journal
from paceline.store.checkpoints.writer import Name
from paceline.store.files import retried
from paceline.timeline.fingerprint import difference


class Checkpointer:
    """`restore`, `adopt`, `save`, `check_can_rewind` and `rewind` are collectives."""

    def __init__(
        self,
        current: RunState,
        writer: FolderWriter,
        ranks: Ranks,
        keep: int | None,
        say: Callable[[str], None],
    ) -> None:
        self._current, self._writer, self._ranks, self._say = current, writer, ranks, say
        self._saver = Saver(writer, ranks, keep)
        self.started: int | None = None  # the newest step that is on disk, or on its way there
        self.can_save = True

    @property
    def saved(self) -> int | None:
        """The newest step that is safely on disk."""
        return self._saver.saved

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """After an error in the block the state is in doubt, or the disk, so nothing is saved."""
        try:
            yield
        except BaseException:
            self.can_save = False
            raise

    def restore(self, start: Start, *, reopen: bool = False) -> None:
        """Put the user's state, the run's own and the metrics at a checkpoint."""
        current, writer, ranks = self._current, self._writer, self._ranks
        current.load(start, ranks, reopen=reopen)
        settle_buckets(current.state)
        self._saver.saved = self.started = start.index.get("step")
        ranks.first(lambda: writer.begin(start))
        # A rule that remembers a best value without its snapshot might never take another.
        for name in ranks.first(lambda: rules.lacking_snapshots(current.rules, writer.checkpoints)):
            del current.rules[name]
            self._say(f"the snapshot of {name} is not in the folder; the next value is the best")

    def adopt(self, manifest: dict[str, Any]) -> None:
        """Go on under the script's new plan. A checkpoint with the new schedule comes first."""
        writer, step = self._writer, self._current.next_step
        if self.started is not None:
            self.save([], checkpoint=True)
            self.wait()

        def note() -> None:
            writer.flush()
            assert writer.checkpoints is not None
            before, serial = writer.manifest("plan", "epochs"), writer.checkpoints.serial
            change = difference(before["plan"], manifest["plan"])
            writer.commit(
                journal.entry(step, "reopen", change=change, serial=serial, before=before)
            )
            newest = max(manifest["format"], *writer.manifest("format").values())
            writer.amend_manifest(**manifest | {"format": newest})

        self._ranks.first(note)

    def save(
        self, names: list[Name], *, checkpoint: bool, then: Callable[[], None] = lambda: None
    ) -> None:
        """Start to save the step's `checkpoint` and these snapshots. `then` follows on disk."""
        current = self._current
        if (checkpoint or names) and self._writer.folder is not None:
            with self.guarded():
                rules.check_weights(current.rules, current.state, self._ranks, current.next_step)
                index = current.index(self._ranks) | {"snapshot": None in names}
                if aliases := rules.aliases_in(current.rules):
                    index["aliases"] = aliases
                targets = list(dict.fromkeys([None] * checkpoint + names))
                self._saver.save(current.state, index, current.plans.changes, targets, then)
                self.started = current.next_step

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        with self.guarded():
            self._saver.check()

    def wait(self) -> None:
        self._saver.join()
        self.check()

    def close(self) -> None:
        self._saver.close()

    def check_has(self, step: int | None) -> None:
        """Refuse a rewind, on this rank alone, if there is no checkpoint at or before the step."""
        if (folder := self._writer.folder) is None:
            raise ValueError("a run without a folder has no checkpoint to rewind to")
        if self.started is None or (step is not None and step < self.started):
            self._saver.join()
            latest = self._current.next_step if step is None else step
            if not any(each.step <= latest for each in retried(lambda: checkpoints.listed(folder))):
                checkpoints.at_or_before(folder, latest)  # which says what there is

    def check_can_rewind(self, latest: int) -> None:
        """Refuse it unless such a checkpoint is there, and valid."""
        folder = self._writer.folder
        assert folder is not None
        self.wait()
        self._ranks.first(lambda: retried(lambda: checkpoints.at_or_before(folder, latest)))

    def rewind(self, latest: int, details: dict[str, Any]) -> None:
        """Go to the newest checkpoint up to this step. `details` go into the journal."""
        current, step = self._current, self._current.next_step
        self.wait()
        self.restore(self._ranks.first(lambda: self._writer.rewind(step, latest, **details)))
        current.schedules.follow(current.feed.timeline, current.next_step)
        self._say(f"rewound from step {step} to step {current.next_step}")
