"""What a recorder notes of a run: checksums to compare, and the places in the user's code."""

import os
import sysconfig
from collections import deque
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
from torch import nn

from paceline.data.collate import fields
from paceline.data.digest import digest
from paceline.distributed.wrappers import local

PACELINE = os.path.join(Path(__file__).parents[1], "")

_MOST_PARTS = 10_000  # a longer container is one leaf

Keys = tuple[Any, ...]


def leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Every value in nested containers, with the keys that lead to it."""
    value = list(value) if isinstance(value, deque) else value
    if (parts := fields(value)) is not None and len(parts) <= _MOST_PARTS:
        for key, part in parts.items():
            yield from leaves(part, (*keys, key))
    else:
        yield keys, local(value)


def checksum(value: Any) -> str:
    """A number or a short text stands for itself. Anything else is "#" and its digest."""
    if isinstance(value, np.generic | int | float | str | None) and len(str(value)) <= 80:
        return repr(value.item() if isinstance(value, np.generic) else value)
    return "#lazy" if nn.parameter.is_lazy(value) else f"#{digest(value)}"


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """This frame, and those that have led to it."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Those of them that run the user's own code, and not that of `fit` or `tqdm`."""
    return (each for each in outwards(frame) if is_users(each.f_code.co_filename))


def is_installed(file: str) -> bool:
    return "-packages" in file or file.startswith(PACELINE)


@cache
def is_users(file: str) -> bool:
    is_own = not (is_installed(file) or file.startswith(sysconfig.get_path("stdlib")))
    return file == "<string>" or (file.endswith(".py") and is_own and Path(file).is_file())
