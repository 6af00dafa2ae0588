"""State as data that `torch.load(weights_only=True)` can read, and back again."""

import io
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from paceline.distributed.wrappers import is_dtensor

_TAG = "__paceline__"
_PLAIN = {type(None), bool, int, float, str, complex, torch.Size, torch.dtype, torch.device}
_SEQUENCES = (list, tuple, set, frozenset, deque)
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}

Path = tuple[Any, ...]


class Shard(NamedTuple):
    """Stands for a DTensor, which torch.distributed.checkpoint saves under this name."""

    name: str
    shape: list[int]
    dtype: torch.dtype
    layout: list[Any] | None = None  # the dimensions of its mesh, and its placements

    def encoded(self) -> dict[str, Any]:
        return _tagged("shard", list(self[:3])) | {"layout": self.layout}


@dataclass(frozen=True)
class Same:
    """Stands for what another rank has saved at the same place."""

    rank: int

    def encoded(self) -> dict[str, Any]:
        return _tagged("same as rank", self.rank)


def encode(value: Any, placed: Container[str], home: torch.device | None) -> Any:
    """Plain containers around the live tensors, DTensors and arrays, none of which is copied.

    Entries named in `placed` move loaded tensors to their device themselves, as modules do. Other
    tensors note their device, and its index unless that is `home`, which differs by rank.
    """
    return _Encoder(placed, home).encode(value, ())


