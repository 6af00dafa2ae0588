"""The arrays of a change, such as a sampler's weights, as files that the journal names."""

import os
import re
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import Any

from paceline.store.files import replacing, retried, sync
from paceline.store.folder import Folder

_LONGEST_INLINE = 64


def stored(folder: Folder, value: Any) -> Any:
    """A change as JSON, with each long array written to a file and replaced by {"file": name}."""
    if isinstance(value, dict):
        return {key: stored(folder, part) for key, part in value.items()}
    if not (isinstance(value, list) or hasattr(value, "dtype")):
        return value
    if len(value) <= _LONGEST_INLINE:
        return value.tolist() if hasattr(value, "dtype") else value
    import numpy as np  # here, so that other commands do not wait for it

    value = np.ascontiguousarray(value)
    name = _name_of(value)
    if not (folder.arrays / name).exists():
        folder.arrays.mkdir(exist_ok=True)
        with replacing(folder.arrays / name, durable=True, binary=True) as file:
            np.save(file, value)
        sync(folder.path)
    return {"file": name}


def loaded(folder: Folder | None, value: Any) -> Any:
    """The inverse of `stored`."""
    if not isinstance(value, dict):
        return value
    if folder is None or "file" not in value:
        return {key: loaded(folder, part) for key, part in value.items()}
    import numpy as np

    (name,) = names(value)
    try:
        path = folder.arrays / name
        array = retried(lambda: np.load(path)) if path.exists() else None
    except (ValueError, EOFError):
        array = None
    if array is None or _name_of(array) != name:
        raise ValueError(f"{folder.arrays / name}, which the journal names, is missing or corrupt")
    return array


def _name_of(array: Any) -> str:
    """It follows from the contents, so it is their checksum too."""
    return f"{blake2b(array.data, digest_size=12, person=array.dtype.str.encode()).hexdigest()}.npy"


def names(value: Any) -> Iterator[str]:
    """The files that an entry, or a list of them, names."""
    if isinstance(value, dict) and isinstance(name := value.get("file"), str):
        if re.fullmatch(r"[0-9a-f]+\.npy", name):
            yield name
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            if isinstance(part, dict):
                yield from names(part)


def others(folder: Folder, needed: Iterable[str]) -> set[str]:
    """The files besides these."""
    return set(os.listdir(folder.arrays)).difference(needed) if folder.arrays.is_dir() else set()
