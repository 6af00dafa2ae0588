"""How a saved tensor is spread over the ranks again."""

from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from paceline.run.checkpoint import codec
from paceline.run.checkpoint.optimizers import parameters_of
from paceline.run.distributed.wrappers import is_dtensor, named_parameters_in


class Spreader:
    """Goes by the live tensor at the same place. If there is none yet, as in an average that
    starts empty, it goes by the saved placements, on a live mesh like the saved one.
    """

    def __init__(self, state: Mapping[str, Any], state_dict: Any) -> None:
        self._state = state
        self._live = cache(lambda name: state_dict(state[name]))
        self._parameters = cache(lambda name: parameters_of(state[name]))

    def spread(self, where: codec.Path, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor that was saved whole, as a DTensor if the live one is."""
        like = self._counterpart(where, tensor.shape)
        if not is_dtensor(like):
            return tensor
        from torch.distributed.tensor import distribute_tensor

        placements = codec.summed(like.placements)
        return distribute_tensor(tensor, like.device_mesh, placements, src_data_rank=None)

    def empty(self, where: codec.Path, shard: codec.Shard) -> torch.Tensor:
        """Memory into which to load a tensor that was saved in shards."""
        like = self._counterpart(where, torch.Size(shard.shape))
        layout = None
        if is_dtensor(like):
            layout = like.device_mesh, codec.summed(like.placements)
        elif like is None and shard.layout is not None:
            layout = self._layout(*shard.layout)
        if layout is None:
            return torch.empty(shard.shape, dtype=shard.dtype)
        from torch.distributed.tensor import empty

        return empty(shard.shape, dtype=shard.dtype, device_mesh=layout[0], placements=layout[1])

    def _counterpart(self, where: codec.Path, shape: torch.Size) -> Any:
        """The live tensor that a saved one belongs with. A fresh optimizer has only parameters."""
        try:
            if isinstance(self._state[where[0]], Optimizer):
                found = self._parameters(where[0])[where[2]] if where[1] == "state" else None
            else:
                found = self._live(where[0])
                for part in where[1:]:
                    found = found[part]
        except (LookupError, TypeError):
            return None
        is_alike = torch.is_tensor(found) and not torch.nn.parameter.is_lazy(found)
        return found if is_alike and found.shape == shape else None  # type: ignore[union-attr]

    def _layout(self, dimensions: list[Any], placements: list[str]) -> tuple[Any, Any] | None:
        meshes = [t.device_mesh for t in self._dtensors if codec.dimensions(t) == dimensions]
        if not meshes:
            return None
        from torch.distributed.tensor import Replicate, Shard

        known = [Replicate(), *map(Shard, range(8))]
        known += [placement for tensor in self._dtensors for placement in tensor.placements]
        by_name = {repr(placement): placement for placement in known}
        return meshes[0], [by_name.get(name, Replicate()) for name in placements]

    @cached_property
    def _dtensors(self) -> list[Any]:
        """One of each layout that the state has."""
        others = [self._live(n) for n, v in self._state.items() if not isinstance(v, Optimizer)]
        tensors: list[Any] = [*named_parameters_in(self._state).values(), *tree_leaves(others)]
        return list({(t.device_mesh, t.placements): t for t in tensors if is_dtensor(t)}.values())
