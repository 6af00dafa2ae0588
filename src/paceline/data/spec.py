"""A batch spec: the samples of one step, or of one rank's or one microbatch's part of it."""

from typing import Any, NamedTuple

import numpy as np


class BatchSpec(NamedTuple):
    """All that is needed to make a batch, small enough to send to a worker."""

    step: int
    epoch: int
    position: int  # of the first item, in the epoch's order
    edge: int  # the position at which the next epoch begins
    # An array of indices or, from a stream, a list of the raw samples. For a Zip, each item is a
    # row: an index of the first source, and then those of the others that go with it.
    items: Any

    @property
    def indices(self) -> Any:
        """A copy of its dataset indices, or None if it comes from a stream."""
        if isinstance(self.items, list):
            return None
        return (self.items if self.items.ndim == 1 else self.items[:, 0]).copy()

    def part(self, start: int, stop: int) -> "BatchSpec":
        """Some of its items, at the positions that they had."""
        items = self.items[start:stop]
        return BatchSpec(self.step, self.epoch, self.position + start, self.edge, items)

    def joined(self, *following: "BatchSpec") -> "BatchSpec":
        """With the specs that follow it. Every sample keeps its position and its augmentation."""
        parts = [spec.items for spec in (self, *following)]
        if isinstance(self.items, list):
            return self._replace(items=[item for part in parts for item in part])
        return self._replace(items=np.concatenate(parts))

    def for_rank(self, rank: int, world_size: int, microbatch_size: int | None = None) -> "Slice":
        """One rank's items. The first ranks get one more, and the last may get none."""
        size, extra = divmod(len(self.items), world_size)
        start, samples = rank * size + min(rank, extra), size + (rank < extra)
        own = self.part(start, start + samples) if samples else self.part(0, 1)
        most = microbatch_size or len(own.items)
        return Slice(
            self, own, samples, [own.part(at, at + most) for at in range(0, len(own.items), most)]
        )

    def pieces(self) -> list[tuple[int, int, Any]]:
        """(epoch, position, items) for each epoch that it draws on: two, if it spans an end."""
        if self.position + len(self.items) <= self.edge:
            return [(self.epoch, self.position, self.items)]
        own = max(self.edge - self.position, 0)
        pieces = [
            (self.epoch, self.position, self.items[:own]),
            (self.epoch + 1, self.position + own - self.edge, self.items[own:]),
        ]
        return [piece for piece in pieces if len(piece[2])]

    def __str__(self) -> str:
        if isinstance(self.items, list):
            held = f"stream positions {self.position} to {self.position + len(self.items) - 1}"
        else:
            shown = ", ".join(map(str, self.indices[:64])) + ", ..." * (len(self.items) > 64)
            held = f"indices [{shown}]"
        return f"step {self.step}, epoch {self.epoch}, {held}"


class Slice(NamedTuple):
    """One rank's part of a global batch."""

    global_batch: BatchSpec
    own: BatchSpec  # a rank with no samples gets the first of all, as it must still make a pass
    samples: int  # 0 in that case
    microbatches: list[BatchSpec]
