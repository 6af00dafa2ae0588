"""State as data that `torch.load(weights_only=True)` can read, and back again.

An object that is in several places is encoded once, and so comes back as one object.
"""

import dataclasses
import io
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable
from copy import copy
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from paceline.checkpoint import generators
from paceline.distributed.wrappers import is_dtensor
from paceline.torch_private import EXTRA_STATE, base_of, layer_versions, set_layer_versions

PLAIN = {type(None), bool, int, float, str, complex, torch.Size, torch.dtype, torch.device}
_TAG = "__paceline__"
_SEQUENCES = (list, tuple, set, frozenset, deque)
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}

Path = tuple[Any, ...]
Leaf = Callable[[Path, Any], Any]
Memo = dict[Any, tuple[Any, Any]]  # by its id, an object, held so that it keeps that, and a result


class Sharded(NamedTuple):
    """Stands for a DTensor, which torch.distributed.checkpoint saves under this name."""

    name: str
    shape: list[int]
    dtype: torch.dtype
    layout: list[Any] | None = None  # the dimensions of its mesh, and its placements

    def encoded(self) -> dict[str, Any]:
        return _tagged("shard", list(self[:3])) | {"layout": self.layout}


@dataclasses.dataclass(frozen=True)
class Same:
    """Stands for what another rank has saved at the same place."""

    rank: int

    def encoded(self) -> dict[str, Any]:
        return _tagged("same as rank", self.rank)


def is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value))


def is_namedtuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def attributes_of(value: Any) -> dict[str, Any]:
    """Those of a dataclass, whether or not they are declared."""
    names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})


class _Coder:
    """`known` are objects in the live state, and `home` is this rank's own accelerator."""

    def __init__(self, known: Iterable[Any], home: torch.device | None) -> None:
        self._known, self._home = {id(each): each for each in known}, home
        self._classes = {type(each).__qualname__: type(each) for each in self._known.values()}
        self._memo: Memo = {}

    def _class(self, module: str, name: str) -> Any:
        """A dataclass or a named tuple, or None. It imports nothing, so no folder can run code."""
        found = self._classes.get(name)
        if found is None or found.__module__ != module:
            start: Any = sys.modules.get(module)
            parts = name.split(".")
            found = reduce(lambda at, n: getattr(at, "__dict__", {}).get(n), parts, start) or found
        is_tuple = isinstance(found, type) and issubclass(found, tuple)
        return (
            found
            if is_tuple or (isinstance(found, type) and dataclasses.is_dataclass(found))
            else None
        )


