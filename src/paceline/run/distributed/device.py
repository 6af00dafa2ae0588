"""Moving batches to a device, and keying its random generator."""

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
from paceline.run.distributed.wrappers import modules_in


class Device:
    """Where the run computes: `device` if given, or else wherever the state's weights are."""

    def __init__(self, device: torch.device | str | int | None, state: Mapping[str, Any]) -> None:
        try:
            self.target = None if device is None else torch.empty(0, device=device).device
        except (TypeError, RuntimeError) as error:
            raise ValueError(f"device is {device!r}, which torch cannot use: {error}") from None
        groups = [g for o in state.values() if isinstance(o, Optimizer) for g in o.param_groups]
        tensors = chain(
            *(module.parameters(False) for module in modules_in(state)),
            *(group["params"] for group in groups),
        )
        devices = [self.target] if self.target else []
        devices += [tensor.device for tensor in tensors]
        self.accelerator = next((d for d in devices if d.type not in ("cpu", "meta")), None)
        self._stream: Any = None
        self.allocate: Allocate | None = None
        if self.target is not None and self.target.type == "cuda":
            self._stream = torch.cuda.Stream(self.target)  # type: ignore[no-untyped-call]
            self.allocate = _pinned
        # Keys the global generators, and the device's.
        self.seed: Callable[[int], None] = generators.seed_all
        if self.accelerator is not None:
            self.seed = partial(_seed_with, self.accelerator)

    @contextmanager
    def generators_kept(self) -> Iterator[None]:
        """Leave the global generators, and the device's, as they were."""
        devices = [self.accelerator] if self.accelerator else []
        kind = self.accelerator.type if self.accelerator else "cuda"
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
                moved = batch.pin_memory().to(self.target, non_blocking=True)
            current.wait_stream(self._stream)
            moved.record_stream(current)  # or its memory could be reused while it is still read
            return moved
        parts = None if isinstance(batch, PackedSequence) else fields(batch)
        if parts is None:
            return batch.to(self.target) if hasattr(batch, "to") else batch
        return rebuild(batch, {name: self.move(part) for name, part in parts.items()})


def _pinned(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)


def _seed_with(device: torch.device, key: int) -> None:
    generators.seed_all(key)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(key)
    else:
        torch.get_device_module(device).manual_seed(key)
