"""A job: the samples of one step, or of one rank's or one microbatch's part of it."""

from typing import Any, NamedTuple


class BatchSpec(NamedTuple):
    """All that is needed to make a batch, small enough to send to a worker."""

    step: int
    epoch: int
    position: int  # of the first item, in the epoch's order
    edge: int  # the position at which the next epoch begins
    items: Any  # an array of indices or, from a stream, a list of the raw samples

    def part(self, start: int, stop: int) -> "BatchSpec":
        """Some of its items, at the positions that they had."""
        return BatchSpec(
            self.step, self.epoch, self.position + start, self.edge, self.items[start:stop]
        )

    def share(self, rank: int, world_size: int) -> "BatchSpec":
        """One rank's items. The first ranks get one more, and the last may get none."""
        size, extra = divmod(len(self.items), world_size)
        start = rank * size + min(rank, extra)
        return self.part(start, start + size + (rank < extra))

    def share_or_stand_in(self, rank: int, world_size: int) -> "BatchSpec":
        """One rank's items or, where it gets none, the first of all: it must still make a pass."""
        return self.share(rank, world_size) if rank < len(self.items) else self.part(0, 1)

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
            shown = ", ".join(map(str, self.items[:64])) + ", ..." * (len(self.items) > 64)
            held = f"indices [{shown}]"
        return f"step {self.step}, epoch {self.epoch}, {held}"
