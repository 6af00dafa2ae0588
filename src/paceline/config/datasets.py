"""What a dataset can tell of itself: its size and labels, and its samples' and classes' names."""

import os
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset

from paceline.data.sources.arrays import Columns
from paceline.data.sources.combined import leading, open_data
from paceline.data.sources.datasets import Samples
from paceline.data.sources.stream import Stream

DATA_ARGUMENTS = ("n", "labels", "data_source")

_NAME_COLUMNS = ("id", "idx", "name", "file_name", "filename", "file", "path", "image_id")


def arguments(data: Any) -> dict[str, Callable[[], Any]]:
    """The `DATA_ARGUMENTS`, each computed only if a target has an argument of that name."""
    data = leading(data)
    return {
        "n": partial(size_of, data),
        "labels": cache(partial(_labels_of, data)),
        "data_source": partial(_as_dataset, data),
    }


def is_stream(data: Any) -> bool:
    return isinstance(data, Stream | IterableDataset)


def varies_by_epoch(data: Any) -> bool:
    return callable(data) and not hasattr(data, "__len__")


def size_of(data: Any) -> int | None:
    """The number of samples, or None for a stream or a function of the epoch."""
    if is_stream(data) or varies_by_epoch(data):
        return None
    return len(open_data(leading(data)))


def _as_dataset(data: Any) -> Any:
    """A torch sampler would take a tuple of two columns for two samples."""
    if isinstance(data, tuple | dict) and isinstance(source := open_data(data), Columns):
        return _Rows(source)
    return data


class _Rows:
    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    def __len__(self) -> int:
        return len(self._columns)

    def __getitem__(self, index: int) -> Any:
        return self._columns.rows(np.array([index]))[0]


def _labels_of(data: Any) -> Any:
    """The second item of each sample, without reading the first where that can be done."""
    if size_of(data) is not None:
        source = open_data(data)
        everything = np.arange(len(source))
        if isinstance(source, Columns):
            first = source.gather(everything[:1], None)
            if isinstance(first, list) and len(first) > 1:
                blocks = np.array_split(everything, len(everything) // 1024 + 1)
                return np.concatenate([np.asarray(source.gather(b, None)[1]) for b in blocks])
        elif isinstance(source, Samples) and hasattr(source.dataset, "targets"):
            return np.asarray(source.dataset.targets)[source.keys(everything)]
        elif isinstance(source, Samples) and (column := _class_column(source.dataset)):
            return np.asarray(source.dataset[column])[source.keys(everything)]
        elif isinstance(sample := data[0], tuple | list) and len(sample) > 1:
            return np.array([data[index][1] for index in range(len(data))])
    raise ValueError(
        "it needs the data's labels, and finds neither (input, label) pairs nor `.targets`; "
        "give the labels or weights as a list or a file"
    )


def class_names(data: Any) -> list[str] | None:
    """`classes`, as in torchvision, or the names of a Hugging Face dataset's ClassLabel."""
    while isinstance(data, Subset):
        data = data.dataset
    column = _class_column(data)
    names = data.features[column].names if column else getattr(data, "classes", None)
    return list(map(str, names)) if isinstance(names, Iterable) else None


def sample_names(data: Any, indices: Any) -> list[str] | None:
    """The paths in `samples`, as in torchvision, or a Hugging Face dataset's ids or file names."""
    while isinstance(data, Subset):
        data, indices = data.dataset, np.asarray(data.indices)[indices]
    if hasattr(data, "column_names") and hasattr(data, "select"):
        table = data.select(indices).with_format("arrow")
        for column in (name for name in _NAME_COLUMNS if name in data.column_names):
            return list(map(str, table.select_columns(column)[:][column].to_pylist()))
        for column, feature in data.features.items():
            if type(feature).__name__ in ("Image", "Audio", "Video"):
                files = table.select_columns(column)[:].flatten()[f"{column}.path"].to_pylist()
                return files if all(files) else None
    samples = getattr(data, "samples", None)
    if not (isinstance(samples, list) and len(samples) == len(data)):
        return None
    names = [samples[i][0] if isinstance(samples[i], tuple) else samples[i] for i in indices]
    is_path = isinstance(names[0], str | os.PathLike) and os.path.exists(names[0])
    return list(map(str, names)) if is_path else None


def _class_column(data: Any) -> str | None:
    """That of a Hugging Face dataset's labels."""
    features = data.features if hasattr(data, "column_names") and hasattr(data, "features") else {}
    named = [name for name, feature in features.items() if hasattr(feature, "names")]
    usual = [name for name in named if name in ("label", "labels")]
    return named[0] if len(named) == 1 else next(iter(usual), None)
