"""Readers for a config's values. Each takes what was given and where, and returns it checked."""

from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass, replace
from types import NoneType
from typing import Annotated, Any, TypeVar, get_args, get_type_hints

from pydantic import Field, TypeAdapter, ValidationError

from paceline.config.calls import read_call, read_function
from paceline.config.mistakes import Where, closest, suggestion
from paceline.timeline.intervals import Interval

T = TypeVar("T")
Reader = Callable[[Any, Where], Any]


def read_section(kind: type[T], given: Any, where: Where) -> T:
    """A dataclass whose fields are annotated with their readers. A bad key gets its default."""
    assert is_dataclass(kind)
    hints = get_type_hints(kind, include_extras=True)
    if not isinstance(given, dict):
        where.add(f"is {given!r}; it must be a mapping, with keys from {', '.join(hints)}")
        given = {}
    values = {}
    for name, value in given.items():
        own = where / name
        if name not in hints:
            own.add(f"there is no such key; {_elsewhere(name, hints) or suggestion(name, hints)}")
            if (meant := closest(name, hints)) and meant not in given:
                where.mistakes.excuse((where / meant).key)
        elif is_dataclass(hints[name]):
            values[name] = read_section(hints[name], {} if value is None else value, own)
        elif value is not None:
            with where.mistakes.noted(own.key):
                values[name] = hints[name].__metadata__[0](value, own)
        elif NoneType in get_args(hints[name].__origin__):
            values[name] = None
    for field in fields(kind):
        if field.default is field.default_factory is MISSING and field.name not in values:
            values[field.name] = None
            if not where.mistakes.touch((where / field.name).key):
                (where / field.name).add("is missing")
    return kind(**values)


def _elsewhere(name: Any, hints: dict[str, Any]) -> str | None:
    for section, kind in hints.items():
        if is_dataclass(kind) and name in get_type_hints(kind):
            return f"did you mean '{section}.{name}'?"
    return None


def _typed(kind: Any, wanted: str) -> Reader:
    adapter = TypeAdapter(kind)

    def read(given: Any, where: Where) -> Any:
        try:
            if kind is bool or not isinstance(given, bool):
                return adapter.validate_python(given)
        except ValidationError:
            pass
        raise ValueError(f"is {given!r}; it must be {wanted}")

    return read


integer = _typed(int, "a whole number")
natural = _typed(Annotated[int, Field(ge=0)], "a whole number, 0 or more")
count = _typed(Annotated[int, Field(ge=1)], "a whole number, 1 or more")
positive = _typed(Annotated[float, Field(gt=0)], "a number above 0")
flag = _typed(bool, "true or false")
text = _typed(str, "text")


def interval(given: Any, where: Where) -> Interval:
    return Interval.parse(given)


def choice(*options: str) -> Reader:
    def read(given: Any, where: Where) -> str:
        if str(given).lower() not in options:
            raise ValueError(f"is {given!r}; it must be one of {', '.join(options)}")
        return str(given).lower()

    return read


def call(*supplied: str) -> Reader:
    """A target that gets these arguments from paceline, if it has them and they are left out."""
    return lambda given, where: read_call(given, replace(where, supplied=supplied))


def each(reader: Reader) -> Reader:
    """A list of what `reader` reads. One alone needs no brackets, and a null keeps its place."""

    def read(given: Any, where: Where) -> list[Any]:
        if not isinstance(given, list):
            return [reader(given, where)]
        values = named(reader)(dict(enumerate(given)), where)
        return [values.get(str(place)) for place in range(len(given))]

    return read


def named(reader: Reader) -> Reader:
    """A mapping from the user's own names to what `reader` reads."""

    def read(given: Any, where: Where) -> dict[str, Any]:
        if not isinstance(given, dict):
            raise ValueError(f"is {given!r}; it must be a mapping from names to values")
        values = {}
        for name, value in given.items():
            with where.mistakes.noted((where / name).key):
                if value is not None:
                    values[str(name)] = reader(value, where / name)
        return values

    return read


def count_by_epoch(given: Any, where: Where) -> Any:
    """One count, a list by epoch, or a function of the epoch."""
    if isinstance(given, dict) or (isinstance(given, str) and given[:1].isalpha() and "." in given):
        return read_function(given, where)
    if not isinstance(given, list):
        return count(given, where)
    if not given:
        raise ValueError("is an empty list; give it an entry for epoch 0 at least")
    return each(count)(given, where)
