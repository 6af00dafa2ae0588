"""A dataset around a `Mix`, a `Zip` or `Shards` hides their order from the plan: finding one."""

import dis
import inspect
import warnings
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

from paceline.data.contents import CONTAINERS, SCALARS, Place, walk
from paceline.data.sources.combined import Mix, Zip, leaves_of
from paceline.data.sources.indexed import without_subsets
from paceline.data.sources.packed import Packed
from paceline.data.sources.shards import Shards
from paceline.timeline.not_exact import NotExact

# Where reading a sample starts, and how an object, a method or a function leads on to more.
_READING = ("__getitem__", "__getitems__", "__call__")
_LEADING = ("__class__", "__self__", "__func__", "__defaults__")
_Source = Mix | Zip | Shards | Packed


def warn_if_wrapped(data: Any, *, is_sampled: bool) -> None:
    """Warn if the data, or one of its sources, reads from something whose order is then lost."""
    sources = [("dataset", data, is_sampled)]
    if isinstance(data, Mix | Zip):
        first = next(iter(data._sources))  # of a Zip, a sampler orders only this one
        sources = [
            (".".join(names), source, is_sampled and (isinstance(data, Mix) or names[0] == first))
            for names, _, _, source in leaves_of(data)
        ]
    for name, source, has_sampler in sources:
        wrapper, _ = without_subsets(source)
        for place in _read_by(wrapper, name):
            if loss := _loss(place.value, has_sampler):
                kind = type(place.value).__name__
                other = ", or wrap each of its sources" * isinstance(place.value, Mix | Zip)
                warnings.warn(
                    f"{place.path} is a {kind} inside a {type(wrapper).__name__}, which the plan "
                    f"reads as any other dataset, so {loss}; give the plan the {kind} itself, and "
                    f"change its samples with Plan(transform=...){other}",
                    NotExact,
                    stacklevel=3,
                )
                return


def _loss(data: Any, has_sampler: bool) -> str | None:
    """What a plan misses if it reads this through a wrapper."""
    if isinstance(data, Zip):
        return "its sources are not read side by side"
    if isinstance(data, Mix):
        if not data._is_plain:
            return "its weights, length and per_batch are ignored"
        return next(filter(None, (_loss(s, has_sampler) for s in data._sources.values())), None)
    blocks = data._blocks if isinstance(data, Shards | Packed) and not has_sampler else None
    # Local tar and JSON Lines are as quick in any order, and so is what the cache can hold.
    if blocks and blocks.cached_bytes > blocks._cache.size:
        return "it is not shuffled by blocks, and a whole block is fetched for every few samples"
    return None


def _read_by(wrapper: Any, root: str) -> list[Place]:
    """The sources that it reads from, as far as its code shows. None of that code is run.

    The search follows only attributes that `__getitem__` names, itself or in what it calls. So a
    Mix that the dataset merely holds, in a config or in its owner, is not found.
    """
    found: list[Place] = []
    names = {*_READING, *_LEADING}

    def visit(place: Place) -> bool | None:
        path, value = place.path, place.value
        is_named = path == root or path.endswith("]") or path.rpartition(".")[2] in names
        if not is_named or issubclass(type(value), SCALARS):
            return False
        if path != root and issubclass(type(value), _Source):
            # Of a dict of splits, it may read another one.
            if "['" not in path.removeprefix(root) or len(value) == len(wrapper):
                found.append(place)
            if not isinstance(value, Packed):
                return False
        if type(value) is FunctionType:
            found.extend(place._replace(path=name, value=own) for name, own in _globals_of(value))
        _add_names(value, names)
        return None

    if type(wrapper) not in CONTAINERS:
        walk({root: wrapper}, visit)
    return found


def _globals_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The sources that it uses as global variables."""
    for code in _codes_in(function.__code__):
        for name in code.co_names:
            if issubclass(type(value := function.__globals__.get(name)), _Source):
                loads = (i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")
                if name in loads:  # and is not just an attribute of the same name
                    yield name, value


def _add_names(value: Any, names: set[str]) -> None:
    """Add those in a function, or in the methods of an object that are named already."""
    if type(value) is FunctionType:
        names.update(_names_in(value.__code__))
        return
    members = [vars(base) for base in type(value).__mro__ if base.__module__ != "builtins"]
    new = set(names) if members else set()
    while new:
        methods = [own[name] for own in members for name in new & own.keys()]
        new = {name for method in methods for name in _names_in(_code_of(method))} - names
        names |= new


def _code_of(member: Any) -> Any:
    """That of a method or a property, under any decorators."""
    if type(member) is property:
        member = member.fget
    elif type(member) is cached_property:
        member = member.func
    return getattr(inspect.unwrap(member), "__code__", None) if inspect.isroutine(member) else None


def _names_in(code: Any) -> Iterator[str]:
    return (name for each in _codes_in(code) for name in (*each.co_names, *each.co_freevars))


def _codes_in(code: Any) -> Iterator[CodeType]:
    """It, and its comprehensions and inner functions."""
    if type(code) is CodeType:
        yield code
        for constant in code.co_consts:
            yield from _codes_in(constant)
