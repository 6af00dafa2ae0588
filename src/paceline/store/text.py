"""Users' names and values, made safe to print and sorted as people expect."""

import re
from decimal import Decimal


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that a terminal does not obey them."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def natural(name: str) -> list[str | Decimal]:
    """A sort key that puts trial-2 before trial-10, and lr0.05 before lr0.1."""
    parts = re.split(r"(0\.[0-9]+(?!\.?[0-9])|[0-9]+)", name.casefold())
    return [Decimal(part) if place % 2 else part for place, part in enumerate(parts)]
