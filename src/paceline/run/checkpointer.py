"""Between the live run and its checkpoints: saving, restoring and rewinding, on all ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from paceline.checkpoint.saving import Saver
from paceline.distributed.ranks import Ranks
from paceline.distributed.wrappers import settle_buckets
from paceline.run import rules
from paceline.run.reporting.metrics_writer import MetricsWriter
from paceline.run.run_folder import RunFolder
from paceline.run.run_state import RunState
from paceline.store import arrays, checkpoints
from paceline.store.checkpoints.index import Index, blank
from paceline.store.checkpoints.writer import CheckpointWriter, Name
from paceline.store.configs import Config
from paceline.store.files import retried
from paceline.store.steering import rewinding
from paceline.store.steering.held import Start


class Checkpointer:
    """`restore`, `save`, `destination` and `go_back` are collectives."""

    def __init__(
        self,
        current: RunState,
        files: RunFolder,
        metrics: MetricsWriter,
        ranks: Ranks,
        keep: int | None,
        say: Callable[[str], None],
    ) -> None:
        self._current, self._files, self._metrics = current, files, metrics
        self._ranks, self._keep, self._say = ranks, keep, say
        self._saver = Saver(files.folder, ranks)
        self._writer: CheckpointWriter | None = None  # on rank 0
        self._wanted: dict[Name, bool] = {}  # the names of the next save, and which are snapshots
        self.config: Config = {}  # for the followers
        self.started: int | None = None  # the newest step that is on disk, or on its way there
        self.can_save = True

    @property
    def saved(self) -> int | None:
        """The newest step that is safely on disk."""
        return self._saver.saved

    @property
    def serial(self) -> int:
        """Of the last save."""
        return self._writer.serial if self._writer else 0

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
        current, ranks = self._current, self._ranks
        current.load(start, ranks, reopen=reopen)
        settle_buckets(current.state)
        self._saver.saved = self.started = start.index["step"] if start.checkpoint else None
        self._wanted = {}
        ranks.first(lambda: self._begin(start))
        # A rule that remembers a best value without its snapshot might never take another.
        for name in ranks.first(lambda: rules.lacking_snapshots(current.rules, self._writer)):
            del current.rules[name]
            self._say(f"the snapshot of {name} is not in the folder; the next value is the best")

    def _begin(self, start: Start) -> None:
        """The state is loaded, so the run will go on, and may change its folder."""
        if (held := self._files.held) is not None:
            held.claim()
            serial = rewinding.last_serial(held.history)
            self._writer = retried(lambda: CheckpointWriter(held.folder, start.checkpoint, serial))
        self._metrics.begin(start.index)

    def want(self, name: Name = None, *, snapshot: bool = False) -> None:
        """Have the next `save` make the step's checkpoint or, with a name, that snapshot."""
        self._wanted[name] = snapshot or self._wanted.get(name, False)

    def save(self, then: Callable[[], None] = lambda: None) -> bool:
        """Start to save what is wanted, and say whether any was. `then` follows on disk."""
        current, files = self._current, self._files
        wanted, self._wanted = self._wanted, {}
        if not wanted or files.folder is None:
            return False
        with self.guarded():
            self._saver.join()
            index = {**blank(), **current.index(self._ranks), **self._ranks.first(self._prepare)}
            rules.check_finite(current.rules, current.next_step, are_finite=index["finite"])
            if index["finite"]:
                current.not_finite_since = None
            elif current.not_finite_since is None:
                current.not_finite_since = max(current.next_step - 1, 0)
            index |= {
                "not_finite_since": current.not_finite_since,
                "snapshot": wanted.get(None, False),
                "aliases": rules.aliases_in(current.rules),
            }

            def on_disk() -> None:
                then()
                files.followers.saved()

            self._saver.save(
                current.state,
                cast(Index, index),
                list(current.steering.changes),
                sorted(wanted, key=bool),  # the step's own first
                self._writer,
                self._keep,
                on_disk,
            )
            self.started = current.next_step
        return True

    def _prepare(self) -> dict[str, Any]:
        """No checkpoint may be ahead of its metrics."""
        files = self._files
        retried(files.check)
        assert files.held is not None and self._writer is not None
        files.note()
        if files.held.folder.arrays.exists():
            needed = arrays.names(list(self._current.steering.changes))
            with files.tolerating("the folder of arrays"):
                self._writer.prune_arrays({*needed, *files.held.arrays_needed()})
        return self._metrics.flush()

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
        if (folder := self._files.folder) is None:
            raise ValueError("a run without a folder has no checkpoint to rewind to")
        if self.started is None or (step is not None and step < self.started):
            self._saver.join()
            latest = self._current.next_step if step is None else step
            if not any(each.step <= latest for each in retried(lambda: checkpoints.listed(folder))):
                checkpoints.at_or_before(folder, latest)  # which says what there is

    def destination(self, latest: int) -> dict[str, Any]:
        """A rewind's fields for the newest valid checkpoint up to this step."""

        def find() -> dict[str, Any]:
            assert self._files.held is not None
            self._metrics.flush()  # they go with the rest
            return self._files.held.destination(latest)

        self.wait()
        return self._ranks.first(find)

    def go_back(self) -> None:
        """Carry out the rewind that the journal ends with."""
        current, held = self._current, self._files.held

        def set_aside() -> Start:
            assert held is not None
            held.finish_rewind()
            return held.start()

        with self.guarded():
            self.restore(self._ranks.first(set_aside))
            self._ranks.first(lambda: self._files.followers.begin(current.next_step, self.config))
            current.schedules.follow(current.feed.timeline, current.next_step)
