"""Short messages from every rank to every rank, sent at one time and read at another."""

import pickle
from typing import Any, NamedTuple

import torch

from paceline.distributed.ranks import Ranks, Table


class Message(NamedTuple):
    urgent: bool  # whether a request waits
    seconds: float  # of training; rank 0's count


class Exchange:
    """`send` and `receive` are collectives, in turns. Only the `receivers` get attachments."""

    def __init__(self, ranks: Ranks, receivers: range) -> None:
        self._ranks, self._receivers = ranks, receivers
        self._table: Table | None = None  # that has not been read
        self._attached: bytes | None = None
        self._sending: list[Any] = []  # the last attachment
        self._sent: list[Any] = []  # and the one before

    def send(self, message: Message, attachment: Any) -> None:
        """Every rank must have an attachment, or every rank None."""
        ranks = self._ranks
        _wait(self._sent)
        self._sent, self._sending = self._sending, []
        self._attached = None if attachment is None else pickle.dumps(attachment)
        self._table = ranks.post(*message, len(self._attached or b""))
        if self._attached is not None:
            data = torch.frombuffer(bytearray(self._attached), dtype=torch.uint8)
            self._sending = [ranks.isend(data, to) for to in self._receivers if to != ranks.rank]

    def receive(self) -> tuple[list[Message], list[Any]]:
        """The messages that have not been read, if any, and their attachments, by rank."""
        if self._table is None:
            return [], []
        rows, self._table = self._table.wait(), None
        messages = [Message(bool(urgent), seconds) for urgent, seconds, _ in rows]
        own, ranks = self._attached, self._ranks
        if own is None or ranks.rank not in self._receivers:
            return messages, []
        found = [bytearray(own if n == ranks.rank else int(row[-1])) for n, row in enumerate(rows)]
        _wait(
            [
                ranks.irecv(torch.frombuffer(data, dtype=torch.uint8), rank)
                for rank, data in enumerate(found)
                if rank != ranks.rank
            ]
        )
        return messages, [pickle.loads(data) for data in found]

    def settle(self) -> None:
        """Wait until this rank's attachments have arrived."""
        _wait(self._sent + self._sending)
        self._sent, self._sending = [], []

    def close(self) -> None:
        """Let go of the process group, so that its connections end with the run."""
        self._table, self._sent, self._sending = None, [], []


def _wait(transfers: list[Any]) -> None:
    for transfer in transfers:
        transfer.wait()
