"""Settings travel as text, both ways. JavaScript's numbers would round a large integer."""

import re
from collections import UserString
from contextlib import suppress
from typing import Any

_KINDS = {bool: "boolean", int: "integer", float: "number", str: "text"}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,\s]\d{3})+")


class Verbatim(UserString):
    """Text in which a reply masks nothing, such as the name by which the page asks for a run."""


def kind_of(default: Any) -> str:
    return _KINDS[type(default)]


def as_text(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")


def config_text(value: Any) -> str:
    return as_text(value) or repr(value)


def from_text(text: Any, default: Any = 0.0) -> Any:
    """A value of the default's kind. Other text stays as it is, and the run says what is wrong."""
    if not isinstance(text, str) or isinstance(default, str):
        return text
    if isinstance(default, bool):
        return {"true": True, "false": False}.get(text.strip().lower(), text)
    # Only in an integer: as another number, "1,500" may be one and a half.
    if isinstance(default, int) and _THOUSANDS.fullmatch(text.strip()):
        return int(re.sub(r"[,\s]", "", text))
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):
        number = float(text)
        # An integer may be written as 1e6, as far as a float holds it exactly.
        if isinstance(default, float) or abs(number) < 2**53:
            return int(number) if isinstance(default, int) and number.is_integer() else number
    return text
