"""`data.holdout` and `data.folds` as pairs of train and validation indices."""

import warnings
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from paceline.config import datasets, groups
from paceline.config.calls import build
from paceline.config.mistakes import blamed_on
from paceline.config.numbers import Numbers
from paceline.config.schema import Data
from paceline.data.sources.combined import takes_sampler
from paceline.store.extras import missing_extra
from paceline.timeline.splits import Split, holdout, kfold


def pairs(data: Data, samples: Any) -> list[Split]:
    """One for a holdout, or one for each fold. With `data.groups`, no group is on both sides."""
    key, supplies = "data.holdout" if data.holdout else "data.folds", datasets.arguments(samples)
    with blamed_on(key):
        if (size := supplies["n"]()) is None:
            raise ValueError("only data of one fixed size can be split; give data.validation")
        if not takes_sampler(samples):
            raise ValueError(
                "a Mix with weights, a length or per_batch cannot be split; give data.validation"
            )
        with blamed_on("data.groups"):
            members = None if data.groups is None else groups.of_samples(data.groups, supplies)
        if isinstance(data.holdout, Numbers):
            data.holdout.check_bounds(size)
        given = build(data.holdout or data.folds, supplies)
        most = 1 if data.holdout else None
        if members is not None and isinstance(given, int | float):
            splitter = _group_splitter(given, size, is_holdout=bool(data.holdout))
            found = _split(splitter, size, np.zeros(size), members, most)
        elif hasattr(given, "get_n_splits"):
            labels = None
            with suppress(ValueError):  # a splitter that needs them says so
                labels = supplies["labels"]()
            found = _split(given, size, labels, members, most)
        elif data.holdout:
            is_pair = isinstance(given, tuple) and np.ndim(given[0])  # as paceline.holdout gives
            found = [given if is_pair else holdout(size, given)]
        else:
            found = kfold(size, given) if isinstance(given, int) else list(given)
        if members is not None:
            _check_apart(found, members)
    return found


def _check_apart(splits: list[Split], members: Any) -> None:
    for train, validation in splits:
        if len(both := np.intersect1d(members[train], members[validation])):
            raise ValueError(
                f"it puts the group {both[0].item()!r} on both sides; give a plain number, or "
                "a splitter for groups, such as sklearn.model_selection.StratifiedGroupKFold"
            )


def _group_splitter(number: float, size: int, *, is_holdout: bool) -> Any:
    try:
        from sklearn.model_selection import GroupKFold, GroupShuffleSplit
    except ModuleNotFoundError:
        raise ValueError(missing_extra("data.groups", "splits")) from None
    if not is_holdout:
        return GroupKFold(number)
    return GroupShuffleSplit(test_size=number / size if isinstance(number, int) else number)


def _split(splitter: Any, size: int, labels: Any, members: Any, most: int | None) -> list[Split]:
    """The splits of a scikit-learn splitter, which are the same each time."""
    if getattr(splitter, "random_state", 0) is None:
        splitter.random_state = 0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The groups parameter is ignored")  # refused if it leaks
        try:
            return list(islice(splitter.split(np.zeros(size), labels, members), most))
        except (TypeError, ValueError) as error:
            absent = {"data.groups": members, "the data's labels": labels}
            hint = "".join(f" (it has not got {n})" for n, v in absent.items() if v is None)
            raise ValueError(f"{type(splitter).__name__} says: {error}{hint}") from None
