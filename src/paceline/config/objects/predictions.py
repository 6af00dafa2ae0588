"""The file of predictions that `paceline test` writes."""

import csv
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline.config import datasets
from paceline.config.objects.objective import is_classifier
from paceline.config.schema import Config
from paceline.store.files import replacing
from paceline.store.metrics.spreadsheet import _as_text as as_text
from paceline.timeline.checks import Indices

Columns = dict[str, Any]  # each a tensor or a list, with a row for each sample

_MOST_COLUMNS = 16_000  # as in a spreadsheet


def of(model: Any, batch: Any) -> Columns:
    *inputs, target = batch
    return {"target": target, "output": model(*inputs)}


def named(rows: Columns, data: Any, indices: Indices | None, config: Config) -> Columns:
    """With each sample's index, a classifier's class, and the names that the data has for them."""
    targets, output = rows["target"], rows["output"]
    leaf = targets
    while not torch.is_tensor(leaf) and not isinstance(leaf, list):
        leaf = next(iter(leaf.values() if isinstance(leaf, Mapping) else leaf))
    indices = np.arange(len(leaf)) if indices is None else np.asarray(indices)
    columns: Columns = {"index": torch.from_numpy(indices.astype(np.int64))}
    if (names := datasets.sample_names(data, indices)) is not None:
        columns["name"] = names
    if is_classifier(config):
        columns["prediction"] = output.argmax(1)
    columns["target"] = targets
    classes = datasets.class_names(data)
    # A transform may have merged or renumbered the classes.
    if is_classifier(config) and classes and output.shape[1:] == (len(classes),):
        for name in ("prediction", "target"):
            if columns[name].ndim == 1:
                by_number = dict(enumerate(classes))
                columns[f"{name}_name"] = [by_number.get(n, "") for n in columns[name].tolist()]
    return columns | {"output": output}


def joined(runs: Sequence[tuple[Mapping[str, Any], Columns]]) -> Columns:
    """Several runs' rows, each after its run's labels. Folds are merged, in the order of the data.

    Args:
        runs: Each run's name as "run" and the config keys in which it differs, and its rows.
    """
    shapes = [{n: getattr(c, "shape", ())[1:] for n, c in columns.items()} for _, columns in runs]
    nested = [c for c in runs[0][1].values() if not isinstance(c, torch.Tensor | list)]
    if nested or any(each != shapes[0] for each in shapes):
        raise ValueError("the runs' outputs are nested or differ in shape; test each one by itself")
    merged: dict[str, int] = {}
    places, labels = [], []
    for own, columns in runs:
        rest = {key: value for key, value in own.items() if key not in ("run", "data.fold")}
        place = merged.setdefault(json.dumps(rest, sort_keys=True), len(merged))
        places += [(place, index) for index in columns["index"].tolist()]
        labels += [own] * len(columns["index"])
    order = sorted(range(len(places)), key=places.__getitem__)
    keys = dict.fromkeys(key for own, _ in runs for key in own)
    table: Columns = {key: [labels[row].get(key) for row in order] for key in keys}
    for name, first in runs[0][1].items():
        parts = [columns[name] for _, columns in runs]
        if isinstance(first, list):
            values = [value for part in parts for value in part]
            table[name] = [values[row] for row in order]
        else:
            table[name] = torch.cat(parts)[order]
    return table


def write(columns: Columns, path: Path) -> None:
    if path.suffix.lower() == ".pt":
        if columns["index"].equal(torch.arange(len(columns["index"]))):
            columns = {name: values for name, values in columns.items() if name != "index"}
        with replacing(path, binary=True) as file:
            torch.save(columns, file)
        return
    tensors = [each for each in columns.values() if not isinstance(each, list)]
    if not all(map(torch.is_tensor, tensors)) or sum(t[0].numel() for t in tensors) > _MOST_COLUMNS:
        raise ValueError("the outputs or targets are too large or nested for CSV; name a .pt file")
    cells = {}
    for name, values in columns.items():
        if isinstance(values, list):
            cells[name] = [as_text(each) if isinstance(each, str) else each for each in values]
            continue
        table = (values.float() if values.dtype is torch.bfloat16 else values).numpy()
        for place, column in enumerate(table.reshape(len(table), -1).T):
            cells[name if table[0].size == 1 else f"{name}_{place}"] = column
    with replacing(path) as file:
        writer = csv.writer(file)
        writer.writerow(map(as_text, cells))
        writer.writerows(zip(*cells.values(), strict=True))
