"""What the reports of `verify` and `debug` have in common."""

import math
import textwrap
from collections.abc import Iterable

from paceline.store.text import printable


def wrapped(text: str, label: str = "") -> str:
    """A paragraph beside its label. The user's names and values in it stay text."""
    return textwrap.fill(
        printable(text),
        100,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,
    )


def listed(names: Iterable[object], most: int = 4) -> str:
    """As in "a, b and c"."""
    words = [str(name) for name in names]
    if len(words) > most:
        words[most:] = [f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def number(value: object) -> str:
    """To four digits, and nothing for None."""
    if isinstance(value, float):
        return "NaN" if math.isnan(value) else f"{value:.4g}"
    return "" if value is None else str(value)