class Encoder(_Coder):
    """Makes plain containers around the live tensors, DTensors and arrays, and copies none.

    Entries named in `placed` move loaded tensors to their device themselves, as modules do. Other
    tensors note their device, and its index unless that is `home`, which differs by rank.
    """

    def __init__(
        self, known: Iterable[Any], home: torch.device | None, placed: Container[str]
    ) -> None:
        super().__init__(known, home)
        self._placed = placed
        self._within: set[int] = set()  # the objects around the one that is being encoded

    def encode(self, value: Any, path: Path = ()) -> Any:
        if type(value) in PLAIN:
            return value
        if id(value) in self._within:
            raise ValueError(
                f"{_place(path)} is a {type(value).__name__} that holds itself; "
                "a cyclic state cannot be saved"
            )
        if (key := (id(value), torch.is_tensor(value) and self._is_placed(path))) not in self._memo:
            self._within.add(id(value))
            self._memo[key] = value, self._encoded(value, path)
            self._within.remove(id(value))
        return self._memo[key][1]

    def _encoded(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind in (torch.Tensor, torch.nn.Parameter) or is_lazy(value) or is_dtensor(value):
            return self._tensor(value, path)
        if kind in _SEQUENCES:
            return self._sequence(value, path)
        if len(path) == 1 and isinstance(value, dict) and id(value) in self._known:
            return self._mapping(dict(value), path)  # an entry is filled, so its class is no matter
        if kind in _MAPPINGS:
            return self._mapping(value, path)
        if kind is np.ma.MaskedArray:
            parts = [value.data, value.mask, value.fill_value, value.hardmask]
            return _tagged("masked array", [self.encode(part, path) for part in parts])
        is_array = kind in (np.ndarray, np.memmap)  # another subclass would come back plain
        if (is_array or isinstance(value, np.generic)) and not value.dtype.hasobject:
            return _tagged("numpy array" if is_array else "numpy scalar", np.asarray(value))
        if kind is bytes:
            return _tagged("bytes", value.hex())
        if kind in generators.KINDS and generators.can_be_made(state := generators.state_of(value)):
            return _tagged("generator", [generators.KINDS[kind], self.encode(state, (*path, 1))])
        if is_dataclass(value) or is_namedtuple(value):
            return self._record(value, path)
        return _tried(value, path)

    def _tensor(self, tensor: Any, path: Path) -> Any:
        if is_lazy(tensor):
            return _tagged(
                "lazy", "parameter" if type(tensor) is UninitializedParameter else "buffer"
            )
        if tensor.is_meta:
            raise TypeError(f"{_place(path)} is on the meta device, so it has no values to save")
        if is_dtensor(tensor) or self._is_placed(path):
            return tensor.detach()
        base: Any = self._known.get(id(base_of(tensor)))
        is_view = base is not None and base.dtype == tensor.dtype and base.is_contiguous()
        if is_view and not (tensor.is_conj() or tensor.is_neg()):
            offset = tensor.storage_offset() - base.storage_offset()
            return _tagged("view", [self.encode(base, path), tensor.shape, tensor.stride(), offset])
        if tensor.is_cpu:
            return tensor.detach()
        index = None if tensor.device == self._home else tensor.device.index
        return _tagged("device tensor", [tensor.detach(), tensor.device.type, index])

    def _sequence(self, value: Any, path: Path) -> Any:
        kind, items = type(value), list(value)
        if not PLAIN.issuperset(map(type, items)):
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
        elif _TAG not in value and all(type(key) in PLAIN for key in value):
            plain = type(value)(dict(items))
            if versions := layer_versions(value):
                set_layer_versions(plain, self.encode(versions, (*path, "layer versions")))
            return plain
        return _tagged(kind, [(self.encode(k, (*path, "key", k)), item) for k, item in items])

    def _record(self, value: Any, path: Path) -> Any:
        module, name = type(value).__module__, type(value).__qualname__
        if self._class(module, name) is None:
            raise TypeError(
                f"{_place(path)} is a {name}, a class that a resume could not find by that name; "
                "define it under its own name, at the top level of a module"
            )
        fields = list(value) if isinstance(value, tuple) else attributes_of(value)
        return _tagged("record", [module, name, self.encode(fields, path)])

    def _is_placed(self, path: Path) -> bool:
        """No optimizer moves a tensor `lr`, and no module its extra state."""
        return path[0] in self._placed and not str(path[1]).endswith(("param_groups", EXTRA_STATE))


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
            "without running code; keep tensors, arrays, numbers, text, generators, and lists, "
            "dicts and dataclasses of them, or make it an entry of the state itself, with "
            "state_dict and load_state_dict"
        ) from None


def mapped(encoded: Any, leaf: Leaf, path: Path = (), memo: Memo | None = None) -> Any:
    """With `leaf(path, value)` in the place of each tensor, array and `Same`."""
    if type(encoded) in PLAIN:
        return encoded
    memo = {} if memo is None else memo
    if id(encoded) not in memo:
        memo[id(encoded)] = encoded, _mapped(encoded, leaf, path, memo)
    return memo[id(encoded)][1]


def _mapped(encoded: Any, leaf: Leaf, path: Path, memo: Memo) -> Any:
    kind = type(encoded)
    if kind in (torch.Tensor, np.ndarray, Same) or is_dtensor(encoded):
        return leaf(path, encoded)
    if kind in (list, tuple) and not PLAIN.issuperset(map(type, encoded)):
        return kind(mapped(item, leaf, (*path, n), memo) for n, item in enumerate(encoded))
    if kind not in (dict, OrderedDict, Counter):
        return encoded
    if encoded.get(_TAG) == "same as rank":
        return leaf(path, Same(encoded["value"]))
    result = copy(encoded)
    for key, item in encoded.items():
        result[key] = mapped(item, leaf, (*path, key), memo)
    return result


