"""Secrets that were typed into a config: they are not saved, and so must be given again."""

from collections.abc import Iterator
from typing import Any

from paceline.store.secrets import masked

PREFIX = "??? "  # before what is left of such a value. To OmegaConf, too, ??? is a missing value


def withheld(tree: Any) -> Any:
    """A copy in which each value with a secret is masked, and marked as missing."""

    def marked(value: Any, safe: Any) -> Any:
        if isinstance(value, dict):
            return dict(zip(safe, map(marked, value.values(), safe.values()), strict=False))
        if isinstance(value, list):
            return list(map(marked, value, safe))
        return value if safe is value or safe == value or is_withheld(value) else f"{PREFIX}{safe}"

    return marked(tree, masked(tree))


def is_withheld(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(PREFIX)


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is no mapping or list, by its dotted key."""
    if not isinstance(tree, dict | list):
        yield key, tree
        return
    for name, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from leaves(value, f"{key}.{name}".removeprefix("."))
