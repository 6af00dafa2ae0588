"""State as a private copy that `torch.load(weights_only=True)` can read, and back again."""

import io
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container
from copy import copy
from typing import Any

import numpy as np
import torch

from paceline.run.distributed.wrappers import imported

_TAG = "__paceline__"
_PLAIN = (type(None), bool, int, float, str, complex, torch.Size, torch.dtype, torch.device)
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}

Path = tuple[Any, ...]


class Encoder:
    """Copies state. The memory of one copy serves the next, which halves the time of copying."""

    def __init__(self) -> None:
        self._memory: dict[Path, torch.Tensor] = {}
        self._spare: dict[Path, torch.Tensor] = {}
        self._copied: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}
        self._shards: dict[str, Any] = {}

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
            self._spare, self._copied = {}, {}

    def _encode(self, value: Any, path: Path) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, imported("torch.distributed.tensor", "DTensor")):
            name = f"{len(self._shards)}:{'/'.join(map(str, path))}"
            self._shards[name] = value.detach().to("cpu", copy=True)
            return _tagged("shard", [name, list(value.shape), value.dtype])
        if kind in (torch.Tensor, torch.nn.Parameter):
            if self._shards_only and path[0] in self._placed:
                return None
            tensor = self._tensor(value.detach(), path)
            if value.is_cpu or path[0] in self._placed:
                return tensor
            return _tagged("device tensor", [tensor, value.device.type])
        if kind in (list, tuple, set, frozenset, deque):
            items = [self._encode(item, (*path, n)) for n, item in enumerate(value)]
            if kind is deque:
                return _tagged("deque", [items, value.maxlen])
            return kind(items) if kind in (list, tuple) else _tagged(kind.__name__, items)
        if kind in (dict, OrderedDict, Counter, defaultdict):
            return self._mapping(value, path)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            file = io.BytesIO()
            np.save(file, np.asarray(value))
            tag = "numpy array" if isinstance(value, np.ndarray) else "numpy scalar"
            return _tagged(tag, torch.frombuffer(file.getbuffer(), dtype=torch.uint8))
        if kind is bytes:
            return _tagged("bytes", value.hex())
        return _tried(value, path)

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
            return tensor.to("cpu", copy=True)
        form = (tensor.shape, tensor.stride(), tensor.dtype)
        identity = (tensor.device, tensor.data_ptr(), *form)  # tied weights are saved once
        if identity not in self._copied:
            memory = self._spare.pop((*path, *form), None)
            if memory is None:
                memory = _memory_like(tensor)
            self._memory[*path, *form] = memory.copy_(tensor, non_blocking=tensor.is_cuda)
            self._copied[identity] = tensor, memory
        return self._copied[identity][1]


def _memory_like(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes >= 2**22:
        # NumPy asks the system for huge pages, which are far quicker to touch for the first time.
        memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
        return memory.view(tensor.dtype).view(tensor.shape)
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)


def _tagged(tag: str, value: Any) -> dict[str, Any]:
    return {_TAG: tag, "value": value}


def _tried(value: Any, path: Path) -> Any:
    """A copy of anything else that torch can load safely, as after `add_safe_globals`."""
    try:
        return loads(dumps(value))
    except Exception:
        place = "state" + "".join(f"[{part!r}]" for part in path)
        raise TypeError(
            f"{place} is a {type(value).__qualname__}, which could not be loaded again without "
            "running code; keep tensors, arrays, numbers, text, and lists and dicts of them, "
            "or give it state_dict and load_state_dict and put it in the state itself"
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
