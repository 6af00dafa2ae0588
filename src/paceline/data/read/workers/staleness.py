"""Whether a dataset, transform or collate has changed since workers got their copy of it.

In doubt it has: a new copy costs only time, and a DataLoader makes one for every epoch.
"""

import re
from contextlib import suppress
from itertools import islice
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

from paceline.data import contents
from paceline.data.contents import GENERATORS, SCALARS, Reference, container_type, is_shared, walk
from paceline.data.digest import checksum
from paceline.data.sources.arrays import is_pandas

_MOST_BYTES = 2**28  # to checksum more takes longer than to fork new workers
_ENTRY_BYTES = 64  # an entry of a list takes about as long as so many
_WRAPPERS = re.compile(r"\.(dataset|datasets|tensors|_sources)\b")


class Summary:
    """What some named objects hold just now: arrays by their checksums, and the rest by value."""

    def __init__(self, **roots: Any) -> None:
        self._values: dict[str, Any] = {}
        self._functions: dict[FunctionType, str] = {}  # the user's own, with their paths
        done = 0
        while roots:
            walk(roots, self._note)
            found, done = list(self._functions.items())[done:], len(self._functions)
            roots = dict(pair for function, path in found for pair in _globals_of(function, path))
        sizes = {id(value): _size(value) for value in self._values.values()}
        is_small = sum(sizes.values()) <= _MOST_BYTES
        self.is_complete = is_small and not any(map(_hides_changes, self._values.values()))
        summaries = {
            id(value): _summary(value)
            for value in self._values.values()
            if is_small or sizes[id(value)] <= _MOST_BYTES >> 6
        }
        self._summaries = {path: summaries.get(id(value)) for path, value in self._values.items()}

    def is_same_as(self, earlier: "Summary") -> bool:
        """Data that is too large to compare counts as changed."""
        return self.is_complete and self._summaries == earlier._summaries

    def changed_since(self, earlier: "Summary", depth: int) -> str | None:
        """A value, at most so many attributes deep, that has changed: "dataset.level"."""
        for path, summary in self._summaries.items():
            attributes = _WRAPPERS.sub("", path).split(".")[1:]
            is_near = len(attributes) <= depth and not any(name[:1] == "_" for name in attributes)
            value = self._values[path]
            is_setting = not (is_shared(value) or isinstance(value, dict | set) or value is None)
            if is_near and is_setting and earlier._summaries.get(path, summary) != summary:
                return path
        return None

    def _note(self, reference: Reference) -> bool | None:
        if issubclass(type(reference.value), GENERATORS):
            return False  # it is seeded for each sample anyway
        # `self.level += 1` moves a class's attribute into the object, which is visited first.
        self._values.setdefault(reference.path.replace(".__class__", ""), reference.value)
        function = reference.value
        if type(function) is FunctionType and contents.is_users_module(str(function.__module__)):
            self._functions.setdefault(function, reference.path)
        return False if is_shared(reference.value) else None


def _globals_of(function: FunctionType, path: str) -> list[tuple[str, Any]]:
    """Those that it may use. Their paths are private, so that no warning names one."""
    names = sorted(_names(function.__code__) & function.__globals__.keys())
    return [(f"{path}._{name}", function.__globals__[name]) for name in names]


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _hides_changes(value: Any) -> bool:
    """Whether it is too long to look into every entry, and has entries that can be edited."""
    if not contents.is_sampled(value):
        return False
    kind = container_type(value)
    entries = dict.values(value) if kind is dict else kind.__iter__(value)
    return any(map(_is_editable, islice(entries, contents.SAMPLED)))


def _is_editable(value: Any) -> bool:
    if (kind := container_type(value)) in (tuple, frozenset):
        return any(map(_is_editable, kind.__iter__(value)))
    return bool(kind or _is_editable_array(value) or contents.namespace(value))


def _size(value: Any) -> int:
    """The bytes that `_summary` goes through."""
    if _is_editable_array(value):
        return int(value.nbytes)
    if is_pandas(value):
        return int(value.size) * _ENTRY_BYTES
    return len(value) * _ENTRY_BYTES if type(value) in (list, dict, set) else 0


def _summary(value: Any) -> Any:
    """Something that differs once the value does. An id is safe, as the value is kept alive."""
    if issubclass(type(value), SCALARS):
        return repr(value)
    if _is_editable_array(value):
        return checksum(value)
    if is_pandas(value):
        columns = [value] if value.ndim == 1 else [column for _, column in value.items()]
        return [checksum(c.to_numpy()) or _summary(c.tolist()) for c in columns]
    if type(value) in (list, dict, set):
        entries = tuple(value.values() if type(value) is dict else value)
        with suppress(TypeError):
            return hash(entries)
        return hash(tuple(map(id, entries)))
    if is_shared(value):  # workers see it change, but not in the batches that they have made
        return repr(getattr(value, "value", None))
    return kind.__len__(value) if (kind := container_type(value)) else id(value)


def _is_editable_array(value: Any) -> bool:
    if issubclass(type(value), torch.Tensor):
        return bool(value.is_cpu and value.layout is torch.strided and not value.is_nested)
    if not issubclass(type(value), np.ndarray):
        return False
    return getattr(value, "mode", None) != "r"  # of a memory map
