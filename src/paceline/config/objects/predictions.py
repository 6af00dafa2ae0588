"""The file of predictions that `paceline test` writes."""

import csv
from pathlib import Path
from typing import Any

import torch

from paceline.config.schema import Config
from paceline.store.files import replacing

_MOST_COLUMNS = 16_000  # as in a spreadsheet


def check(path: Path, config: Config) -> None:
    """Refuse before the work, and not after it."""
    if config.objective:
        raise ValueError(
            "--predictions needs a config with `loss`: an objective does not show what the model "
            "gives; in a script, call paceline.load and run.predict"
        )
    if path.suffix.lower() not in (".csv", ".pt"):
        raise ValueError(f"--predictions is {path}; its name must end in .csv or .pt")
    if not path.parent.is_dir():
        raise ValueError(f"--predictions is {path}, but there is no folder {path.parent}")


def of(model: Any, batch: Any) -> dict[str, Any]:
    *inputs, target = batch
    return {"target": target, "output": model(*inputs)}


def write(rows: dict[str, Any], path: Path, *, with_class: bool) -> None:
    """A row for each sample, in the order of the data. A classifier's also has its class."""
    if with_class:
        rows = {"prediction": rows["output"].argmax(1), **rows}
    if path.suffix.lower() == ".pt":
        with replacing(path, binary=True) as file:
            torch.save(rows, file)
        return
    if not all(map(torch.is_tensor, rows.values())) or (
        sum(each[0].numel() for each in rows.values()) > _MOST_COLUMNS
    ):
        raise ValueError("the outputs or targets are too large or nested for CSV; name a .pt file")
    columns = {}
    for name, values in rows.items():
        table = (values.float() if values.dtype is torch.bfloat16 else values).numpy()
        for place, column in enumerate(table.reshape(len(table), -1).T):
            columns[name if table[0].size == 1 else f"{name}_{place}"] = column
    with replacing(path) as file:
        writer = csv.writer(file)
        writer.writerow(["index", *columns])
        writer.writerows(zip(range(len(rows["output"])), *columns.values(), strict=True))
