"""Checks that the data will repeat, and that the run does not ignore a change made to it."""

import zlib
from collections.abc import Iterable
from typing import Any

from torch import nn

from paceline.data.digest import digest
from paceline.data.plan.feed import Feed
from paceline.distributed.batches import RankBatch, RankBatcher
from paceline.run.run_folder import RunFolder
from paceline.store.files import read_json, write_json
from paceline.timeline.not_exact import Warnings

_MOST_DIGESTS = 100


class DataChecks:
    """Each warns at most once."""

    def __init__(self, batcher: RankBatcher, files: RunFolder) -> None:
        self._batcher, self._files = batcher, files
        self._warnings = Warnings()
        self._compared: int | None = None  # after which load

    def at_epoch_start(self, feed: Feed, step: int) -> None:
        """Whether the loop has changed something that the plan, or the workers, cannot see."""
        epoch, index = feed.timeline.locate(step)  # it is not 0 after a resume in mid-epoch
        feed.reader.check_length(epoch)
        if not index and "plan" not in self._warnings and (setting := feed.outdated(epoch)):
            self._warnings.once(
                "plan",
                f"at step {step}, {setting} for epoch {epoch} is not what it was when the plan was "
                "made, and a plan never asks again; to change it while training, call "
                "run.replan(batch_size=...) or run.replan(sampler=Weighted(weights))",
            )
        if change := self._batcher.pool.change_in(feed.reader):
            self._warnings.once(
                "data",
                f"{change} was changed before step {step}, and the workers have had it only from "
                "that epoch's start, so the batches until then depended on their number; call "
                "run.reload_data() right after changing it",
            )

    def after_checkpoint(self, batch: RankBatch, load: int | None) -> None:
        """Note the digest of the batch that follows a checkpoint. After a `load`, compare it."""
        ranks, spec, folder = self._batcher.ranks, batch.spec, self._files.folder
        is_first, self._compared = load not in (None, self._compared), load or self._compared
        # Only batches that were planned, sliced and collated alike can be compared.
        indices = None if spec.indices is None else spec.items  # of all of a Zip's sources
        planned = spec.epoch, spec.position, len(spec.items), indices, len(batch.microbatches)
        own = digest(planned), digest([part for part, _ in batch.microbatches])
        plans, contents = (
            zlib.crc32(repr(c).encode()) for c in zip(*ranks.gather(own), strict=True)
        )
        if folder is None or not self._files.is_writable:
            return
        name, before = f"{spec.step}:{self._batcher.microbatch_size}:{plans}", contents
        with self._files.tolerating("digests.json"):
            digests = read_json(folder.digests)
            before = digests.pop(name, contents)
            write_json(folder.digests, dict([*digests.items(), (name, contents)][-_MOST_DIGESTS:]))
        if is_first and before != contents:
            self._warnings.once(
                "digest",
                f"the batch of step {spec.step} is not the one that it was before the run stopped, "
                "so this resume is not exact: the data or a transform has changed, or draws on "
                "randomness that paceline does not seed, as a stream that shuffles by the clock "
                "does (use Stream(shuffle=) instead); `paceline verify` finds the cause",
            )


def check_stream_is_not_in(state: dict[str, Any], feed: Feed) -> None:
    """A stream that a checkpoint moved forward would be moved forward again by the plan."""
    for name, value in state.items():
        can_seek = hasattr(value, "load_state_dict") and not isinstance(value, nn.Module)
        if can_seek and isinstance(value, Iterable) and feed.iterates(value):
            raise ValueError(
                f"state[{name!r}] is the plan's own stream, so a resume would skip its samples "
                "twice; take it out of the state, as the plan finds its place by itself"
            )
