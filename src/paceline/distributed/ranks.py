"""How the ranks of a run agree. With one rank, every answer is its own.

Each method is a collective: unless every rank calls it, at the same point, they wait for ever.
"""

import os
import pickle
import re
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from paceline.distributed.data_group import (
    check_fits,
    check_same_part,
    coordinates,
    forms_of,
    members_of,
)
from paceline.distributed.wrappers import keep_generators_apart
from paceline.torch_private import chosen_timeout, default_store

T = TypeVar("T")

_SLOT = 512  # bytes: a value that fits reaches every rank in one all-gather, and any other in two


class Ranks:
    """The processes of torch.distributed's default group, if it has been set up."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self._group: Any = None
        self._groups: list[Any] = []
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            # A group of its own, on the CPU, so that agreeing never waits for a device.
            self._group = self.new_group()
        self._place([None] * self.size)

    def arrange(self, data_group: Any, state: Mapping[str, Any]) -> None:
        """Divide the ranks into replicas, as `data_group` says and if the model allows it."""
        self._place(self.agree(lambda: members_of(data_group)))
        if self.size > 1:
            is_given = data_group is not None
            self.agree(partial(check_fits, state, self.replica_of, is_given=is_given))
            forms = self.agree(partial(forms_of, state, is_given=is_given))
            check_same_part(forms, self.part_of, is_given=is_given)
            keep_generators_apart(state)

    def _place(self, members: list[list[int] | None]) -> None:
        # A replica is the ranks that share one copy of the model, and so one slice of each batch.
        by_rank = coordinates(members)
        self.replica_of, self.part_of = [r for r, _ in by_rank], [part for _, part in by_rank]
        self.replica, self.replicas = self.replica_of[self.rank], max(self.replica_of) + 1

    def new_group(self) -> Any:
        """A gloo group of all ranks, with the timeout of `init_process_group`, until `close`."""
        # Without one of the user's, gloo's 30 minutes hold: NCCL's 10 could cut off a slow save.
        try:
            self._groups.append(group := dist.new_group(backend="gloo", timeout=chosen_timeout()))
        except RuntimeError as error:
            raise RuntimeError(
                f"the ranks could not connect with gloo, over which a run's ranks agree ({error}); "
                "gloo takes the address of each machine's hostname, which may be a loopback one: "
                "set GLOO_SOCKET_IFNAME to the interface that joins the machines, such as eth0"
            ) from error
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            _forget_addresses(group)
        return group

    def close(self) -> None:
        """Leave the groups. A rank that still waits in one gets an error, and so ends too."""
        self._group = None
        while self._groups and dist.is_initialized():
            dist.destroy_process_group(self._groups.pop())

    def gather(self, value: T) -> list[T]:
        """Any value from every rank."""
        if self.size == 1:
            return [value]
        data = pickle.dumps(value)
        slot = (len(data).to_bytes(8) + data[: _SLOT - 8]).ljust(_SLOT)
        slots = self._all_gather(slot, [_SLOT] * self.size)
        sizes = [int.from_bytes(each[:8]) for each in slots]
        if max(sizes) <= _SLOT - 8:
            return [pickle.loads(each[8:]) for each in slots]
        return [pickle.loads(each) for each in self._all_gather(data, sizes)]

    def _all_gather(self, own: bytes, sizes: list[int]) -> list[memoryview]:
        """Bruck's algorithm: in each round a rank passes on all that it has, and gets as much.

        So 1,024 ranks need 10 rounds, where gloo's own all-gather needs one for each rank.
        """
        rank, size, group = self.rank, self.size, self._open()
        ends = [0, *accumulate(sizes[rank:] + sizes[:rank])]  # its own bytes come first
        memory = memoryview(bytearray(ends[-1]))
        memory[: len(own)] = own
        tensor, held = torch.frombuffer(memory, dtype=torch.uint8), 1
        while held < size:
            more = min(held, size - held)
            coming = group.recv([tensor[ends[held] : ends[held + more]]], (rank + held) % size, 0)
            going = group.send([tensor[: ends[more]]], (rank - held) % size, 0)
            coming.wait()
            going.wait()
            held += more
        parts = [memory[start:end] for start, end in pairwise(ends)]
        return parts[size - rank :] + parts[: size - rank]

    def first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. Every rank gets its result, or its error."""
        return self.agree(action if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]

    def agree(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank, and gather the results. If it fails on any, all raise."""
        if self.size == 1:
            return [action()]
        result = own = None
        try:
            result = action()
        except Exception as error:
            own = error
        results, failures = zip(*self.gather((result, own)), strict=True)
        for failure in (own, *failures):
            if failure is not None:
                raise failure
        return list(results)

    def _open(self) -> Any:
        if self._group is None:
            raise RuntimeError("on several ranks, use a run only inside its `with` block")
        return self._group


def _forget_addresses(group: Any) -> None:
    """torchrun's store outlives a restart, at which gloo would dial the ranks that have died.

    gloo reads an address only to connect, which is over once all ranks are here.
    """
    dist.barrier(group)
    if group.rank() == 0 and "TORCH_GLOO_LAZY_INIT" not in os.environ:
        store = default_store()
        for key in store.list_keys():
            if re.search(r"(^|/)cpu//0/(rank_)?\d+$", key):
                store.delete_key(key)
    dist.barrier(group)
