"""Columns that are stored in the names of folders, as in label=3/part-0.parquet."""

import re
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions_of(paths: list[str]) -> list[dict[str, Any]]:
    """For each file, the values of the keys that all files have. As in pyarrow, a key's values are
    integers if all of them can be, and else text."""
    found = []
    for path in paths:
        folders = takewhile(lambda name: name.find("=") > 0, reversed(path.split("/")[:-1]))
        pairs = [unquote(name).split("=", 1) for name in folders]
        found.append({key: None if text == _NULL else text for key, text in reversed(pairs)})
    values: list[dict[str, Any]] = [{} for _ in paths]
    for key in (key for key in found[0] if all(key in own for own in found)):
        texts = [own[key] for own in found]
        kind = (
            int if all(re.fullmatch(r"-?[0-9]{1,18}", t) for t in texts if t is not None) else str
        )
        for own, text in zip(values, texts, strict=True):
            own[key] = None if text is None else kind(text)
    return values
