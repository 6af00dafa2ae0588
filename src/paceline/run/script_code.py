"""The user's own code, as against that of Python, paceline and installed packages."""

import dis
import inspect
import sysconfig
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)


def attributes_named(run: object, frame: FrameType | None) -> set[str]:
    """The attributes that the loop's code names, and that of the user's functions which it names.

    That is the first frame from here that is the user's, and every frame that has the run.
    """
    waiting: list[tuple[CodeType, Mapping[str, Any]]] = []
    has_script = False
    while frame is not None:
        is_script = not frame.f_code.co_filename.startswith(LIBRARIES)
        is_within = frame.f_locals.get("self") is run
        if (is_script and not has_script) or (
            not is_within and any(value is run for value in frame.f_locals.values())
        ):
            waiting.append((frame.f_code, {**frame.f_globals, **frame.f_locals}))
        has_script, frame = has_script or is_script, frame.f_back

    found: set[str] = set()
    seen: set[FunctionType] = set()
    while waiting:
        code, scope = waiting.pop()
        variables, attributes = _names_in(code)
        found |= attributes
        for name in variables & scope.keys():
            for function in set(_functions(scope[name], attributes)) - seen:
                seen.add(function)
                if not function.__code__.co_filename.startswith(LIBRARIES):
                    waiting.append((function.__code__, _scope_of(function, scope[name])))
    return found


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[Set[str], Set[str]]:
    """Its variables and its attributes, with those of the functions that it defines."""
    variables = {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars}
    loads = ("LOAD_ATTR", "LOAD_METHOD")
    attributes = {each.argval for each in dis.get_instructions(code) if each.opname in loads}
    for inner in filter(inspect.iscode, code.co_consts):
        variables.update(_names_in(inner)[0])
        attributes.update(_names_in(inner)[1])
    return variables, attributes


def _functions(value: Any, attributes: Set[str]) -> Iterator[FunctionType]:
    """Those that a call of the value, or of one of these attributes, runs. No code is run."""
    if isinstance(value, partial):
        yield from _functions(value.func, attributes)
    elif isinstance(value, MethodType):
        yield from _functions(value.__func__, attributes)
    elif isinstance(value, FunctionType):
        yield value
        yield from _functions(vars(value).get("__wrapped__"), attributes)
    elif value is not None:
        owners = [value] if isinstance(value, ModuleType) else type(value).__mro__
        members = (vars(o).get(name) for o in owners for name in ("__call__", *attributes))
        yield from filter(inspect.isfunction, members)


def _scope_of(function: FunctionType, holder: Any) -> Mapping[str, Any]:
    scope = {
        **function.__globals__,
        "self": holder.__self__ if inspect.ismethod(holder) else holder,
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            scope[name] = cell.cell_contents
    return scope
