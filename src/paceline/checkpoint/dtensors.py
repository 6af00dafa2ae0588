"""DTensors: the names under which they are saved, and how they are spread over ranks again."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

import torch
from torch.optim import Optimizer

from paceline.checkpoint import codec
from paceline.checkpoint.checksums import Checksums, hashed
from paceline.checkpoint.optimizers import parameters_of
from paceline.distributed.ranks import Ranks
from paceline.distributed.wrappers import is_dtensor, named_parameters_in
from paceline.torch_private import tree_leaves


def taken_out(entries: dict[str, Any], ranks: Ranks) -> tuple[dict[str, Any], dict[str, Any]]:
    """The entries with a `Sharded` for each DTensor, and copies of those by name. A collective."""
    found: dict[codec.Path, Any] = {}
    codec.mapped(entries, lambda path, v: found.setdefault(path, v) if is_dtensor(v) else v)
    # Pipeline stages have other tensors at the same place, and those need other names.
    labels, copies = labels_of(found, ranks), {}

    def stand_in(path: codec.Path, tensor: Any) -> Any:
        if path not in found:
            return tensor
        name, placements = "/".join(map(repr, path)) + labels[path], _summed(tensor.placements)
        if placements != list(tensor.placements):
            tensor = tensor.redistribute(placements=placements)
        copies[name] = tensor.to("cpu", copy=True)
        layout = [_dimensions(tensor), list(map(repr, placements))]
        return codec.Sharded(name, list(tensor.shape), tensor.dtype, layout).encoded()

    return codec.mapped(entries, stand_in) if found else entries, copies


def labels_of(tensors: dict[Any, Any], ranks: Ranks) -> dict[Any, str]:
    """For each DTensor a text that two meshes share only if they hold the same. A collective."""
    members_of = cache(lambda mesh: tuple(mesh.mesh.flatten().tolist()))
    checksums, held = Checksums(), defaultdict(list)
    for place, tensor in tensors.items():
        if len(members := members_of(tensor.device_mesh)) < ranks.size:
            form = tensor.shape, tensor.device_mesh.shape, repr(tensor.placements)
            held[members].append((place, form, checksums.of(tensor.to_local())))
    everyone = ranks.gather({hashed(members): hashed(each) for members, each in held.items()})
    labels = {}
    for members in held:
        mesh = hashed(members)
        labels[members] = "@" + hashed([everyone[rank].get(mesh) for rank in members]).hex()
    return {place: labels.get(members_of(t.device_mesh), "") for place, t in tensors.items()}


def _dimensions(tensor: Any) -> list[Any]:
    """Those of a DTensor's mesh, by their names if it has any."""
    return list(tensor.device_mesh.mesh_dim_names or range(tensor.device_mesh.ndim))


def _summed(placements: Any) -> list[Any]:
    """The placements in which a DTensor is saved: a partial sum is added up first."""
    from torch.distributed.tensor import Replicate

    return [Replicate() if each.is_partial() else each for each in placements]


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

        placements = _summed(like.placements)
        return distribute_tensor(tensor, like.device_mesh, placements, src_data_rank=None)

    def empty(self, where: codec.Path, saved: codec.Sharded) -> torch.Tensor:
        """Memory into which to load a tensor that was saved as a DTensor."""
        like = self._counterpart(where, torch.Size(saved.shape))
        layout = None
        if is_dtensor(like):
            layout = like.device_mesh, _summed(like.placements)
        elif like is None and saved.layout is not None:
            layout = self._layout(*saved.layout)
        if layout is None:
            return torch.empty(saved.shape, dtype=saved.dtype)
        from torch.distributed.tensor import empty

        return empty(saved.shape, dtype=saved.dtype, device_mesh=layout[0], placements=layout[1])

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
        meshes = [t.device_mesh for t in self._dtensors if _dimensions(t) == dimensions]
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
