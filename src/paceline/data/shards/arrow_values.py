"""Single values of an Arrow array as Python's.

A shuffled batch takes a row or two from each of many arrays. Arrow's `take` and its scalars cost
microseconds a call, so the common types are read straight from the array's buffers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

Getter = Callable[[int], Any]

_BYTES = (pa.binary(), pa.large_binary())
_TEXTS = (pa.string(), pa.large_string())
_LARGE = (pa.large_binary(), pa.large_string())


def getter(array: Any) -> Getter:
    """A function that gives `array[row].as_py()`, sooner."""
    kind = array.type
    if isinstance(array, pa.Array) and _is_number(kind) and not array.null_count:
        return memoryview(array.to_numpy()).__getitem__
    if isinstance(array, pa.Array) and not array.null_count:
        if kind in _BYTES or kind in _TEXTS:
            return _bytes_or_text(array)
        if type(array) in (pa.ListArray, pa.LargeListArray):
            return _lists(array)
        if type(array) is pa.StructArray:  # as Hugging Face stores an image or a sound
            fields = [(each.name, getter(array.field(at))) for at, each in enumerate(kind)]
            return lambda row: {name: get(row) for name, get in fields}
    return lambda row: array[row].as_py()


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or kind in (pa.float32(), pa.float64()))


def _bytes_or_text(array: Any) -> Getter:
    _, offsets, data = array.buffers()
    width = np.int64 if array.type in _LARGE else np.int32
    cuts = np.frombuffer(offsets, width, array.offset + len(array) + 1)[array.offset :].data
    view = memoryview(data or b"")
    if array.type in _TEXTS:
        return lambda row: str(view[cuts[row] : cuts[row + 1]], "utf-8")
    return lambda row: view[cuts[row] : cuts[row + 1]].tobytes()


def _lists(array: Any) -> Getter:
    cuts, values = memoryview(array.offsets.to_numpy()), array.values
    if _is_number(values.type) and not values.null_count:  # as tokens are
        numbers = values.to_numpy()
        return lambda row: numbers[cuts[row] : cuts[row + 1]].tolist()
    get = getter(values)
    return lambda row: list(map(get, range(cuts[row], cuts[row + 1])))
