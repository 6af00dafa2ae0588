"""Whether training has made the weights NaN or infinite."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from paceline.distributed.wrappers import local, named_modules_in, named_parameters_in


def not_finite(state: Mapping[str, Any]) -> set[tuple[str, str]]:
    """The names of this rank's weights that hold a "nan" or an "inf", each with that word.

    A sum reads a tensor once and needs no memory. Only where it is not finite is there more to do.
    """
    by_device: dict[torch.device, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in _weights(state).items():
        if not (is_lazy(tensor) or tensor.is_meta):
            own = local(tensor.detach())
            by_device[own.device][name] = torch.view_as_real(own) if own.is_complex() else own
    found = set()
    for tensors in by_device.values():
        # Half precision would overflow.
        sums = [t.sum(dtype=None if t.itemsize > 2 else torch.float32) for t in tensors.values()]
        for name, is_finite in zip(tensors, torch.stack(sums).isfinite().tolist(), strict=True):
            if not is_finite and tensors[name].isnan().any():
                found.add((name, "nan"))
            if not is_finite and tensors[name].isinf().any():
                found.add((name, "inf"))
    return found


def _weights(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The parameters that are trained, and the statistics that batch normalization keeps."""
    found = {name: p for name, p in named_parameters_in(state).items() if p.requires_grad}
    for prefix, module in named_modules_in(state):
        if getattr(module, "track_running_stats", False):
            found |= module.named_buffers(prefix, recurse=False)
    return found
