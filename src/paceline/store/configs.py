"""A run's hyperparameters: as plain data, as dotted keys, and where they differ."""

import dataclasses
import inspect
import json
import operator
import os
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import takewhile
from types import SimpleNamespace
from typing import Any

from paceline.store.files import read_json
from paceline.store.folder import Folder
from paceline.store.secrets import masked

Config = dict[str, Any]

_MOST_VALUES = 100_000
_DEEPEST = 50
_MOST_PARTS, _DEEPEST_PART = 100, 5  # of an object that is described by its attributes
ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def as_data(config: Any) -> Config:
    """JSON data that is the same in every process which is given the same values. No secrets."""
    if _fields(config) is None:
        raise TypeError(
            f"config is a {type(config).__name__}; it must be a dict, a dataclass or an argparse "
            "namespace"
        )
    left = _MOST_VALUES

    def plain(value: Any, depth: int) -> Any:
        nonlocal left
        left -= 1
        if left < 0 or depth > _DEEPEST:
            raise ValueError(
                f"config holds more than {_MOST_VALUES:,} values, or holds itself; give only "
                "hyperparameters, and a path or a name in the place of data"
            )
        if (fields := _fields(value)) is not None:
            return {_text(key): plain(part, depth + 1) for key, part in fields.items()}
        if isinstance(value, Enum):
            return plain(value.value, depth + 1)
        if hasattr(type(value), "tolist"):
            return plain(value.tolist(), depth + 1)
        if isinstance(value, Set):
            return sorted((plain(part, depth + 1) for part in value), key=json.dumps)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
            return [plain(part, depth + 1) for part in value]
        return value if isinstance(value, int | float | None) else _text(value)

    return masked(dict(plain(config, 0)))


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "model_fields"):  # pydantic's
        return dict(value)
    return None


def _text(value: Any) -> str:
    return os.fsdecode(value) if isinstance(value, str | os.PathLike) else _described(value, 0)


def _described(value: Any, depth: int) -> str:
    """As in "Aug(p=0.1)": an object's own text, or its attributes if that hides them."""

    def inner(part: Any) -> str:
        return repr(part) if isinstance(part, str) else _described(part, depth + 1)

    is_container = isinstance(value, list | tuple | Set | Mapping)
    if depth > _DEEPEST_PART or (is_container and len(value) > _MOST_PARTS):
        return type(value).__name__
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{inner(key)}: {inner(part)}" for key, part in value.items()) + "}"
    if is_container:
        parts = sorted(map(inner, value)) if isinstance(value, Set) else map(inner, value)
        return f"[{', '.join(parts)}]"
    if isinstance(value, partial):
        arguments = [f"{name}={inner(part)}" for name, part in value.keywords.items()]
        return f"partial({', '.join([*map(inner, (value.func, *value.args)), *arguments])})"
    if inspect.ismethod(value):
        return f"{inner(value.__self__)}.{value.__name__}"
    if hasattr(value, "__qualname__"):
        return str(value.__qualname__)
    text = str(value)
    if not (ADDRESS.search(text) or "()" in text) or not (attributes := _attributes(value)):
        return ADDRESS.sub("", text)
    return f"{type(value).__name__}({', '.join(f'{n}={inner(v)}' for n, v in attributes.items())})"


def _attributes(value: Any) -> dict[str, Any]:
    """Those that may be settings: not a module's mode and weights, nor private text or blanks."""
    own = object.__getstate__(value)
    own = {**(own[0] or {}), **own[1]} if isinstance(own, tuple) else own  # with its __slots__
    return {
        name.lstrip("_"): part
        for name, part in (own.items() if isinstance(own, dict) else ())
        if name not in ("training", "_parameters", "_buffers")
        and not (name.startswith("_") and (isinstance(part, str | bytes) or _is_blank(part)))
    }


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, dict | list | set) and not value)


def read(folder: Folder) -> Config:
    """What the folder has recorded, if anything."""
    if folder.hyperparameters.exists():
        return masked(read_json(folder.hyperparameters))
    return of_tree(saved_by_train(folder))


def saved_by_train(folder: Folder) -> dict[str, Any]:
    """config.yaml, if it is from `paceline train`. A script may have put its own there."""
    if not folder.config.is_file():
        return {}
    import yaml

    with suppress(yaml.YAMLError):
        tree = yaml.safe_load(folder.config.read_bytes())
        if isinstance(tree, dict) and {"folders", "model", "data"} <= tree.keys():
            return tree
    return {}


def of_tree(tree: Mapping[str, Any]) -> Config:
    """The hyperparameters in a config of `paceline train`."""
    if isinstance(run := tree.get("run"), Mapping):  # where results go is no hyperparameter
        tree = {**tree, "run": {k: v for k, v in run.items() if k not in ("sinks", "mirror")}}
    return as_data({key: value for key, value in tree.items() if key != "folders"})


def flat(config: Config) -> Config:
    """With keys such as "optimizer.lr". A list of dicts is numbered; any other is one value."""
    found: Config = {}
    for key, value in config.items():
        if isinstance(value, list) and any(isinstance(part, dict) for part in value):
            value = {str(place): part for place, part in enumerate(value)}
        if isinstance(value, dict) and value:
            found |= {f"{key}.{inner}": part for inner, part in flat(value).items()}
        else:
            found[key] = value
    return found


def differing(configs: Sequence[Config]) -> list[Config]:
    """Each config, flat, without the keys in which all agree. An empty one has no say."""
    flats = [flat(config) for config in configs]
    known = [each for each in flats if each]
    keys = {
        key
        for key in set().union(*known)
        if not all(key in each and _same(each[key], known[0].get(key)) for each in known)
    }
    return [{key: value for key, value in each.items() if key in keys} for each in flats]


def changes(old: Config, new: Config) -> str:
    """As in "lr (0.1, now 0.01), seed (unset, now 3)". It is empty if there are none."""
    before, after = differing([old, new])
    shown = {key: side_by_side(_json(before, key), _json(after, key)) for key in before | after}
    return ", ".join(f"{key} ({was}, now {now})" for key, (was, now) in shown.items())


def _json(config: Config, key: str) -> str:
    return json.dumps(config[key], ensure_ascii=False) if key in config else "unset"


def side_by_side(one: str, other: str, *, width: int = 60) -> tuple[str, str]:
    """Two texts that are too long to show, each cut to the place where they begin to differ."""
    same = sum(takewhile(bool, map(operator.eq, one, other)))
    start = max(same - width // 2, 0)
    start *= max(len(one), len(other)) > width

    def cut(text: str) -> str:
        return "..." * (start > 0) + text[start:][:width] + "..." * (len(text) > start + width)

    return cut(one), cut(other)


def _same(one: Any, other: Any) -> bool:
    return bool(one == other) or json.dumps(one) == json.dumps(other)  # NaN is equal to NaN here
