"""Whether a loop might call `run.stop` or the like, judged by what its code does with the run.

One rank alone may make such a request, and the others can follow in that step only if they wait
for each other after every step. That is spared only a loop which plainly cannot make one.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from tqdm import tqdm

_REQUESTS = {"pause", "replan", "rewind", "set", "skip", "snapshot", "stop"}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_NO_VARIABLES = (*_ATTRIBUTES, "LOAD_CONST", "LOAD_CLOSURE")
_HARMLESS = ("GET_ITER", "BEFORE_WITH", "RETURN_VALUE")  # what may be done with the run itself
_FILLERS = ("EXTENDED_ARG", "PUSH_NULL")
_WRAPPERS = ("enumerate", "tqdm")


def may_make_requests(run: object, frame: FrameType | None) -> bool:
    """True if a frame from here up names a request, or hands the run to code that is not seen."""
    is_seen = is_below = False  # the second: whether the frame below has the run
    while frame is not None:
        variables = frame.f_locals
        names = frozenset(name for name, value in variables.items() if value is run)
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("paceline.", "tqdm.")):
            # `fit` may have a callback, and `paceline verify` takes snapshots.
            if variables.get("callback") is not None or module.startswith("paceline.rerun.trial"):
                return True
            is_seen |= module.startswith("paceline.config.")
        elif names:
            uses = [use for code in _code_of(frame) for use in _other_uses(code, names)]
            span = _span_in(frame) if is_below else None
            # A call that is under way passes the run once, to a frame that has been looked at.
            allowed = bool(span and span.is_call)
            if sum(not _follows(use, span) for use in uses) > allowed or _is_held(run, variables):
                return True
            is_seen = True
        is_below, frame = bool(names), frame.f_back
    return not is_seen


def _code_of(frame: FrameType) -> Iterator[CodeType]:
    """In a notebook, the functions of other cells see the variable too."""
    yield frame.f_code
    if frame.f_locals is frame.f_globals:
        for function in filter(inspect.isfunction, list(frame.f_globals.values())):
            if function.__globals__ is frame.f_globals:
                yield function.__code__


@lru_cache(maxsize=1024)
def _other_uses(code: CodeType, names: frozenset[str]) -> list[Any]:
    """Where these variables are used for more than to iterate, or to call methods such as `log`."""
    found = [use for c in filter(inspect.iscode, code.co_consts) for use in _other_uses(c, names)]
    steps = [each for each in dis.get_instructions(code) if each.opname not in _FILLERS]
    for before, each, after in zip(steps, steps[1:], steps[2:], strict=False):
        if "LOAD_" not in each.opname or each.opname in _NO_VARIABLES:
            continue
        # From Python 3.13 on, one instruction may load two variables.
        *first, last = each.argval if isinstance(each.argval, tuple) else [each.argval]
        is_harmless = after.opname in _HARMLESS or before.argval in _WRAPPERS
        is_harmless |= after.opname in _ATTRIBUTES and after.argval not in _REQUESTS
        if names.intersection(first) or (last in names and not is_harmless):
            found.append((code.co_filename, each.positions))
    return found


class _Span(NamedTuple):
    """The part of a frame's source within which all the steps are made."""

    file: str
    end: tuple[int, int]  # its line and column
    is_call: bool  # or else a `for` statement


def _span_in(frame: FrameType) -> _Span | None:
    *_, now = (each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti)
    where: Any = now.positions
    is_call = "CALL" in now.opname and {"next", "take"}.isdisjoint(frame.f_code.co_names)
    if None in where or not (is_call or now.opname == "FOR_ITER"):
        return None
    if not is_call and sys.version_info >= (3, 12):  # which does not note where a loop ends
        return None
    return _Span(frame.f_code.co_filename, (where.end_lineno, where.end_col_offset), is_call)


def _follows(use: tuple[str, Any], span: _Span | None) -> bool:
    file, where = use
    is_known = span is not None and file == span.file and None not in where
    return bool(span and is_known and (where.lineno, where.col_offset) >= span.end)


def _is_held(run: object, variables: Any) -> bool:
    """As by `self.run`."""
    for value in list(variables.values()):
        with suppress(Exception):  # it may be anything, and have no attributes
            if not isinstance(value, tqdm) and any(part is run for part in vars(value).values()):
                return True
    return False
