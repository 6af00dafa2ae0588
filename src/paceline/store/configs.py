"""A run's hyperparameters: as plain data, as dotted keys, and where they differ."""

import dataclasses
import json
import os
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any

from paceline.store.files import read_json
from paceline.store.folder import Folder

Config = dict[str, Any]

_MOST_VALUES = 100_000
_DEEPEST = 50
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def as_data(config: Any) -> Config:
    """JSON data that is the same in every process which is given the same values."""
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

    return dict(plain(config, 0))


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
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, partial):
        return f"partial({_text(value.func)}, {value.args}, {value.keywords})"
    if hasattr(value, "__qualname__"):
        return str(value.__qualname__)
    return _ADDRESS.sub("", str(value))


def read(folder: Folder) -> Config:
    """What the folder has recorded, if anything."""
    if folder.hyperparameters.exists():
        return read_json(folder.hyperparameters)
    return of_tree(saved_by_train(folder))  # version 0.1 kept only that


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
    if isinstance(run := tree.get("run"), Mapping):  # a URL may hold a password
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

    def shown(config: Config, key: str) -> str:
        return json.dumps(config[key], ensure_ascii=False)[:60] if key in config else "unset"

    keys = before | after
    return ", ".join(f"{key} ({shown(before, key)}, now {shown(after, key)})" for key in keys)


def _same(one: Any, other: Any) -> bool:
    return bool(one == other) or json.dumps(one) == json.dumps(other)  # NaN is equal to NaN here
