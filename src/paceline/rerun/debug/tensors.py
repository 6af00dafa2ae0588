"""Looking at tensors: whether they are finite, what they hold, and the gradients of a step."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from paceline.distributed.wrappers import local, named_modules_in, named_parameters_in
from paceline.rerun.observe import leaves
from paceline.torch_private import saved_buffers

T = TypeVar("T")


def extremes(tensor: Any) -> tuple[float, float]:
    """Its lowest and highest value, both NaN if any is. (0, 0) if it cannot hold a NaN."""
    if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
        return 0.0, 0.0
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    is_plain = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested)
    if not (is_plain and tensor.is_floating_point() and tensor.numel()):
        return 0.0, 0.0
    low, high = (tensor if tensor.element_size() > 1 else tensor.float()).aminmax()
    return low.item(), high.item()


def worst(low: float, high: float) -> str | None:
    """Of values with these extremes: "NaN", else "inf", else "-inf", or None if all are finite."""
    if math.isnan(high):
        return "NaN"
    return "inf" if high == math.inf else "-inf" if low == -math.inf else None


def trained_tensors(state: Mapping[str, Any], gradients: bool) -> dict[str, torch.Tensor]:
    """This rank's part of the parameters, saved buffers, optimizer state and perhaps gradients."""
    found = named_parameters_in(state)
    names = {parameter: name for name, parameter in found.items()}
    if gradients:
        found |= {f"{name} (gradient)": p.grad for p, name in names.items() if p.grad is not None}
    for prefix, module in named_modules_in(state):
        found |= {f"{prefix}.{name}": each for name, each in saved_buffers(module).items()}
    for optimizer in (each for each in state.values() if isinstance(each, Optimizer)):
        for parameter, kept in optimizer.state.items():
            for keys, value in leaves(kept) if parameter in names else ():
                if isinstance(value, torch.Tensor):
                    found[f"{names[parameter]} ({'.'.join(map(str, keys))})"] = value
    return {name: local(tensor) for name, tensor in found.items()}


def not_finite(state: Mapping[str, Any], gradients: bool) -> dict[str, str]:
    """Those of them that are not finite, each with its worst value."""
    values = {name: worst(*extremes(t)) for name, t in trained_tensors(state, gradients).items()}
    return {name: value for name, value in values.items() if value}


def largest_weight(state: Mapping[str, Any]) -> float:
    ends = (end for each in named_parameters_in(state).values() for end in extremes(local(each)))
    return max(map(abs, filter(math.isfinite, ends)), default=0.0)


def loss_scale(state: Mapping[str, Any]) -> float:
    """What the state's GradScaler multiplies the loss by. It is lowered after an overflow."""
    scalers = (each for each in state.values() if isinstance(each, torch.amp.GradScaler))
    return next((scaler.get_scale() for scaler in scalers), 1.0)


@contextmanager
def gradients(
    state: Mapping[str, Any], measure: Callable[[torch.Tensor], T]
) -> Iterator[dict[str, T]]:
    """A measure of each parameter's gradient as `backward` leaves it, before any clipping."""
    found: dict[str, T] = {}

    def note(name: str, parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            found[name] = measure(local(parameter.grad))

    with ExitStack() as hooks:
        for name, parameter in named_parameters_in(state).items():
            if (
                parameter.requires_grad
                and parameter.is_leaf
                and not nn.parameter.is_lazy(parameter)
            ):
                register: Any = parameter.register_post_accumulate_grad_hook
                hooks.enter_context(register(partial(note, name)))
        yield found


def norm(tensor: torch.Tensor) -> float:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor.detach()
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    if math.isinf(found := torch.linalg.vector_norm(values).item()):  # perhaps only its square is
        found = torch.linalg.vector_norm(values.cpu().abs().double()).item()
    return float(found)


def described(value: Any) -> str:
    """A value in a few words, such as "float32[28, 28] from 0 to 1, with 3 NaN"."""
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, str) else repr(value)
    kind = f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if value.layout is not torch.strided or value.is_nested or value.is_complex():
        return kind
    if value.numel() <= 12:
        numbers = ", ".join(f"{each:.6g}" for each in value.flatten().tolist())
        return f"[{numbers}]" if value.ndim else numbers
    values = value.detach().cpu().double()
    if (finite := values[values.isfinite()]).numel() == values.numel() and not finite.diff().any():
        return f"{kind}, all {finite[0]:.6g}"
    if finite.numel():
        kind += f" from {finite.min():.6g} to {finite.max():.6g}"
    counts = {"NaN": int(values.isnan().sum()), "inf": int(values.isinf().sum())}
    bad = " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    return f"{kind}, with {bad}" if bad else kind
