"""`_target_`: a call that is imported and checked now, and made later."""

import inspect
import json
import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.machinery import PathFinder
from inspect import Parameter
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import Subset, SubsetRandomSampler, WeightedRandomSampler

from paceline.config import datasets, numbers
from paceline.config.mistakes import Where, blamed_on, closest, suggestion
from paceline.config.numbers import Numbers
from paceline.data.sources.combined import Mix
from paceline.data.sources.episodes import Episodes
from paceline.timeline.samplers import InOrder, Shuffle, TokenBudget, Weighted
from paceline.timeline.splits import Tasks

Supplies = Mapping[str, Callable[[], Any]]

BALANCED = "balanced"

_MARKS = ("_target_", "_args_", "_partial_")
_SAMPLERS = (InOrder, Shuffle, Weighted, TokenBudget, SubsetRandomSampler, WeightedRandomSampler)
_TAKE_NUMBERS = (*_SAMPLERS, Tasks, Episodes, Subset)
_TORCH_LOSSES = ("torch.nn.modules.loss", "torch.nn.functional")
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class Call:
    """A target and its arguments, among which there may be further calls."""

    key: str
    target: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    partial: bool = False
    wanted: tuple[str, ...] = ()  # the arguments that were left for paceline to supply

    def arguments(self, supplies: Supplies) -> dict[str, Any]:
        """The keyword arguments, built, and with any lists of numbers checked against the data."""
        kwargs: dict[str, Any] = build(self.kwargs, supplies)
        with blamed_on(self.key):
            if self.target in (Episodes, Subset):
                supplies = datasets.arguments(kwargs.get("data", kwargs.get("dataset")))
            listed = {name: v for name, v in self.kwargs.items() if isinstance(v, Numbers)}
            if listed and "n" in supplies and (size := supplies["n"]()) is not None:
                indices = kwargs.get("indices")
                for name, values in listed.items():
                    if name == "indices":
                        values.check_bounds(size)
                    else:
                        values.check_count(size, None if indices is None else len(indices))
            return kwargs | {name: supplies[name]() for name in self.wanted}

    def build(self, supplies: Supplies) -> Any:
        """Make the call."""
        args, kwargs = build(self.args, supplies), self.arguments(supplies)
        if self.partial:
            return partial(self.target, *args, **kwargs) if args or kwargs else self.target
        with blamed_on(self.key):
            return self.target(*args, **kwargs)


def build(value: Any, supplies: Supplies | None = None) -> Any:
    """The value, with every call in it made."""
    if isinstance(value, Call):
        return value.build(supplies or {})
    if isinstance(value, Numbers):
        return value.values
    if isinstance(value, dict):
        return {name: build(each, supplies) for name, each in value.items()}
    if isinstance(value, list):
        return [build(each, supplies) for each in value]
    return value


def read_call(given: Any, where: Where, supplied: tuple[str, ...] = ()) -> Call:
    """A mapping with a `_target_`. It and the targets inside it can omit `supplied` arguments."""
    where = replace(where, supplied=supplied or where.supplied)
    if not isinstance(given, dict):
        raise ValueError(f"is {given!r}; {_advice(given, where)}")
    if "_target_" not in given:
        near = closest("_target_", map(str, given))
        raise ValueError(f"has no _target_{f'; is {near!r} meant to be it?' if near else ''}")
    args, is_partial = given.get("_args_", []), given.get("_partial_", False)
    if not isinstance(args, list) or not isinstance(is_partial, bool):
        raise ValueError("_args_ must be a list, and _partial_ true or false")
    kwargs = {name: value for name, value in given.items() if name not in _MARKS}
    target: Any = None
    with where.mistakes.noted((where / "_target_").key):
        target = _imported(given["_target_"], where)
    if target in _TAKE_NUMBERS or target is Mix:
        kwargs, args = dict(zip(_parameters(target) or (), args, strict=False)) | kwargs, []
    supplied = ("labels",) if target is Episodes else where.supplied
    for name, value in kwargs.items():
        with where.mistakes.noted((where / name).key):
            kwargs[name] = _read_argument(target, name, value, where / name)
    call = Call(where.key, target, _read_any(args, where / "_args_"), kwargs, is_partial)
    return replace(call, wanted=_check_arguments(call, supplied, where))


def _advice(given: Any, where: Where) -> str:
    """How to write a target in the place of this value."""
    with suppress(ValueError):
        _imported(given, where)
        return f"write it like {{_target_: {given}}}"
    if str(given).lower() in ("none", "false"):
        return "write it like {_target_: my_code.name}, or null for none"
    if where.key.startswith("data.") and isinstance(given, str):
        return (
            "data comes from a function: in my_code.py beside the config, write load(path), which "
            "returns a dataset or tensors (inputs, labels), and give "
            f"{{_target_: my_code.load, path: {json.dumps(given, ensure_ascii=False)}}}"
        )
    return "write it like {_target_: my_code.name}"


def read_function(given: Any, where: Where) -> Call:
    """The name of a function, or a call that makes one."""
    if not isinstance(given, str):
        return read_call(given, where)
    if given.lower() == "none":
        raise ValueError(f"is {given!r}; write null for none")
    is_class = isinstance(_imported(given, where), type)
    return read_call({"_target_": given, "_partial_": not is_class}, where)


