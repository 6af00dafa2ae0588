"""The types of a config's values, for pydantic."""

from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    WrapValidator,
)

from paceline.config.calls import Call, read_call, read_function, read_functions
from paceline.config.sections import read_by
from paceline.timeline.intervals import Interval

T = TypeVar("T")


def must_be(expected: str, *, allow_bool: bool = False) -> WrapValidator:
    """Replace pydantic's message, and stop it from taking `true` for 1."""

    def validate(given: Any, handler: Any) -> Any:
        try:
            if allow_bool or not isinstance(given, bool):
                return handler(given)
        except ValidationError:
            pass
        raise ValueError(f"is {given!r}; it must be {expected}")

    return WrapValidator(validate)


def _without_nulls(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError(f"is {given!r}; it must be a mapping from names to values")
    return {str(name): value for name, value in given.items() if value is not None}


def _not_empty(given: list[Any]) -> list[Any]:
    if not given:
        raise ValueError("is an empty list; give it an entry for epoch 0 at least")
    return given


def _is_function(given: Any) -> bool:
    is_name = isinstance(given, str) and given[:1].isalpha() and "." in given
    return is_name or isinstance(given, dict)


def target(*supplied: str) -> Any:
    """A `_target_` that gets these arguments from paceline, if it has them and they are omitted."""
    return read_by(partial(read_call, supplied=supplied))


Integer = Annotated[int, must_be("an integer")]
NonNegative = Annotated[int, Field(ge=0), must_be("an integer, 0 or more")]
Count = Annotated[int, Field(ge=1), must_be("an integer, 1 or more")]
Positive = Annotated[float, Field(gt=0), must_be("a number above 0")]
Flag = Annotated[bool, must_be("true or false", allow_bool=True)]
Text = Annotated[str, must_be("a string")]
Every = Annotated[Interval, read_by(lambda given, _: Interval.parse(given))]
Target = Annotated[Call, target()]
Function = Annotated[Call, read_by(read_function)]
Functions = Annotated[Any, read_by(read_functions)]

# One item needs no brackets.
ListOf = Annotated[list[T | None], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]
Named = Annotated[dict[str, T], BeforeValidator(_without_nulls)]
_AnyCase = Annotated[T, BeforeValidator(lambda given: str(given).lower())]
_OrFunction = Annotated[Call, read_by(read_function, when=_is_function)]

Precision = Annotated[_AnyCase[Literal["fp32", "bf16", "fp16"]], must_be("one of fp32, bf16, fp16")]
Parallel = (
    Annotated[_AnyCase[Literal["ddp", "fsdp"]], must_be("one of ddp, fsdp")]
    | Annotated[Call, read_by(read_function, when=lambda v: isinstance(v, dict) or "." in str(v))]
)
ByEpoch = Annotated[
    Annotated[Count | _OrFunction, Tag("one")]
    | Annotated[list[Count | None], AfterValidator(_not_empty), Tag("list")],
    Discriminator(lambda given: "list" if isinstance(given, list) else "one"),
]
