"""Batches on their way from a worker: large arrays in shared memory, the rest in a pickle."""

import io
import mmap
import os
import pickle
import sys
import tempfile
import weakref
from collections.abc import Callable
from math import prod
from multiprocessing import reduction
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from paceline.data import generators
from paceline.data.contents import GENERATORS, is_shared
from paceline.torch_private import typed_storage

# Smaller arrays travel in the pickle, so labels that the user keeps do not hold on to a slot.
_LEAST_SHARED = 16 * 1024
_ALIGNMENT = 64

Packed = tuple[bytes, list[tuple[int, int]]]  # a pickle, and the (offset, size) of its arrays


class Slot:
    """Shared memory for one step's batches. It grows to fit them, and is used again and again.

    It has no name, so nothing is left behind by a kill, and the size of /dev/shm does not matter.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self._descriptor = _anonymous_file() if descriptor is None else descriptor
        self._map: mmap.mmap | None = None
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _received_slot, (reduction.DupFd(self._descriptor),)

    def view(self, size: int) -> np.ndarray:
        """At least its first `size` bytes."""
        if self._map is None or len(self._map) < size:
            if os.fstat(self._descriptor).st_size < size:
                os.ftruncate(self._descriptor, size + size // 4)
            self._map = mmap.mmap(self._descriptor, 0)
        return np.frombuffer(self._map, np.uint8)


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):  # only on Linux, and not in conda-forge's Python
        return os.memfd_create("paceline")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _received_slot(duplicate: Any) -> Slot:
    return Slot(duplicate.detach())


class Packer:
    """Lays one step's batches into a slot. Without a slot, all goes into the pickle."""

    def __init__(self, slot: Slot | None) -> None:
        self._slot = slot
        self._end = 0
        self._allocated: dict[int, tuple[int, np.ndarray]] = {}  # by address
        self._places: list[tuple[int, int]] = []

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        """A tensor that already lies in the slot, if it is large enough to go there."""
        size = prod(shape) * dtype.itemsize
        if self._slot is None or size < _LEAST_SHARED:
            return None
        offset, memory = self._reserve(self._slot, size)
        self._allocated[memory.ctypes.data] = offset, memory
        return torch.from_numpy(memory).view(dtype).view(shape)

    def pack(self, value: Any) -> Packed:
        """What `unpack` needs to make the value again."""
        file = io.BytesIO()
        _BatchPickler(file, protocol=5, buffer_callback=self._place).dump(value)
        return file.getvalue(), self._places

    def _reserve(self, slot: Slot, size: int) -> tuple[int, np.ndarray]:
        offset = self._end + -self._end % _ALIGNMENT
        self._end = offset + size
        return offset, slot.view(self._end)[offset : self._end]

    def _place(self, buffer: pickle.PickleBuffer) -> bool:
        """Put an array into the slot, or return True to leave it in the pickle."""
        source = np.frombuffer(buffer.raw(), np.uint8)
        if self._slot is None or source.size < _LEAST_SHARED:
            return True
        if source.ctypes.data in self._allocated:
            offset, _ = self._allocated[source.ctypes.data]
        else:
            offset, memory = self._reserve(self._slot, source.size)
            memory[:] = source
        self._places.append((offset, source.size))
        return False


def unpack(packed: Packed, slot: Slot | None, release: Callable[[], None], *, copy: bool) -> Any:
    """The packed value. `release` is called when nothing refers to the slot's memory any more."""
    payload, places = packed
    if slot is None or not places:
        release()
        return pickle.loads(payload)
    memory = slot.view(max(offset + size for offset, size in places))
    weakref.finalize(memory, release)
    arrays = [memory[offset : offset + size] for offset, size in places]
    return pickle.loads(payload, buffers=[array.copy() for array in arrays] if copy else arrays)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        # torch cannot load its own pickle of a tensor of a newer dtype, such as uint16.
        if type(value) is torch.UntypedStorage and value.device.type == "cpu":
            return typed_storage, (torch.empty(0, dtype=torch.uint8).set_(value),)
        return super().reducer_override(value)


class _BatchPickler(_Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and _is_plain(value):
            if _extent(value) > 2 * value.numel():  # a thin view of something large
                value = value.contiguous()
            # Strides are kept, because the rounding of later sums depends on them.
            memory = value.as_strided((_extent(value),), (1,)).view(torch.uint8).numpy()
            return _tensor, (pickle.PickleBuffer(memory), value.dtype, value.shape, value.stride())
        # cloudpickle would copy a class of the main script, which the parent already has.
        module = sys.modules.get(value.__module__) if isinstance(value, type) else None
        if module is not None and getattr(module, value.__qualname__, None) is value:
            return NotImplemented
        return super().reducer_override(value)


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    special = special or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout is torch.strided and not special and tensor.numel() > 0


def _extent(tensor: torch.Tensor) -> int:
    return 1 + sum(
        (n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _tensor(memory: Any, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


class _DataPickler(_Pickler):
    shared: list[Any] | None = None  # collects what must not be copied

    def reducer_override(self, value: Any) -> Any:
        if self.shared is not None and is_shared(value):
            self.shared.append(value)
            return _shared, (len(self.shared) - 1,)
        # A copy of a global generator, as within `random.random`, would not be seeded with it.
        if isinstance(value, GENERATORS) and (name := generators.global_name(value)):
            return generators.global_named, (name,)
        if isinstance(value, np.memmap) and value.filename and value.size:
            whole = value
            while isinstance(whole.base, np.memmap):
                whole = whole.base
            if isinstance(whole.base, mmap.mmap) and whole.mode != "c":
                offset = whole.offset + value.ctypes.data - whole.ctypes.data
                return _mapped, (value.filename, offset, value.shape, value.dtype, value.strides)
        return super().reducer_override(value)


def _mapped(filename: str, offset: int, shape: Any, dtype: Any, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(filename, mode="r"), offset, strides)


def dumps(value: Any) -> bytes:
    """A pickle of data and the code that reads it: lambdas by value, memory maps by file name."""
    file = io.BytesIO()
    _DataPickler(file, protocol=5).dump(value)
    return file.getvalue()


class PickledData(NamedTuple):
    """A pickle, and the shared tensors and multiprocessing objects that it refers to.

    Those can be handed to a process only as it starts.
    """

    pickled: bytes
    shared: list[Any]

    @classmethod
    def of(cls, value: Any) -> "PickledData":
        file = io.BytesIO()
        pickler = _DataPickler(file, protocol=5)
        pickler.shared = []
        pickler.dump(value)
        return cls(file.getvalue(), pickler.shared)

    def load(self) -> Any:
        shared = self.shared

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                return shared.__getitem__ if found is _shared else found

        return Unpickler(io.BytesIO(self.pickled)).load()


def _shared(number: int) -> Any:
    raise pickle.UnpicklingError("only PickledData.load can find a shared object")
