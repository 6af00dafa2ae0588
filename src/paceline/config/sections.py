"""Validating a config's sections with pydantic, and reporting its errors by config key."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, replace
from functools import reduce
from typing import Any, TypeVar

import pydantic
from pydantic import ValidationError, ValidationInfo

from paceline.config.mistakes import Where, closest, suggestion

Reader = Callable[[Any, Where], Any]
S = TypeVar("S", bound="Section")

_LENIENT = "lenient"  # a validation context, in which invalid and unknown keys are skipped


@dataclass(frozen=True)
class Section:
    """A mapping with fixed keys. Null means None where that is allowed, otherwise the default."""

    __pydantic_config__ = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _mapping(cls, given: Any, info: ValidationInfo) -> Any:
        keys = cls.__dataclass_fields__
        if info.context == _LENIENT:
            given = {name: value for name, value in _items(given).items() if name in keys}
        if not isinstance(given, dict | None):
            names = ", ".join(keys)
            raise ValueError(f"is {given!r}; it must be a mapping, with keys from {names}")
        required = [name for name, k in keys.items() if k.default is k.default_factory is MISSING]
        return dict.fromkeys(required) | (given or {})

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _or_default(cls, given: Any, handler: Any, info: ValidationInfo) -> Any:
        default = cls.__dataclass_fields__[str(info.field_name)].default
        try:
            return handler(given)
        except ValidationError:
            if info.context == _LENIENT or (given is None and default is not MISSING):
                return None if default is MISSING else default
            raise


@dataclass(frozen=True)
class _Unread:
    reader: Reader
    given: Any


def read_by(reader: Reader, when: Callable[[Any], bool] = lambda given: given is not None) -> Any:
    """Leave a value to `reader`, which runs after pydantic because it needs the value's key."""

    def defer(given: Any) -> _Unread:
        if not when(given):
            raise ValueError("is missing")
        return _Unread(reader, given)

    return pydantic.PlainValidator(defer)


def validate(kind: type[S], tree: dict[Any, Any], root: Where) -> S:
    """The valid part of `tree`, for further checks. The rest is added to `root.mistakes`."""
    adapter = pydantic.TypeAdapter(kind)
    section = adapter.validate_python(tree, context=_LENIENT)
    try:
        adapter.validate_python(tree)
    except ValidationError as invalid:
        # Unknown keys go first: a misspelt key is not also reported as missing.
        for error in sorted(invalid.errors(), key=lambda error: error["input"] is None):
            *parents, name = error["loc"]
            if error["type"] in ("unexpected_keyword_argument", "invalid_key"):
                keys = vars(reduce(lambda node, key: _items(node)[key], parents, section))
                _add_unknown(name, keys, *_locate(parents, tree, root))
            elif error["input"] is not None:
                where, _ = _locate(error["loc"], tree, root)
                where.add(error["msg"].removeprefix("Value error, "))
            elif not root.mistakes.any_at(key := ".".join(map(str, error["loc"]))):
                root.mistakes.add(key, "is missing")

    def read(value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, _Unread):
            where, _ = _locate(path, tree, root)
            with root.mistakes.noted(where.key):
                return value.reader(value.given, where)
            return None
        items = {name: read(item, (*path, name)) for name, item in _items(value).items()}
        if isinstance(value, Section):
            return replace(value, **items)
        return (list(items.values()) if isinstance(value, list) else items) or value

    return read(section, ())  # type: ignore[no-any-return]


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, list):
        return dict(enumerate(value))
    return vars(value) if isinstance(value, Section) else value if isinstance(value, dict) else {}


def _locate(path: Any, given: Any, where: Where) -> tuple[Where, Any]:
    """The key as written, without the levels that unions and short forms add, and its value."""
    for name in map(str, path):
        if name in (items := {str(key): item for key, item in _items(given).items()}):
            given, where = items[name], where / name
    return where, given


def _add_unknown(name: Any, keys: dict[str, Any], where: Where, given: Any) -> None:
    owners = [
        key for key, value in keys.items() if isinstance(value, Section) and name in vars(value)
    ]
    hint = f"did you mean '{owners[0]}.{name}'?" if owners else suggestion(name, keys)
    (where / name).add(f"there is no such key; {hint}")
    if (meant := closest(name, keys)) and meant not in given:
        where.mistakes.misspelt((where / meant).key)
