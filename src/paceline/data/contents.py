"""What a dataset, transform or collate holds: a bounded walk that runs none of the user's code.

The bounds are counts, so equal objects give the same walk in every process.
"""

import ctypes
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from pathlib import PurePath
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

SAMPLED = 64  # of a longer container, about so many entries are looked at
_MOST_SETTINGS = 256  # a dict of up to so many is no data, and is looked at in full
_DEEPEST = 12
_MOST_VALUES = 100_000
_MOST_ENTRIES = 4096  # of a long container whose sample has shown something

MISSING = object()
SCALARS = (str, bytes, int, float, complex, type(None), range, PurePath, np.generic)
GENERATORS = (
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
    random.Random,
    torch.Generator,
)
CONTAINERS = (list, tuple, deque, dict, set, frozenset)
_LEAVES = (*SCALARS, *GENERATORS, np.ndarray, torch.Tensor, ModuleType)
# Other objects of the standard library, such as loggers, lead to everything in the process.
_NAMESPACES = {"types", "argparse", "collections", "_thread"}

T = TypeVar("T", bound=tuple[Any, ...])
Getter = Callable[[Any, Any], Any]


class Reference(NamedTuple):
    """Where a value is held. `get(owner, name)` gives what is there now, or MISSING."""

    path: str  # such as "dataset.transforms[2].p"
    get: Getter
    owner: Any
    name: Any
    value: Any


def walk(roots: dict[str, Any], visit: Callable[[Reference], bool | None]) -> None:
    """Call `visit` on the roots and on what they hold.

    It returns True for a find, and False to stay out of a value. A long container is sampled, and
    is gone through only if the sample has a find.
    """
    depths: dict[int, tuple[int, Any]] = {}  # keeps each value alive, so that its id stays its own
    left = _MOST_VALUES

    def enter(place: Reference, depth: int) -> bool:
        nonlocal left
        left -= 1
        value = place.value
        if left < 0 or (found := visit(place)) is False:
            return False
        if found or issubclass(type(value), _LEAVES) or depth == _DEEPEST:
            return bool(found)
        if id(value) in depths and depths[id(value)][0] <= depth:
            return False
        depths[id(value)] = depth, value
        finds = sum(enter(part, depth + 1) for part in _attributes(place.path, value))
        if kind := container_type(value):
            entries = partial(_entries, place.path, value, kind)
            inside = sum(enter(part, depth + 1) for part in entries(SAMPLED))
            if inside and kind.__len__(value) > SAMPLED:
                inside = sum(enter(part, depth + 1) for part in entries(_MOST_ENTRIES)) + 1
            finds += inside
        return finds > 0

    for name, root in roots.items():
        left = _MOST_VALUES
        enter(Reference(name, _item, roots, name, root), 0)


def nearest(found: list[T], most: int) -> list[T]:
    """Of tuples that start with a path, those nearest to the roots. Settings come before data."""
    return sorted(found, key=lambda item: item[0].count(".") + 2 * item[0].count("["))[:most]


def is_shared(value: Any) -> bool:
    """Whether it is made to be shared between processes, so that workers must not copy it."""
    if issubclass(type(value), torch.Tensor):
        return bool(value.is_cpu and value.layout is torch.strided and value.is_shared())
    if issubclass(type(value), ctypes._SimpleCData | ctypes.Array | ctypes.Structure):
        return hasattr(value, "_wrapper")  # a RawValue or RawArray
    package, _, module = str(type(value).__module__).partition(".")
    return package == "multiprocessing" and module in ("sharedctypes", "synchronize", "queues")


def container_type(value: Any) -> Any:
    """The built-in container that it is or extends, whose methods are safe to call; or None."""
    kind: Any = type(value)
    return _container_type(kind)


@lru_cache(maxsize=1024)
def _container_type(kind: Any) -> Any:
    return next((base for base in CONTAINERS if issubclass(kind, base)), None)


def namespace(value: Any) -> dict[str, Any] | None:
    """The `__dict__` of an object that the walk enters."""
    kind: Any = type(value)
    if _is_open(kind) and not issubclass(kind, (*_LEAVES, type)):
        with suppress(AttributeError, TypeError):
            own = kind.__getattribute__(value, "__dict__")
            return own if isinstance(own, dict) else None
    return None


