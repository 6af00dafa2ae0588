"""Resolving `${...}` in bounded time, and keeping environment variables out of the saved config.

OmegaConf evaluates a reference each time it is reached, so a few lines can take exponential time.
Here each is evaluated once, in a copy of the config where those still to come are placeholders.
Reaching a placeholder raises an error that names it, which shows what to evaluate first.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from paceline.config.mistakes import Mistake
from paceline.config.withheld import is_withheld

_MAX_VALUES = 50_000
_MAX_CHARACTERS = 2**22
_PLACEHOLDER = re.compile(r"_unresolved_(\d+)_")
_CYCLE = "its ${...} refers back to itself; write one of the values out"
_ERRORS = (OmegaConfBaseException, RecursionError)


@dataclass
class _Reference:
    """A string with `${...}` in it, at `parent[name]`."""

    parent: Any
    name: Any
    key: str
    text: str
    visited: bool = False
    error: Exception | None = None


class Resolver:
    """Resolves a config. Raises Mistake if it has a cycle of sections or expands past a limit.

    Args:
        tree: The config as plain data, unresolved.
        skip_calls: Whether to leave out `${oc.env:NAME}` and the like, withheld secrets, and all
            that depends on them.
    """

    def __init__(self, tree: dict[Any, Any], *, skip_calls: bool = False) -> None:
        self.config = OmegaConf.create(tree)
        self._tree = tree
        self._values = self._characters = 0
        self._references: list[_Reference] = []
        self._cache: dict[tuple[int, Any], tuple[Any, Any]] = {}
        self._put_placeholders(tree, self.config, "")
        for reference in self._references:
            reference.visited = skip_calls and (
                ":" in reference.text or is_withheld(reference.text)
            )
        for number in range(len(self._references)):
            self._resolve(number)

    def resolved(self) -> tuple[dict[Any, Any], dict[str, Exception]]:
        """Plain data with None for each value that cannot be resolved, and the errors by key."""
        errors: dict[str, Exception] = {}
        return self._plain(self.config, "", errors), errors

    def to_save(self) -> Any:
        """Plain data that loads to the same values. What was not resolved stays a reference."""
        return self._to_save(self._tree, self.config)

    def _put_placeholders(self, tree: Any, node: Any, key: str) -> None:
        for name in _names(tree):
            if isinstance(value := tree[name], dict | list):
                self._put_placeholders(value, node[name], _join(key, name))
            elif isinstance(value, str) and ("${" in value or is_withheld(value)):
                node[name] = _placeholder(len(self._references))
                self._references.append(_Reference(node, name, _join(key, name), value))

    def _resolve(self, first: int) -> None:
        waiting = [] if self._references[first].visited else [first]
        while waiting:
            reference = self._references[waiting[-1]]
            parent, name, reference.visited = reference.parent, reference.name, True
            try:
                parent[name] = reference.text
                value = parent[name]
                # A plain reference to a mapping or list stays, as its items may be unresolved.
                if ":" in reference.text or not OmegaConf.is_config(value):
                    parent[name] = escaped(self._plain(value, reference.key))
            except _ERRORS as error:
                parent[name] = _placeholder(waiting[-1])
                needed = self._reached(error)
                if needed is not None and not self._references[needed].visited:
                    waiting.append(needed)
                    continue
                reference.error = self._cause(error)
            waiting.pop()

    def _reached(self, error: Exception) -> int | None:
        found = _PLACEHOLDER.search(str(error))
        return int(found[1]) if found else None

    def _cause(self, error: Exception) -> Exception:
        number = self._reached(error)
        return error if number is None else self._references[number].error or ValueError(_CYCLE)

    def _plain(
        self,
        node: Any,
        key: str,
        errors: dict[str, Exception] | None = None,
        ancestors: tuple[int, ...] = (),
    ) -> Any:
        """Given `errors`, it goes on after a broken `${...}`, so one does not hide the next."""
        self._count(node, key)
        if not (OmegaConf.is_config(node) or isinstance(node, dict | list)):
            return node
        if id(node) in ancestors:
            raise Mistake(key, _CYCLE)
        values = {}
        for name in _names(node):
            own = _join(key, name)
            try:
                values[name] = self._plain(
                    self._get(node, name), own, errors, (*ancestors, id(node))
                )
            except _ERRORS as error:
                if errors is None:
                    raise
                values[name], errors[own] = None, self._cause(error)
        return values if isinstance(node, DictConfig | dict) else list(values.values())

    def _get(self, node: Any, name: Any) -> Any:
        if (id(node), name) not in self._cache:
            self._cache[id(node), name] = node[name], node  # kept alive, so its id is not reused
        return self._cache[id(node), name][0]

    def _count(self, value: Any, key: str) -> None:
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        if self._values > _MAX_VALUES or self._characters > _MAX_CHARACTERS:
            raise Mistake(
                key.partition(".")[0],
                f"the config expands to more than {_MAX_VALUES:,} values or 4 MiB of text; "
                "use fewer nested ${...}, and put long lists in files of their own",
            )

    def _to_save(self, tree: Any, node: Any) -> Any:
        saved = tree.copy()
        for name in _names(tree):
            if isinstance(value := tree[name], dict | list):
                saved[name] = self._to_save(value, node[name])
            elif isinstance(value, str) and "${" in value:
                with suppress(*_ERRORS):
                    saved[name] = escaped(self._plain(node[name], ""))
        return saved


def escaped(value: Any) -> Any:
    """Plain data, written so that OmegaConf takes no string in it for an interpolation."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _placeholder(number: int) -> str:
    return f"${{_unresolved_{number}_}}"


def _names(node: Any) -> list[Any]:
    return list(node if isinstance(node, DictConfig | dict) else range(len(node)))


def _join(key: str, name: Any) -> str:
    return f"{key}.{name}".removeprefix(".")
