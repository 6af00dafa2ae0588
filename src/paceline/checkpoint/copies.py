"""A private copy of encoded state in main memory, for a thread to write while training goes on."""

import io
from typing import Any

import numpy as np
import torch

from paceline.checkpoint import codec

_MOST_PINNED = 2**30  # bytes


class Copier:
    """The memory of one copy serves the next, which halves the time of copying."""

    def __init__(self) -> None:
        self._memory: dict[codec.Path, torch.Tensor] = {}
        self._spare: dict[codec.Path, torch.Tensor] = {}
        self._copied: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}
        self._pinned = 0  # bytes so far: torch keeps pinned memory even when its tensor is gone

    def copy(self, encoded: Any) -> Any:
        """With a CPU tensor in the place of each tensor and array. The last copy is now void."""
        self._spare, self._memory = self._memory, {}
        try:
            copied = codec.mapped(encoded, self._leaf)
            for device in {tensor.device for tensor, _ in self._copied.values() if tensor.is_cuda}:
                torch.cuda.synchronize(device)
            return copied
        finally:
            self._spare, self._copied = {}, {}

    def may_pin(self, nbytes: int) -> bool:
        """Whether so much more fits the limit. torch rounds each block up to a power of two."""
        total = self._pinned + (1 << (nbytes - 1).bit_length())
        if total <= _MOST_PINNED:
            self._pinned = total
        return total <= _MOST_PINNED

    def _leaf(self, path: codec.Path, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            file = io.BytesIO()
            np.save(file, value)
            return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        if isinstance(value, codec.Same):
            return value.encoded()
        if (identity := identity_of(value)) is None:
            return value.to("cpu", copy=True)
        if identity not in self._copied:  # tied weights are saved once
            place = *path, value.shape, value.stride(), value.dtype
            memory = self._spare.pop(place, None)
            if memory is None:
                memory = self._memory_like(value)
            self._memory[place] = memory.copy_(value, non_blocking=value.is_cuda)
            self._copied[identity] = value, memory
        return self._copied[identity][1]

    def _memory_like(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cuda and self.may_pin(tensor.nbytes):
            return torch.empty_like(tensor, device="cpu", pin_memory=True)
        if tensor.is_contiguous() and tensor.nbytes >= 2**22:
            # NumPy asks the system for huge pages, which are far quicker to touch the first time.
            memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
            return memory.view(tensor.dtype).view(tensor.shape)
        return torch.empty_like(tensor, device="cpu")


def identity_of(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """Equal for two views of the same values. None unless the tensor is an ordinary dense one."""
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return None
    form = tensor.shape, tensor.stride(), tensor.dtype
    # `z.conj()` has the memory of `z`, but other values.
    return tensor.device, tensor.data_ptr(), tensor.is_conj(), tensor.is_neg(), *form
