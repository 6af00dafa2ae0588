"""Arguments and options that several commands share."""

import re
from collections.abc import Container, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)
run_argument = click.argument("run", type=PATH)
overrides_argument = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
rendezvous_option = click.option(
    "--rendezvous", metavar="URL", help="The process group's init_method. By default, env://."
)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    default=60.0,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for the current step to end.",
)


def span(text: str) -> range:
    """As in `77` or `4100-4110`, with both ends. It is empty if the text is neither, or falls."""
    match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", text)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


def key_values(given: Sequence[str], texts: Container[str] = ()) -> dict[str, Any]:
    """KEY=VALUE arguments as a dict. The keys in `texts` get their value as it was typed."""
    values = {}
    for pair in given:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise click.UsageError(f"{pair!r} is not KEY=VALUE; write it like lr=1e-3")
        if key in values:
            raise click.UsageError(f"{key!r} is given twice")
        values[key] = _value(text, is_text=key in texts)
    return values


def _value(text: str, *, is_text: bool) -> Any:
    """Parse a value from the command line. The run validates it."""
    if text.lower() in ("none", "null"):
        return None
    if is_text:
        return text
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)