class Decoder(_Coder):
    """Makes the values that were encoded. `tensor` gets each tensor, and each `Sharded`."""

    def __init__(self, known: Iterable[Any], home: torch.device | None, tensor: Leaf) -> None:
        super().__init__(known, home)
        self._tensor = tensor

    def decode(self, value: Any, path: Path = ()) -> Any:
        if type(value) in PLAIN:
            return value
        if id(value) not in self._memo:
            self._memo[id(value)] = value, self._decoded(value, path)
        return self._memo[id(value)][1]

    def _decoded(self, value: Any, path: Path) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(path, value)
        if type(value) in (list, tuple):
            return type(value)(self.decode(item, (*path, n)) for n, item in enumerate(value))
        if not isinstance(value, dict):
            return value
        if _TAG in value:
            return self._tagged(value[_TAG], value["value"], value.get("layout"), path)
        value = copy(value)
        for key, item in value.items():
            value[key] = self.decode(item, (*path, key))
        return value

    def _tagged(self, tag: str, content: Any, layout: Any, path: Path) -> Any:
        if tag == "shard":
            return self._tensor(path, Sharded(*content, layout=layout))  # type: ignore[misc]
        if tag == "device tensor":
            return content[0].to(device_for(self._home, *content[1:]))
        if tag == "view":
            base = self.decode(content[0], path)
            return base.as_strided(*content[1:3], base.storage_offset() + content[3])
        if tag == "lazy":
            return UninitializedParameter() if content == "parameter" else UninitializedBuffer()
        if tag == "masked array":
            data, mask, fill_value, hard = self.decode(content, path)
            return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=hard)
        if tag == "bytes":
            return bytes.fromhex(content)
        if tag.startswith("numpy"):  # in a file it is a tensor of bytes
            array = (
                np.load(io.BytesIO(content.numpy().data)) if torch.is_tensor(content) else content
            )
            return array if tag == "numpy array" else array[()]
        if tag == "generator":
            kind, state = self.decode(content, path)
            return generators.made(kind, state, lambda device: device_for(self._home, device))
        if tag == "record":
            return self._record(*content[:2], self.decode(content[2], path), path)  # type: ignore[call-arg]
        if tag == "deque":
            return deque(self.decode(content[0], path), content[1])
        if tag in ("set", "frozenset"):
            return (set if tag == "set" else frozenset)(self.decode(content, path))
        keys = [self.decode(key, path) for key, _ in content]
        items = {k: self.decode(v, (*path, k)) for k, (_, v) in zip(keys, content, strict=True)}
        if tag.startswith("defaultdict"):
            return defaultdict(_FACTORIES[tag.split()[1]], items)
        return {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}[tag](items)

    def _record(self, module: str, name: str, fields: Any, path: Path) -> Any:
        """Made with no call of its `__init__`."""
        if (kind := self._class(module, name)) is None:
            raise TypeError(
                f"{_place(path)} was saved as a {name} of the module {module}, and this program "
                "has no such dataclass or named tuple; import or define it before loading"
            )
        if issubclass(kind, tuple):
            return tuple.__new__(kind, fields)
        record = object.__new__(kind)
        for field in dataclasses.fields(kind):  # the script may have gained some since
            if field.name not in fields and field.default_factory is not dataclasses.MISSING:
                object.__setattr__(record, field.name, field.default_factory())
        for key, value in fields.items():
            object.__setattr__(record, key, value)
        return record


def device_for(home: torch.device | None, kind: str, index: int | None = None) -> torch.device:
    """Where a tensor goes that was saved from this device, on a machine that may lack it."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != kind:
        return torch.device("cpu")
    if index is not None and index < torch.accelerator.device_count():
        return torch.device(kind, index)
    return home if home is not None and home.type == kind else torch.device(kind)
