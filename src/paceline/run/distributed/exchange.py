"""What ranks tell each other after every step, without waiting for one another.

Each rank sends a short message when it finishes a step, and reads all of them when it finishes the
next, by which time they have arrived. So all decide alike after which step they meet, to save or
to carry out requests. Only a meeting makes a rank wait.
"""

import pickle
from typing import Any, NamedTuple

import torch

from paceline.run.distributed.ranks import Ranks, Table


class Message(NamedTuple):
    asked: bool  # whether this rank's loop has made a request in the step
    urgent: bool  # whether a signal or a command waits
    seconds: float  # of training; rank 0's count


class Exchange:
    """`send` and `settle` are collectives. An attachment goes to the `receivers` only."""

    def __init__(self, ranks: Ranks, receivers: range) -> None:
        self._ranks, self._receivers = ranks, receivers
        self._table: Table | None = None  # of the last step
        self._is_settled = True
        self._attached: bytes | None = None
        self._sending: list[Any] = []  # attachments of the last step
        self._sent: list[Any] = []  # and of the one before

    def send(self, message: Message, attachment: Any) -> None:
        """Every rank must have an attachment, or every rank None."""
        ranks = self._ranks
        _wait(self._sent)
        self._sent, self._sending = self._sending, []
        self._attached = None if attachment is None else pickle.dumps(attachment)
        self._table = ranks.post(*message, len(self._attached or b""))
        self._is_settled = False
        if self._attached is not None:
            data = torch.frombuffer(bytearray(self._attached), dtype=torch.uint8)
            self._sending = [ranks.isend(data, to) for to in self._receivers if to != ranks.rank]

    def messages(self) -> list[Message]:
        """Every rank's last. What they asked for is left out once a meeting has seen to it."""
        rows, is_new = self._table.wait() if self._table else [], not self._is_settled
        return [Message(is_new and bool(a), is_new and bool(u), s) for a, u, s, _ in rows]

    def attachments(self) -> list[Any]:
        """Those of the last messages, by rank, and only once. Call it before the next `send`."""
        own, self._attached, ranks = self._attached, None, self._ranks
        if own is None or self._table is None or ranks.rank not in self._receivers:
            return []
        sizes = [int(row[-1]) for row in self._table.wait()]
        found = [bytearray(own if rank == ranks.rank else n) for rank, n in enumerate(sizes)]
        _wait(
            [
                ranks.irecv(torch.frombuffer(data, dtype=torch.uint8), rank)
                for rank, data in enumerate(found)
                if rank != ranks.rank
            ]
        )
        return [pickle.loads(data) for data in found]

    def settle(self) -> list[Any]:
        """The ranks meet. Return the attachments that were still on their way."""
        found = self.attachments()
        self.messages()
        _wait(self._sent + self._sending)
        self._sent, self._sending, self._is_settled = [], [], True
        return found

    def close(self) -> None:
        """Let go of the process group, so that its connections end with the run."""
        self._table, self._sent, self._sending = None, [], []


def _wait(transfers: list[Any]) -> None:
    for transfer in transfers:
        transfer.wait()
