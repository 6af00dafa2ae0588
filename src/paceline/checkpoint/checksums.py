"""Checksums by which ranks compare their state, without copying it or sending it."""

import hashlib
import pickle
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from paceline.data.digest import digest

_CHUNK = 2**18  # numbers at a time, which bounds the memory that it takes


class Checksums:
    """Those of one moment. A tensor is read once, and on its own device."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], tuple[torch.Tensor, bytes]] = {}
        self._factors = cache(lambda device: _factors().to(device))
        # With new memory for each chunk, the heap fragments until it is twice the tensor's size.
        self._scratch = cache(lambda device: torch.empty_like(self._factors(device)))

    def of(self, value: Any) -> bytes:
        """That of a tensor or an array."""
        if not isinstance(value, torch.Tensor):
            return hashed(value)
        if (identity := identity_of(value)) is None:
            return hashed(digest(value))
        if identity not in self._known:
            self.assume(value, hashed((value.shape, value.dtype, self._sums(value))))
        return self._known[identity][1]

    def assume(self, tensor: torch.Tensor, checksum: bytes) -> None:
        if (identity := identity_of(tensor)) is not None:
            self._known[identity] = tensor, checksum  # held, so that no other gets its address

    def _sums(self, tensor: torch.Tensor) -> list[int]:
        """Its bits as integers, times random factors, summed modulo 2**64 for each chunk."""
        if not tensor.numel():
            return []
        dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
        kind = {1: torch.int8, 2: torch.int16}.get(dense.itemsize, torch.int32)
        chunks = dense.as_strided((dense.numel(),), (1,)).view(kind).split(_CHUNK)  # type: ignore[no-untyped-call]
        factors, scratch = self._factors(tensor.device), self._scratch(tensor.device)
        sums = [scratch[: len(c)].copy_(c).mul_(factors[: len(c)]).sum() for c in chunks]
        return torch.stack(sums).tolist()


def hashed(value: Any) -> bytes:
    """The checksum of plain data. A large array goes through it without a copy."""
    checksum = hashlib.sha256()
    pickler = pickle.Pickler(SimpleNamespace(write=checksum.update), protocol=5)
    pickler.fast = True  # or it would matter whether equal strings are one object
    pickler.dump(value)
    return checksum.digest()[:16]


@cache
def _factors() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**63 - 1, (_CHUNK,), generator=generator, device="cpu")


def identity_of(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """Equal for two views of the same values. None unless the tensor is an ordinary dense one."""
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return None
    form = tensor.shape, tensor.stride(), tensor.dtype
    # `z.conj()` has the memory of `z`, but other values.
    return tensor.device, tensor.data_ptr(), tensor.is_conj(), tensor.is_neg(), *form
