"""Moving batches to a device, and keying the random generators of the devices in use."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.optim import Optimizer

from paceline.data import generators
from paceline.data.collate import Allocate, fields, rebuild
from paceline.distributed.wrappers import modules_in
from paceline.timeline.keys import mix


class Device:
    """Where the run computes: `device` if given, or else wherever the state's weights are."""

    def __init__(self, device: torch.device | str | int | None, state: Mapping[str, Any]) -> None:
        try:
            self.target = None if device is None else torch.empty(0, device=device).device
        except (AssertionError, ImportError, RuntimeError, TypeError) as error:
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise ValueError(
                f"device is {device!r}, which torch {torch.__version__} cannot use here ({cause}); "
                "give 'cpu', or a device that this machine and this build of torch have"
            ) from None
        self._accelerators = accelerators_of(state, self.target)
        self._stream: Any = None
        self.allocate: Allocate | None = None
        if self.target is not None and self.target.type == "cuda":
            self._stream = torch.cuda.Stream(self.target)  # type: ignore[no-untyped-call]
            self.allocate = _pinned
        # Keys the global generators, and the devices'.
        self.seed: Callable[[int], None] = generators.seed_all
        if self._accelerators:
            self.seed = partial(_seed_with, self._accelerators)

    @contextmanager
    def generators_kept(self) -> Iterator[None]:
        """Leave the global generators, and the devices', as they were."""
        devices = self._accelerators
        kind = devices[0].type if devices else "cuda"
        with generators.keyed(0), torch.random.fork_rng(devices, bool(devices), device_type=kind):
            yield

    def move(self, batch: Any) -> Any:
        """The batch on the device. On CUDA the copy runs beside the work that is still queued."""
        if self.target is None:
            return batch
        if isinstance(batch, torch.Tensor):
            if self._stream is None or not batch.is_cpu or batch.layout is not torch.strided:
                return batch.to(self.target)
            current = torch.cuda.current_stream(self.target)
            with torch.cuda.stream(self._stream):
                moved = without_overlap(batch).pin_memory().to(self.target, non_blocking=True)
            current.wait_stream(self._stream)
            moved.record_stream(current)  # or its memory could be reused while it is still read
            return moved
        parts = None if isinstance(batch, PackedSequence) else fields(batch)
        if parts is None:
            return batch.to(self.target) if hasattr(batch, "to") else batch
        return rebuild(batch, {name: self.move(part) for name, part in parts.items()})


def _pinned(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def without_overlap(tensor: torch.Tensor) -> torch.Tensor:
    """`pin_memory` keeps the strides, and cannot write to those of an `expand()`ed tensor."""
    return tensor.contiguous() if 0 in tensor.stride() else tensor


def accelerators_of(
    state: Mapping[str, Any], first: torch.device | None = None
) -> list[torch.device]:
    """The devices other than the CPU on which the state has weights, each once."""
    groups = [g for o in state.values() if isinstance(o, Optimizer) for g in o.param_groups]
    tensors = chain(
        *(module.parameters(False) for module in modules_in(state)),
        *(group["params"] for group in groups),
    )
    devices = dict.fromkeys([first, *(tensor.device for tensor in tensors)])
    return [device for device in devices if device and device.type not in ("cpu", "meta")]


def home_of(state: Mapping[str, Any]) -> torch.device | None:
    """This rank's own accelerator: that of its first weights or, with none, the current GPU."""
    if devices := accelerators_of(state):
        return devices[0]
    is_used = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return torch.device("cuda", torch.cuda.current_device()) if is_used else None


def _seed_with(devices: list[torch.device], key: int) -> None:
    generators.seed_all(key)
    for number, device in enumerate(devices):
        own = mix(key, number) if number else key  # or layers on two GPUs would drop the same units
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(own)
        elif len(devices) == 1:
            torch.get_device_module(device).manual_seed(own)
        else:
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).manual_seed(own)