def is_sampled(value: Any) -> bool:
    """Whether it is a container that the walk sees only some entries of."""
    kind = container_type(value)
    return bool(kind) and kind.__len__(value) > (_MOST_SETTINGS if kind is dict else SAMPLED)


def _entries(path: str, value: Any, kind: Any, most: int) -> Iterator[Reference]:
    size = kind.__len__(value)
    if kind is dict:
        items = islice(dict.items(value), size if size <= _MOST_SETTINGS else most)
        # A key that is not text may be an address or a worker's id, so its place stands for it.
        for at, (name, part) in enumerate(list(items)):
            yield Reference(
                f"{path}[{name if type(name) is str else at!r}]", _item, value, name, part
            )
    elif kind in (set, frozenset):  # their order differs from process to process
        for part in list(kind.__iter__(value)) if size <= most else ():
            yield Reference(f"{path}{{}}", _fixed, part, None, part)
    else:
        spread = (at * (size - 1) // (most - 1) for at in range(most))
        for at in range(size) if size <= most else spread:
            yield Reference(f"{path}[{at}]", _item, value, at, _item(value, at))


def _attributes(path: str, value: Any) -> Iterator[Reference]:
    kind: Any = type(value)
    if kind is FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if name != "__class__":
                yield Reference(f"{path}.{name}", _cell, cell, name, _cell(cell, name))
        names: tuple[str, ...] = ("__defaults__", "__kwdefaults__")
    elif kind is MethodType:
        names = ("__self__", "__func__")
    elif kind is BuiltinMethodType or kind.__name__ == "cython_function_or_method":
        names = ("__self__",)
    elif issubclass(kind, partial):
        names = ("func", "args", "keywords")
    else:
        names = ("__func__",) if kind in (staticmethod, classmethod) else ()
    for name in names:
        if (part := _attribute(value, name)) is not None:
            yield Reference(f"{path}.{name}", _attribute, value, name, part)
    if issubclass(kind, type):
        for base in filter(_is_users, value.__mro__):
            for name, part in sorted(vars(base).items()):
                if not name.startswith("__") or type(part) is FunctionType:
                    yield Reference(f"{path}.{name}", _class_attribute, base, name, part)
    elif _is_open(kind):
        own = namespace(value) or {}
        for name in sorted(own, key=str):
            yield Reference(f"{path}.{name}", _item, own, name, _item(own, name))
        for slot in _slots(kind):
            yield Reference(f"{path}.{slot.__name__}", _slot, value, slot, _slot(value, slot))
        if _is_users(kind):
            yield Reference(f"{path}.__class__", _fixed, kind, None, kind)


@lru_cache(maxsize=1024)
def _is_open(kind: Any) -> bool:
    module = str(kind.__module__)
    package = module.partition(".")[0]
    if package == "paceline":
        return module.startswith("paceline.data.sources") and not module.endswith("shard_tokens")
    standard = package in sys.stdlib_module_names and package not in _NAMESPACES
    return kind is FunctionType or not (standard or package == "pandas")


@lru_cache(maxsize=1024)
def _is_users(kind: Any) -> bool:
    """Whether a class is the user's own. A library's class attributes are module-level state."""
    return _is_open(kind) and is_users_module(str(kind.__module__))


def is_users_module(name: str) -> bool:
    file, package = str(getattr(sys.modules.get(name), "__file__", "")), name.partition(".")[0]
    return not ("-packages" in file or package == "paceline" or package in sys.stdlib_module_names)


@lru_cache(maxsize=1024)
def _slots(kind: Any) -> list[Any]:
    members = (m for base in kind.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return [member for member in members if type(member) is MemberDescriptorType]


def _item(owner: Any, name: Any) -> Any:
    if isinstance(owner, dict):
        return dict.get(owner, name, MISSING)
    kind = container_type(owner)
    return kind.__getitem__(owner, name) if name < kind.__len__(owner) else MISSING


def _attribute(owner: Any, name: str) -> Any:
    return getattr(owner, name, None)


def _class_attribute(owner: type, name: str) -> Any:
    return vars(owner).get(name, MISSING)


def _slot(owner: Any, slot: Any) -> Any:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return MISSING


def _cell(cell: Any, _: str) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _fixed(value: Any, _: None) -> Any:
    return value