def read_functions(given: Any, where: Where) -> Call | dict[str, Any]:
    """A function or, for the sources of a Mix or a Zip, a mapping from names to functions."""
    is_named = isinstance(given, dict) and given and not closest("_target_", map(str, given))
    if not is_named or not all(isinstance(v, dict | None) or "." in str(v) for v in given.values()):
        return read_function(given, where)
    functions = {}
    for name, each in given.items():
        with where.mistakes.noted((where / name).key):
            functions[name] = None if each is None else read_functions(each, where / name)
    return functions


def as_by_step(given: Any) -> Any:
    """`{0: 64, 2000: 256}` is short for a call of `by_step`."""
    if isinstance(given, dict) and given and all(str(step).isdecimal() for step in given):
        return {"_target_": "paceline.by_step", "values": {int(k): v for k, v in given.items()}}
    return given


def _read_argument(target: Any, name: str, value: Any, where: Where) -> Any:
    if target is Mix and name == "weights" and isinstance(value, dict):
        has_rows = all(isinstance(row, dict) for row in value.values())  # a name may be a number
        value = as_by_step(value) if has_rows else value
    is_torch_loss = getattr(target, "__module__", "") in _TORCH_LOSSES
    if is_torch_loss and name in ("weight", "pos_weight") and isinstance(value, list | int | float):
        return Call(where.key, torch.tensor, [value], {"dtype": torch.get_default_dtype()})
    is_call = isinstance(value, dict) and "_target_" in value
    if target not in _TAKE_NUMBERS or name not in numbers.KINDS or is_call or value is None:
        return _read_any(value, where)
    if target is Weighted and name == "weights" and str(value).lower() == BALANCED:
        return BALANCED
    if name == "labels" and isinstance(value, list):
        return value  # they may be text
    return numbers.read(name, value, where)


def _read_any(value: Any, where: Where) -> Any:
    if isinstance(value, list):
        return [_read_any(each, where / place) for place, each in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "_target_" not in value:
        return {name: _read_any(each, where / name) for name, each in value.items()}
    with where.mistakes.noted(where.key):
        return read_call(value, where)


def _imported(name: Any, where: Where) -> Any:
    """Import a dotted name. An error inside a module that exists is the user's own."""
    parts = name.replace(":", ".").split(".") if isinstance(name, str) else []
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise ValueError(f"is {name!r}; it must be a dotted name, such as my_code.Net")
    found: Any = None
    for depth, part in enumerate(parts):
        path, parent = ".".join(parts[: depth + 1]), ".".join(parts[:depth])
        if depth and hasattr(found, part):
            found = getattr(found, part)
            continue
        if not depth or hasattr(found, "__path__"):
            try:
                found = import_module(path)
                continue
            except ModuleNotFoundError as error:
                if error.name != path:
                    raise
        if depth:
            _check_is_not_hidden(parts[0], where)
            public = [each for each in dir(found) if not each.startswith("_")]
            raise ValueError(f"{parent} has no {part!r}; {suggestion(part, public)}")
        close = closest(part, (module.name for module in pkgutil.iter_modules()))
        hint = f"did you mean {close!r}?" if close else "install it, or put it beside the config"
        raise ValueError(f"there is no module {part!r}; {hint}")
    if not callable(found):
        kind = "a module" if isinstance(found, ModuleType) else f"a {type(found).__name__}"
        raise ValueError(f"{name} is {kind}; it must be a class or a function")
    return found


def _check_is_not_hidden(name: str, where: Where) -> None:
    """Python never imports the user's code.py, say, once it has a module of that name."""
    own = PathFinder.find_spec(name, [str(folder) for folder in where.folders])
    module = import_module(name)
    if own and own.origin and own.origin != getattr(module, "__file__", None):
        raise ValueError(f"{own.origin} is hidden by {module!r}; give your file another name")


def _parameters(target: Any) -> Mapping[str, Parameter] | None:
    with suppress(TypeError, ValueError):  # code in C may have no signature
        return inspect.signature(target).parameters
    return None


def _check_arguments(call: Call, supplied: tuple[str, ...], where: Where) -> tuple[str, ...]:
    """Check the arguments against the signature. Return those that paceline must supply."""
    if (parameters := _parameters(call.target)) is None:
        return ()
    title = getattr(call.target, "__name__", "the target")
    named = {name: each for name, each in parameters.items() if each.kind in _NAMED}
    takes_any = any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values())
    taken = {*list(parameters)[: len(call.args)], *call.kwargs}
    for name, value in call.kwargs.items():
        if name in named:
            _check_number(named[name], value, where / name)
        elif not (takes_any and isinstance(name, str)):
            known = [*named, *_MARKS] if str(name).strip("_") in ("args", "partial") else named
            (where / name).add(f"{title} has no such argument; {suggestion(name, known)}")
            taken.add(closest(name, named) or "")
    left = [name for name in named if name not in taken]
    if call.partial:
        return ()
    wanted = tuple(name for name in left if name in supplied)
    if missing := [n for n in left if n not in wanted and named[n].default is Parameter.empty]:
        is_function = not isinstance(call.target, type)
        hint = "; to pass the function itself, add `_partial_: true`" if is_function else ""
        where.add(f"{title} needs {', '.join(missing)}{hint}")
    return wanted


def _check_number(parameter: Parameter, value: Any, where: Where) -> None:
    """Text such as "0,1" would fail far from its cause, or not at all."""
    annotation = parameter.annotation
    kinds = getattr(annotation, "__args__", (annotation,))
    plain = all(isinstance(kind, type) and kind not in (str, object) for kind in kinds)
    numeric = plain and (int in kinds or float in kinds) and not isinstance(parameter.default, str)
    if numeric and isinstance(value, str):
        where.add(f"is the string {value!r}; write a number like 0.5 or 10000, without quotes")