class _Encoder:
    def __init__(self, placed: Container[str], home: torch.device | None) -> None:
        self._placed, self._home = placed, home
        self._within: set[int] = set()  # the containers around the value that is being encoded

    def encode(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if is_lazy(value):
            return _tagged("lazy", "parameter" if kind is UninitializedParameter else "buffer")
        if isinstance(value, torch.Tensor) and value.is_meta:
            raise TypeError(f"{_place(path)} is on the meta device, so it has no values to save")
        if is_dtensor(value):
            return value.detach()
        if kind in (torch.Tensor, torch.nn.Parameter):
            if value.is_cpu or self._is_placed(path):
                return value.detach()
            index = None if value.device == self._home else value.device.index
            return _tagged("device tensor", [value.detach(), value.device.type, index])
        if kind in _SEQUENCES or kind in _MAPPINGS:
            if id(value) in self._within:
                raise ValueError(
                    f"{_place(path)} is a {kind.__name__} that holds itself; "
                    "a cyclic state cannot be saved"
                )
            self._within.add(id(value))
            encoded = (self._mapping if kind in _MAPPINGS else self._sequence)(value, path)
            self._within.remove(id(value))
            return encoded
        if kind is np.ma.MaskedArray:
            parts = [value.data, value.mask, value.fill_value, value.hardmask]
            return _tagged("masked array", [self.encode(part, path) for part in parts])
        is_array = kind in (
            np.ndarray,
            np.memmap,
        )  # another subclass would come back as a plain one
        if (is_array or isinstance(value, np.generic)) and not value.dtype.hasobject:
            return _tagged("numpy array" if is_array else "numpy scalar", np.asarray(value))
        if kind is bytes:
            return _tagged("bytes", value.hex())
        return _tried(value, path)

    def _sequence(self, value: Any, path: Path) -> Any:
        kind, items = type(value), list(value)
        if not _PLAIN.issuperset(map(type, items)):
            items = [self.encode(item, (*path, n)) for n, item in enumerate(items)]
        if kind is deque:
            return _tagged("deque", [items, value.maxlen])
        return kind(items) if kind in (list, tuple) else _tagged(kind.__name__, items)

    def _mapping(self, value: Any, path: Path) -> Any:
        items = [(key, self.encode(item, (*path, key))) for key, item in value.items()]
        kind = type(value).__name__
        if isinstance(value, defaultdict):
            if value.default_factory not in _FACTORIES.values():
                return _tried(value, path)
            kind = f"defaultdict {value.default_factory.__name__}"  # type: ignore[union-attr]
        elif _TAG not in value and all(type(key) in _PLAIN for key in value):
            plain = type(value)(dict(items))
            if hasattr(value, "_metadata"):  # the versions of a module's layers
                plain._metadata = self.encode(value._metadata, (*path, "_metadata"))
            return plain
        return _tagged(kind, [(self.encode(k, (*path, "key", k)), item) for k, item in items])

    def _is_placed(self, path: Path) -> bool:
        """No optimizer moves a tensor `lr`, and no module its extra state."""
        return path[0] in self._placed and not str(path[1]).endswith(
            ("param_groups", "_extra_state")
        )


def mapped(encoded: Any, leaf: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """With `leaf(path, value)` in the place of each tensor, array and `Same`."""
    kind = type(encoded)
    if kind in (torch.Tensor, np.ndarray, Same) or is_dtensor(encoded):
        return leaf(path, encoded)
    if kind in (list, tuple) and not _PLAIN.issuperset(map(type, encoded)):
        return kind(mapped(item, leaf, (*path, n)) for n, item in enumerate(encoded))
    if kind not in (dict, OrderedDict, Counter):
        return encoded
    if encoded.get(_TAG) == "same as rank":
        return leaf(path, Same(encoded["value"]))
    result = copy(encoded)
    for key, item in encoded.items():
        if type(item) not in _PLAIN:
            result[key] = mapped(item, leaf, (*path, key))
    return result


def _tagged(tag: str, value: Any) -> dict[str, Any]:
    return {_TAG: tag, "value": value}


def _place(path: Path) -> str:
    return "state" + "".join(f"[{part!r}]" for part in path)


def _tried(value: Any, path: Path) -> Any:
    """A copy of anything else that torch can load safely, as after `add_safe_globals`."""
    try:
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except Exception:
        raise TypeError(
            f"{_place(path)} is a {type(value).__qualname__}, which could not be loaded again "
            "without running code; keep tensors, arrays, numbers, text, and lists and dicts of "
            "them, or give it state_dict and load_state_dict and put it in the state itself"
        ) from None


def decode(
    value: Any, tensor: Callable[[Path, Any], Any], home: torch.device | None, path: Path = ()
) -> Any:
    """The value that was encoded. `tensor` gets each tensor, and each `Shard`."""
    if isinstance(value, torch.Tensor):
        return tensor(path, value)
    if type(value) in (list, tuple):
        return type(value)(decode(item, tensor, home, (*path, n)) for n, item in enumerate(value))
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        value = copy(value)
        for key, item in value.items():
            value[key] = decode(item, tensor, home, (*path, key))
        return value

    tag, content = value[_TAG], value["value"]
    if tag == "shard":
        return tensor(path, Shard(*content, layout=value.get("layout")))  # type: ignore[misc]
    if tag == "device tensor":
        return content[0].to(device_for(home, *content[1:]))
    if tag == "lazy":
        return UninitializedParameter() if content == "parameter" else UninitializedBuffer()
    if tag == "masked array":
        data, mask, fill_value, hard = decode(content, tensor, home, path)
        return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=hard)
    if tag == "bytes":
        return bytes.fromhex(content)
    if tag.startswith("numpy"):
        array = np.load(io.BytesIO(content.numpy().data))
        return array if tag == "numpy array" else array[()]
    if tag == "deque":
        return deque(decode(content[0], tensor, home, path), content[1])
    if tag in ("set", "frozenset"):
        return (set if tag == "set" else frozenset)(decode(content, tensor, home, path))
    items = {}
    for key, item in content:
        key = decode(key, tensor, home, path)
        items[key] = decode(item, tensor, home, (*path, key))
    if tag.startswith("defaultdict"):
        return defaultdict(_FACTORIES[tag.split()[1]], items)
    return {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}[tag](items)


def device_for(home: torch.device | None, kind: str, index: int | None = None) -> torch.device:
    """Where a tensor goes that was saved from this device, on a machine that may lack it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != kind:
        return torch.device("cpu")
    if index is not None and index < torch.accelerator.device_count():
        return torch.device(kind, index)
    return home if home is not None and home.type == kind else torch.device(kind)
