"""`Trainable`: a model whose checkpoints leave out its frozen weights."""

from collections.abc import Mapping
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from paceline.checkpoint import weights
from paceline.checkpoint.checksums import Checksums
from paceline.data.digest import digest
from paceline.distributed.wrappers import Wrapper, is_dtensor, local, plain_name

DIGESTS = "_frozen_digests"  # the key of the state dict that stands for all that is left out


class _Frozen(NamedTuple):
    digest: int  # the same on any number of ranks, and in every release
    mark: int  # quicker to take


class Trainable(Wrapper):
    """A state entry that saves only what training can change, such as LoRA weights and buffers.

    A parameter that is frozen when the run is entered stays out of the checkpoints until the loop
    unfreezes or changes it. They hold its digest instead, and loading refuses a model whose frozen
    weights differ. In all else it counts as the model.

    Args:
        model: The module, inside any other wrappers, such as DistributedDataParallel.

    >>> model = torch.nn.Linear(2, 1)
    >>> model.weight.requires_grad = False
    >>> with Run("runs/tuned", Plan(torch.ones(4, 2), batch_size=2), {"model": Trainable(model)}):
    ...     pass
    >>> saved = torch.load("runs/tuned/checkpoints/step-000000/state.pt")["model"]
    >>> "bias" in saved, "weight" in saved
    (True, False)
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
        super().__init__(model)
        # Filled at the first use, so that the script may still load or freeze weights.
        self._frozen: dict[str, _Frozen] | None = None

    def state_dict(self, **options: Any) -> Any:
        """The model's state dict, with digests in place of the frozen parameters."""
        if "destination" in options:
            raise TypeError(
                "Trainable is inside another module; put it outermost, as in "
                "Trainable(DistributedDataParallel(model))"
            )
        frozen = self._still_frozen(self._live())
        saved = weights.plain(self.module, **options)
        for name in frozen:
            del saved[name]
        saved[DIGESTS] = {name: each.digest for name, each in frozen.items()}
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:  # type: ignore[override]
        """Check the frozen parameters against their digests, then load the rest."""
        saved: Any = copy(state_dict)
        digests, live = saved.pop(DIGESTS, {}), self._live()
        known = self._still_frozen(live) if self._frozen else {}
        found = known | _measured({n: live[n] for n in digests if n in live and n not in known})
        if other := [n for n in digests if n not in found or found[n].digest != digests[n]]:
            raise ValueError(
                f"the model's frozen weights differ from those that the checkpoint was trained "
                f"with, in {other[0]!r} ({len(other)} of {len(digests)} parameters), and Trainable "
                "saved only their digests; build the model with the same pretrained weights, "
                "dtype and seed. If this process has trained them since, start it again"
            )
        missing, unexpected = weights.load_plain(self.module, saved, strict=False)
        missing = [key for key in missing if plain_name(self.module, key) not in digests]
        if missing or unexpected:
            raise RuntimeError(
                f"the checkpoint does not fit the model: missing keys {missing}, "
                f"unexpected keys {unexpected}"
            )
        if DIGESTS in state_dict:
            self._frozen = {name: found[name] for name in digests}

    def _live(self) -> dict[str, nn.Parameter]:
        return {
            name: value
            for name, value in weights.plain(self.module, keep_vars=True).items()
            if isinstance(value, nn.Parameter) and not is_lazy(value)
        }

    def _still_frozen(self, live: dict[str, nn.Parameter]) -> dict[str, _Frozen]:
        """Forget those that were unfrozen or changed: from now on they are saved."""
        if self._frozen is None:
            self._frozen = _measured({n: p for n, p in live.items() if not p.requires_grad})
            return self._frozen
        left = {n: live[n] for n in self._frozen if n in live and not live[n].requires_grad}
        before, checksums = self._frozen, Checksums()
        changed = {n: p for n, p in left.items() if _mark(p, checksums) != before[n].mark}
        now = before | _measured(changed)
        self._frozen = {n: now[n] for n in left if now[n].digest == before[n].digest}
        return self._frozen


def _measured(parameters: dict[str, nn.Parameter]) -> dict[str, _Frozen]:
    """Reads every value, once for tied weights. For sharded ones it is a collective."""
    found, checksums = {}, Checksums()
    for parameter in dict.fromkeys(parameters.values()):
        values: Any = parameter.detach()
        values = values.full_tensor() if is_dtensor(values) else values
        found[parameter] = _Frozen(digest(values), _mark(parameter, checksums))
    return {name: found[parameter] for name, parameter in parameters.items()}


def _mark(parameter: nn.Parameter, checksums: Checksums) -> int:
    """Of all its values, where they lie. Nothing less would notice a write through `.data`."""
    own = int.from_bytes(checksums.of(local(parameter.detach()))[:5])
    if not is_dtensor(parameter):
        return own
    from torch.distributed.tensor import DTensor, Partial

    mesh = parameter.device_mesh  # type: ignore[attr-defined]
    parts = DTensor.from_local(torch.tensor(own), mesh, [Partial()] * mesh.ndim)
    return int(parts.full_tensor())  # the sum, so that all ranks see a change in any shard
