"""Noticing that the loop has changed a dataset, transform or collate that workers have copied."""

import ctypes
import dis
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakSet

import numpy as np
import torch

from paceline.data.contents import (
    GENERATORS,
    MISSING,
    SAMPLED,
    SCALARS,
    Place,
    container_type,
    namespace,
    nearest,
    walk,
)

_MOST_CHECKS = 1000
_MOST_ELEMENTS = 2048  # of a larger array, about so many are compared
_READING = ("set_epoch", "__getitem__", "__getitems__", "__len__", "__call__", "forward")

Check = Callable[[], Any]  # gives something true once its part has changed

_live: "WeakSet[Snapshot]" = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_live.clear)


class Snapshot:
    """Some named objects as they are now. Large containers and arrays are sampled."""

    def __init__(self, **roots: Any) -> None:
        self._checks: list[tuple[str, Check]] = []
        self._assigned: set[str] = set()  # attributes that reading assigns to
        self._relevant: dict[int, set[str]] = {}  # of a method's object, by the id of its __dict__
        self._roots = {id(root) for root in roots.values()}
        walk(roots, self._visit)
        self._checks = nearest(self._checks, _MOST_CHECKS)
        _live.add(self)

    def changed(self) -> str | None:
        """The path of something that has changed since, such as "dataset.level"."""
        for path, check in self._checks:
            if found := check():
                path = f"{path}.{found}" if isinstance(found, str) else path
                return path.replace(".__self__", "").replace(".__class__", "")
        return None

    def _visit(self, place: Place) -> bool | None:
        path, _, owner, name, value = place
        name = getattr(name, "__name__", name) if path[-1] != "]" else None
        relevant = self._relevant.get(id(owner))
        if name in self._assigned or (relevant is not None and name not in relevant):
            return False
        if str(name).startswith("_") and "cache" in str(name):
            return False
        if type(owner) is not tuple:
            self._checks.append((path, partial(_is_replaced, place)))
        if issubclass(type(value), SCALARS):
            return None
        if is_shared(value):
            return False
        if (summary := _summary(value)) is not None:
            self._checks.append((path, lambda: _summary(value) != summary))
        if type(value) is MethodType and id(value.__self__) not in self._roots:
            # Its object may be a whole trainer, of which the method needs little.
            if own := namespace(value.__self__):
                self._relevant[id(own)] = _names_used(type(value.__self__), value.__func__)
        elif type(value) is not FunctionType and (own := namespace(value)) is not None:
            kind: Any = type(value)
            self._assigned |= _assigned_by_reading(kind)
            if id(own) not in self._relevant:
                added = partial(_added, kind, own, set(own), self._assigned)
                self._checks.append((path, added))
        return None


@contextmanager
def excused() -> Iterator[None]:
    """What this block changes, such as a cache that reading fills, is not the loop's doing."""
    before = [(snapshot, [check() for _, check in snapshot._checks]) for snapshot in _live]
    try:
        yield
    finally:
        for snapshot, earlier in before:
            kept = []
            for (path, check), was in zip(snapshot._checks, earlier, strict=False):
                while not was and isinstance(now := check(), str):
                    snapshot._assigned.add(now)
                if was or not now:
                    kept.append((path, check))
            snapshot._checks = kept


def is_shared(value: Any) -> bool:
    """Whether it is made to be shared between processes, so that workers must not copy it."""
    if issubclass(type(value), torch.Tensor):
        return bool(value.is_cpu and value.layout is torch.strided and value.is_shared())
    if issubclass(type(value), ctypes._SimpleCData | ctypes.Array | ctypes.Structure):
        return hasattr(value, "_wrapper")  # a RawValue or RawArray
    package, _, module = str(type(value).__module__).partition(".")
    return package == "multiprocessing" and module in ("sharedctypes", "synchronize", "queues")


def _is_replaced(place: Place) -> bool:
    now = place.get(place.owner, place.name)
    return now is not place.value and not _is_equal(now, place.value, 3)


def _is_equal(new: Any, old: Any, depth: int) -> bool:
    """Whether a value has been replaced by one that is as good. When in doubt, it has not."""
    kind = type(old)
    if new is old or type(new) is not kind or not depth:
        return new is old
    if issubclass(kind, SCALARS) or kind is MethodType:
        return bool(new == old)
    if kind in (list, tuple, dict) and len(new) == len(old) <= SAMPLED:
        pairs = zip(*((x.items() if kind is dict else x) for x in (new, old)), strict=True)
        return all(_is_equal(ours, theirs, depth - 1) for ours, theirs in pairs)
    return issubclass(kind, GENERATORS)  # it is seeded for each sample anyway


def _added(kind: type, own: dict[str, Any], known: set[str], assigned: set[str]) -> str | None:
    """An attribute that an object has gained, as by `self.level += 1` on a class attribute."""
    for name in sorted(own.keys() - known - assigned, key=str):
        inherited = getattr(kind, str(name), MISSING)
        is_cached = hasattr(inherited, "__set_name__")  # a cached_property
        is_private = inherited is MISSING and str(name).startswith("_")
        if isinstance(name, str) and not (is_cached or is_private):
            return name
    return None


def _summary(value: Any) -> Any:
    """Something that differs after a change in place, or None."""
    if kind := container_type(value):
        if kind is set and len(value) <= SAMPLED:
            return frozenset(value)
        return None if kind is tuple else kind.__len__(value)
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return value.shape, None if value.is_inference() else value._version
    if issubclass(kind, np.ndarray):
        base = value
        while isinstance(base, np.ndarray) and base.base is not None:
            base = base.base
        if not isinstance(base, np.ndarray | torch.Tensor) or is_shared(base):
            return None  # a file or shared memory, which workers see change
        step = value.size // _MOST_ELEMENTS | 1  # odd, so as to meet every column
        return value.shape, np.asarray(value).flat[::step].tobytes()
    if str(kind.__module__).startswith("pandas") and hasattr(kind, "iloc"):
        rows = value.iloc[:: len(value) // SAMPLED + 1].to_numpy().ravel()[:_MOST_ELEMENTS]
        return value.shape, repr([cell for cell in rows.tolist() if isinstance(cell, SCALARS)])
    return None


@lru_cache(maxsize=1024)
def _assigned_by_reading(kind: type) -> frozenset[str]:
    """The attributes that `set_epoch`, `__getitem__` and the like set, whoever calls them."""
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    functions = [
        member.fget if isinstance(member, property) else member
        for name, member in members
        if name in _READING or isinstance(member, property)
    ]
    return frozenset(
        instruction.argval
        for function in functions
        if isinstance(function, FunctionType)
        for instruction in dis.get_instructions(function)
        if instruction.opname == "STORE_ATTR"
    )


def _names_used(kind: type, method: Any) -> set[str]:
    """The names in a method, and in the methods of its class that it refers to."""
    names: set[str] = set()
    pending = [getattr(method, "__code__", None)]
    while pending:
        if (code := pending.pop()) is not None:
            pending += [inner for inner in code.co_consts if isinstance(inner, type(code))]
            for name in set(code.co_names) - names:
                names.add(name)
                member = getattr(kind, name, None)
                pending.append(getattr(getattr(member, "fget", member), "__code__", None))
    return names | {"_modules", "_parameters", "_buffers"} if "forward" in dir(kind) else names
