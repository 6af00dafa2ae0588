"""Copies of the state: for a thread to write while training goes on, and to go back to."""

import io
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from paceline.checkpoint import codec, in_place, parameter_order
from paceline.checkpoint import state as states
from paceline.checkpoint.checksums import identity_of
from paceline.checkpoint.flags import Flags
from paceline.distributed.device import home_of
from paceline.distributed.wrappers import named_parameters_in

_MOST_PINNED = 2**30  # bytes


class Copier:
    """Copies into main memory. That of one copy serves the next, which halves the time."""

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


class StateCopy:
    """The state as it is now, which can be put back any number of times, to make a step again.

    Each rank copies its own, and tensors stay on their devices.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        self._state, self._entries = state, dict(state)
        self._encoded = _cloned(states.encode(state))
        self._objects = in_place.contents(state)
        self._order = parameter_order.names_in(state)
        self._flags = Flags(state)
        parameters = [p for p in named_parameters_in(state).values() if not is_lazy(p)]
        self._gradients = {p: None if p.grad is None else p.grad.clone() for p in parameters}

    def restore(self) -> None:
        """Into the same objects, with their modes and gradients."""
        state = self._state
        state.clear()
        state.update(self._entries)
        encoded = parameter_order.as_live(_cloned(self._encoded), self._order, state)
        decoder = codec.Decoder(self._objects.values(), home_of(state), lambda _, tensor: tensor)
        states.restore(state, decoder.decode(encoded), self._objects, self._objects)
        self._flags.restore({})
        for parameter, gradient in self._gradients.items():
            parameter.grad = None if gradient is None else gradient.clone()


def _cloned(encoded: Any) -> Any:
    return codec.mapped(encoded, lambda _, v: v.copy() if isinstance(v, np.ndarray) else v.clone())
