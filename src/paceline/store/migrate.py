"""The records of older run folders, as today's. No other file knows of formats 1 and 2.

Each function is pure, is called as its record is read, and leaves today's records as they are. So
looking at an old folder never changes it, and a resumed one holds old and new records side by side.
"""

import re
from typing import Any

FORMAT = 3

Record = dict[str, Any]


def manifest(stored: Record) -> Record:
    """The contents of run.json."""
    return {"layout": None, "settable": None} | stored | {"format": FORMAT}


def entry(stored: Record) -> Record:
    """A line of the journal. Lines name no format, so a change must be told by their keys."""
    return stored


def index(stored: Record) -> Record:
    """The contents of checkpoint.json, which names its format from format 3 on."""
    if "format" in stored:
        return stored
    ranks = stored["ranks"]
    lacking = {
        "format": FORMAT,
        "serial": 0,
        "names": [],
        "aliases": {},
        "schedules": {},
        "logged": None,
        "not_finite_since": None,
        "metrics": {},
        "classes": {},
        "parameters": {},  # so an optimizer's state goes by position
        "changed": None,
        "flags": {},
        "gradients": [],
        "finite": True,
        "parts": [0] * ranks,
        "weights": [0] * ranks,
        "differing": _differing(stored),
        "by_rank": [],
    }
    rules = {key: _rule_memory(key, memory) for key, memory in stored["rules"].items()}
    return lacking | stored | {"rules": rules}


def _differing(index: Record) -> dict[str, str]:
    """Version 0.1 gave a rank a file if any of its plain dicts differed, and did not say which."""
    if not any(name.startswith("rank-") for name in index["files"]):
        return {}
    dicts = [name for name in index["entries"] if f"[{name!r}]" in index["kept"]]
    return dict.fromkeys(dicts or index["entries"], "replicas")


def _rule_memory(key: str, memory: Record) -> Record:
    """The name of KeepBest's snapshot once stood only in its key, after the mode."""
    if key.startswith("KeepBest") and "best" in memory:
        return {"snapshot": re.split(" min | max ", key)[-1]} | memory
    return memory
