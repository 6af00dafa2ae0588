"""The arguments of `skip`, as the journal holds them."""

import operator
from collections.abc import Iterable
from typing import Any


def as_data(steps: Any, samples: Any) -> dict[str, Any]:
    """`steps` as [start, stop] pairs and `samples` as a sorted list, each only if it has any."""
    spans: list[list[int]] = []
    for part in _parts(steps):
        if isinstance(part, range) and part.step == 1:
            spans += [[natural("steps", part.start), part.stop]] if part else []
        else:
            spans += [[step, step + 1] for step in _naturals("steps", part)]
    merged: list[list[int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    listed = sorted({index for part in _parts(samples) for index in _naturals("samples", part)})
    return {name: given for name, given in (("steps", merged), ("samples", listed)) if given}


def check_bounds(skip: dict[str, Any], steps: int | None, samples: int | None) -> None:
    """Refuse what a plan of so many steps, over so many samples, does not have."""
    if samples is None:
        raise ValueError("a stream has no other samples to put in; filter it in its factory")
    if "steps" in skip and steps is not None and (last := skip["steps"][-1][1] - 1) >= steps:
        raise ValueError(f"there is no step {last}; the plan has steps 0 to {steps - 1}")
    if "samples" in skip and (last := skip["samples"][-1]) >= samples:
        raise ValueError(f"there is no sample {last}; the data has samples 0 to {samples - 1}")


def _parts(given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    return (
        list(given)
        if isinstance(given, Iterable) and not isinstance(given, range | str)
        else [given]
    )


def _naturals(name: str, part: Any) -> list[int]:
    if isinstance(part, range) and len(part) > 10**8:
        raise ValueError(f"{name} has {len(part):,} entries; at most 100,000,000 can be listed")
    return [natural(name, each) for each in (part if isinstance(part, range) else [part])]


def natural(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        hint = "; np.flatnonzero turns a mask into indices" * isinstance(value, bool)
        raise TypeError(f"{name} holds {value!r}; it must hold integers{hint}")
    if value < 0:
        raise ValueError(f"{name} holds {value}; it must not be negative")
    return operator.index(value)
