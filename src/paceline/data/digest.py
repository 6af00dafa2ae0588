"""A checksum of a batch's contents, which is the same in every process that makes that batch."""

import zlib
from collections.abc import Iterator, Mapping, Set
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np
import torch

from paceline.data.collate import fields

_SAMPLED = 4096  # entries of a long list
_SAMPLED_NUMBERS = 2**20  # of a long array
_PIECE, _MOST_PIECES = 2**22, 256  # bytes, and so 1 GiB in all
_DEEPEST = 3  # levels into an object of an unknown class


def digest(value: Any) -> int:
    """A CRC-32 of all the tensors, arrays, numbers and text in a nested value."""
    checksum = 0
    for piece in _pieces(value, 0):
        checksum = zlib.crc32(piece, checksum)
    return checksum


def checksum(array: torch.Tensor | np.ndarray) -> str | None:
    """Such as "float32[600, 784] 9f3a01bc", or None for objects. Past 1 GiB, it takes a sample."""
    if isinstance(array, np.ndarray) and array.dtype.hasobject:
        return None
    kind = f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}"
    if not array.ndim or getattr(array, "layout", torch.strided) is not torch.strided:
        return f"{kind} {digest(array):08x}"
    rows = max(_PIECE * len(array) // max(array.nbytes, 1), 1)
    starts = range(0, len(array), rows)
    every = len(starts) // (_MOST_PIECES + 1) + 1
    total = digest([array[start : start + rows] for start in starts[::every]])
    return f"{kind} {total:08x}" + ", sampled" * (every > 1)


def _pieces(value: Any, depth: int) -> Iterator[Any]:
    """`depth` counts the unknown objects around it. Their numbers and text may be ids or times."""
    if isinstance(value, torch.Tensor):
        yield from _tensor(value.detach())
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield f"{value.dtype}{value.shape}".encode()
        yield value.tobytes()
    elif value is None or isinstance(value, int | float | complex | str | bytes | PathLike):
        yield b"" if depth else value if isinstance(value, bytes) else ascii(value).encode()
    elif isinstance(value, np.ndarray):
        yield from _pieces(value.tolist(), depth)
    elif isinstance(value, Set):
        yield b"" if depth else repr(sorted(map(digest, value))).encode()
    elif depth > _DEEPEST:
        return
    elif (parts := fields(value)) is not None:
        # A dict that was built from a set has another order in each process.
        for name in sorted(parts, key=str) if isinstance(value, Mapping) else parts:
            yield from _pieces(parts[name], depth + (depth > 0) * isinstance(value, Mapping))
            yield b","
    elif hasattr(value, "__array_interface__") or hasattr(value, "__array__"):  # PIL, pandas
        yield from _pieces(np.asarray(value), depth)
    else:
        for _, part in sorted(getattr(value, "__dict__", {}).items()):
            yield from _pieces(part, depth + 1)


def _tensor(tensor: torch.Tensor) -> Iterator[Any]:
    if tensor.is_nested:
        yield from _pieces(list(tensor.unbind()), 0)
    elif tensor.layout is not torch.strided:
        sparse = tensor.to_sparse().coalesce()
        yield from _pieces([sparse.indices(), sparse.values()], 0)
    elif not tensor.is_meta:
        yield f"{tensor.dtype}{tuple(tensor.shape)}".encode()
        plain = tensor.int_repr() if tensor.is_quantized else tensor.resolve_conj().resolve_neg()
        if plain.numel():
            flat = plain.cpu().contiguous().as_strided((plain.numel(),), (1,))
            yield flat.view(torch.uint8).numpy()


def sampled_digest(value: Any, depth: int = 0) -> int:
    """A quick digest of what an object holds: of a long array or list, only some entries count."""
    if isinstance(value, torch.Tensor | np.ndarray) and value.ndim:
        entries: Any = value[:: len(value) // _SAMPLED_NUMBERS + 1] if value.ndim == 1 else ()
        return digest([len(value), entries])
    if isinstance(value, list | tuple):
        entries = value[:: len(value) // (_SAMPLED >> 4 * (depth + 1) or 1) + 1]
        return digest(
            [
                len(value),
                [sampled_digest(entry, depth + 1) for entry in entries if depth < _DEEPEST],
            ]
        )
    if isinstance(value, int | float | str):
        return digest(value)
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return (
        sampled_digest(list(islice(parts.values(), 32)), depth) if parts and depth < _DEEPEST else 0
    )
