"""The records of older run folders, as today's. No other file knows of formats 1 and 2.

Each function is pure, is called as its record is read, and leaves today's records as they are. So
looking at an old folder never changes it, and a resumed one holds old and new records side by side.
"""

import re
from typing import Any

from paceline.store.direction import higher_is_better

FORMAT = 3

Record = dict[str, Any]


def manifest(stored: Record) -> Record:
    """The contents of run.json."""
    return {"layout": None, "settable": None} | stored | {"format": FORMAT}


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
        "accumulated": [],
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


def hyperparameters(stored: Any, given: Any) -> Any:
    """With the `given` text of each object that was recorded in less detail, as "ReLU()" was."""
    if isinstance(stored, dict) and isinstance(given, dict):
        return {key: hyperparameters(value, given.get(key)) for key, value in stored.items()}
    if isinstance(stored, list) and isinstance(given, list) and len(stored) == len(given):
        return list(map(hyperparameters, stored, given))
    if not (isinstance(stored, str) and isinstance(given, str)):
        return stored
    if not re.search(r"^partial\(|\(\)| object>", stored):
        return stored
    texts = (
        re.sub(r"<(?:\S+ )??(?:\S*\.)?(\w+)(?: object)?'?>", r"\1", t) for t in (stored, given)
    )
    old, new = (set(re.findall(r"[\w.+-]+", text)) for text in texts)
    return given if old <= new else stored


def saved_config(stored: Record) -> Record:
    """config.yaml. A validation that named no transform had none, and a rule's mode was "min"."""
    config, validate, rules = dict(stored), stored.get("validate", {}), stored.get("rules")
    tables: Record = {key: value for key, value in stored.items() if isinstance(value, dict)}
    plan, data = tables.get("plan", {}), tables.get("data", {})
    has_data = any(data.get(key) for key in ("validation", "holdout", "folds"))
    if plan.get("transform") and has_data and validate is not None:
        own = {"every", "batch_size", "max_steps_per_epoch", "sampler", "transform", "collate"}
        if isinstance(validate, dict) and validate and own.isdisjoint(validate):
            config["validate"] = {n: _validation(v) for n, v in validate.items() if v is not None}
        else:
            config["validate"] = _validation(validate)
    if rules:
        config["rules"] = list(map(_rule, rules)) if isinstance(rules, list) else _rule(rules)
    return config


def _validation(keys: Any) -> Record:
    return {"transform": None} | (keys if isinstance(keys, dict) else {"every": keys})


def _rule(keys: Any) -> Any:
    target = keys.get("_target_", "") if isinstance(keys, dict) else ""
    if not target.endswith(("KeepBest", "EarlyStopping")):
        return keys
    metric = keys.get("metric", keys.get("_args_", [""])[0])
    return {"mode": "min"} | keys if higher_is_better(metric) is None else keys
