"""State as a private copy that `torch.load(weights_only=True)` can read, and back again."""

import io
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container
from copy import copy
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from paceline.run.distributed.wrappers import imported

_TAG = "__paceline__"
_PLAIN = {type(None), bool, int, float, str, complex, torch.Size, torch.dtype, torch.device}
_SEQUENCES = (list, tuple, set, frozenset, deque)
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}

Path = tuple[Any, ...]


class Encoder:
    """Copies state. The memory of one copy serves the next, which halves the time of copying."""

    def __init__(self) -> None:
        self._memory: dict[Path, torch.Tensor] = {}
        self._spare: dict[Path, torch.Tensor] = {}
        self._copied: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}
        self._shards: dict[str, Any] = {}
        self._within: set[int] = set()  # the containers around the value that is being encoded

    def encode(
        self, value: Any, placed: Container[str] = (), *, shards_only: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        """A copy, and the sharded tensors that were taken out of it. The last copy is now void.

        Entries named in `placed` move loaded tensors to their device themselves, as modules do.
        With `shards_only`, their other tensors are left out, for another rank will save them.
        """
        self._placed, self._shards_only = placed, shards_only
        self._spare, self._memory, self._shards = self._memory, {}, {}
        try:
            encoded = self._encode(value, ())
            for device in {tensor.device for tensor, _ in self._copied.values() if tensor.is_cuda}:
                torch.cuda.synchronize(device)
            return encoded, self._shards
        finally:
            self._spare, self._copied, self._within = {}, {}, set()

    def _encode(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if is_lazy(value):
            return _tagged("lazy", "parameter" if kind is UninitializedParameter else "buffer")
        if isinstance(value, torch.Tensor) and value.is_meta:
            raise TypeError(f"{_place(path)} is on the meta device, so it has no values to save")
        if isinstance(value, imported("torch.distributed.tensor", "DTensor")):
            name = f"{len(self._shards)}:{'/'.join(map(str, path))}"
            self._shards[name] = self._whole(value.detach())
            return _tagged("shard", [name, list(value.shape), value.dtype])
        if kind in (torch.Tensor, torch.nn.Parameter):
            if self._shards_only and path[0] in self._placed:
                return None
            tensor = self._tensor(value.detach(), path)
            if value.is_cpu or path[0] in self._placed:
                return tensor
            return _tagged("device tensor", [tensor, value.device.type])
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
            return _tagged("masked array", [self._encode(part, path) for part in parts])
        is_array = kind in (
            np.ndarray,
            np.memmap,
        )  # another subclass would come back as a plain one
        if (is_array or isinstance(value, np.generic)) and not value.dtype.hasobject:
            return _tagged("numpy array" if is_array else "numpy scalar", self._array(value))
        if kind is bytes:
            return _tagged("bytes", value.hex())
        return _tried(value, path)

    def _sequence(self, value: Any, path: Path) -> Any:
        kind, items = type(value), list(value)
        if not _PLAIN.issuperset(map(type, items)):
            items = [self._encode(item, (*path, n)) for n, item in enumerate(items)]
        if kind is deque:
            return _tagged("deque", [items, value.maxlen])
        return kind(items) if kind in (list, tuple) else _tagged(kind.__name__, items)

    def _mapping(self, value: Any, path: Path) -> Any:
        items = [(key, self._encode(item, (*path, key))) for key, item in value.items()]
        kind = type(value).__name__
        if isinstance(value, defaultdict):
            if value.default_factory not in _FACTORIES.values():
                return _tried(value, path)
            kind = f"defaultdict {value.default_factory.__name__}"  # type: ignore[union-attr]
        elif _TAG not in value and all(type(key) in _PLAIN for key in value):
            plain = type(value)(dict(items))
            if hasattr(value, "_metadata"):  # the versions of a module's layers
                plain._metadata = self._encode(value._metadata, (*path, "_metadata"))
            return plain
        return _tagged(kind, [(self._encode(k, (*path, "key", k)), item) for k, item in items])

    def _tensor(self, tensor: torch.Tensor, path: Path) -> torch.Tensor:
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            return self._whole(tensor)
        form = (tensor.shape, tensor.stride(), tensor.dtype)
        # Tied weights are saved once. `z.conj()` has the memory of `z`, but other values.
        identity = (tensor.device, tensor.data_ptr(), tensor.is_conj(), tensor.is_neg(), *form)
        if identity not in self._copied:
            memory = self._spare.pop((*path, *form), None)
            if memory is None:
                memory = _memory_like(tensor)
            self._memory[*path, *form] = memory.copy_(tensor, non_blocking=tensor.is_cuda)
            self._copied[identity] = tensor, memory
        return self._copied[identity][1]

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to("cpu", copy=True)

    def _array(self, array: Any) -> Any:
        file = io.BytesIO()
        np.save(file, np.asarray(array))
        return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


class _DryRun(Encoder):
    """Goes through all of the state, but copies no tensor or array."""

    def _tensor(self, tensor: torch.Tensor, path: Path) -> torch.Tensor:
        return tensor

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def _array(self, array: Any) -> Any:
        return array


def check(value: Any) -> None:
    """Raise what encoding it would."""
    _DryRun().encode(value)


def _memory_like(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes >= 2**22:
        # NumPy asks the system for huge pages, which are far quicker to touch for the first time.
        memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
        return memory.view(tensor.dtype).view(tensor.shape)
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)


def _tagged(tag: str, value: Any) -> dict[str, Any]:
    return {_TAG: tag, "value": value}


def _place(path: Path) -> str:
    return "state" + "".join(f"[{part!r}]" for part in path)


def _tried(value: Any, path: Path) -> Any:
    """A copy of anything else that torch can load safely, as after `add_safe_globals`."""
    try:
        return loads(dumps(value))
    except Exception:
        raise TypeError(
            f"{_place(path)} is a {type(value).__qualname__}, which could not be loaded again "
            "without running code; keep tensors, arrays, numbers, text, and lists and dicts of "
            "them, or give it state_dict and load_state_dict and put it in the state itself"
        ) from None


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def decode(value: Any, tensor: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """The value that was encoded. `tensor` gets each tensor, or a shard's (name, shape, dtype)."""
    if isinstance(value, torch.Tensor):
        return tensor(path, value)
    if type(value) in (list, tuple):
        return type(value)(decode(item, tensor, (*path, n)) for n, item in enumerate(value))
    if not isinstance(value, dict):
        return value
    if _TAG not in value:
        value = copy(value)
        for key, item in value.items():
            value[key] = decode(item, tensor, (*path, key))
        return value

    tag, content = value[_TAG], value["value"]
    if tag == "shard":
        return tensor(path, content)
    if tag == "device tensor":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return content[0].to(
            content[1] if accelerator and accelerator.type == content[1] else "cpu"
        )
    if tag == "lazy":
        return UninitializedParameter() if content == "parameter" else UninitializedBuffer()
    if tag == "masked array":
        data, mask, fill_value, hard = decode(content, tensor, path)
        return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=hard)
    if tag == "bytes":
        return bytes.fromhex(content)
    if tag.startswith("numpy"):
        array = np.load(io.BytesIO(content.numpy().data))
        return array if tag == "numpy array" else array[()]
    if tag == "deque":
        return deque(decode(content[0], tensor, path), content[1])
    if tag in ("set", "frozenset"):
        return (set if tag == "set" else frozenset)(decode(content, tensor, path))
    items = {}
    for key, item in content:
        key = decode(key, tensor, path)
        items[key] = decode(item, tensor, (*path, key))
    if tag.startswith("defaultdict"):
        return defaultdict(_FACTORIES[tag.split()[1]], items)
    return {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}[tag](items)
