"""Tokenized documents of any kind as long rows of per-token values, which `Packed` reads in spans.

A column is per-token if every document has a number in it for each of its tokens.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import Subset
from tqdm import tqdm

from paceline.timeline.checks import Indices

Span = tuple[int, int]  # a start and a stop, counting the tokens of all documents
Columns = dict[str, Any]  # per-token values by name; the tokens are always under IDS
Types = dict[str, type]  # np.int64 or np.float32, for each per-token column

IDS = "input_ids"
MASKS = ("completion_mask", "assistant_masks", "attention_mask")  # 0 where there is no label
_NEEDED = ("labels", *MASKS)  # to leave one of these out would change the objective


class Tokens(Protocol):
    starts: Indices  # of each document, and then the number of tokens
    types: Types

    def read(self, spans: list[Span]) -> list[Columns]: ...


def unwrapped(documents: Any) -> tuple[Any, Indices | None]:
    """What lies under any `Subset`, and which of its documents are selected, if not all."""
    selected = None
    while type(documents) is Subset:
        indices = np.asarray(documents.indices, np.int64)
        selected = indices if selected is None else indices[selected]
        documents = documents.dataset
    if _is_hugging_face(documents) and documents._indices is not None:  # after shuffle or select
        indices = documents._indices.column(0).to_numpy().astype(np.int64)
        selected = indices if selected is None else indices[selected]
    return documents, selected


def tokens_of(documents: Any, column: str | None) -> Tokens:
    """The quickest way to read documents that are not in shards."""
    if _is_hugging_face(documents) or type(documents).__module__ == "pyarrow.lib":
        return ArrowTokens(documents, column)
    if hasattr(documents, "iloc"):  # pandas, whose [] goes by label
        is_table = documents.ndim > 1
        documents = (
            {n: c.to_numpy() for n, c in documents.items()} if is_table else documents.values
        )
    if isinstance(documents, Mapping) and 0 not in documents:  # as a tokenizer returns
        tokens = documents[column_among(list(documents), column)]
        return ListedTokens([documents] if _is_flat(tokens) else _Rows(documents, tokens), column)
    if isinstance(documents, str) or not hasattr(documents, "__getitem__"):
        raise TypeError(
            f"documents is a {type(documents).__name__}; it must be a list or a dataset of "
            "tokenized documents, or an array of tokens"
        )
    return ListedTokens([documents] if _is_flat(documents) else documents, column)


def _is_flat(values: Any) -> bool:
    return bool(len(values)) and hasattr(first := values[0], "__index__") and np.ndim(first) == 0


class _Rows:
    """A dict of columns as a list of dicts."""

    def __init__(self, columns: Mapping[str, Any], tokens: Any) -> None:
        self._count = len(tokens)
        self._columns = {n: c for n, c in columns.items() if _length(c) == self._count}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> dict[str, Any]:
        return {name: values[number] for name, values in self._columns.items()}


class ListedTokens:
    """A list or a dataset of documents, or of dicts that hold them."""

    def __init__(self, documents: Any, column: str | None) -> None:
        self._documents, self._column = documents, column
        lengths, common = np.empty(len(documents), np.int64), CommonColumns()
        for number in tqdm(range(len(documents)), "paceline: counting tokens", unit="doc", delay=2):
            columns = columns_in(documents[number], column, where := f"document {number}")
            common.add(columns, where)
            lengths[number] = len(columns[IDS])
        self.starts, self.types = starts_of(lengths), common.types

    def read(self, spans: list[Span]) -> list[Columns]:
        return [joined(self.starts, span, self._part, self.types) for span in spans]

    def _part(self, number: int, start: int, stop: int) -> Columns:
        where, counted = f"document {number}", self.starts[number + 1] - self.starts[number]
        columns = columns_in(self._documents[number], self._column, where)
        if len(columns[IDS]) != counted:
            raise ValueError(
                f"{where} has {len(columns[IDS])} tokens, but had {counted} when it was packed; "
                "its length must stay the same"
            )
        return cut(columns, start, stop, where)


class ArrowTokens:
    """Arrow columns of lists: one by itself, a table or a Hugging Face Dataset."""

    def __init__(self, documents: Any, column: str | None) -> None:
        self._documents, self._column = documents, column
        chunks, common = self._chunks(), CommonColumns()
        for _, columns in chunks:
            common.add(columns, "the table")
        self.starts = starts_of(np.concatenate([np.empty(0, np.int64), *(n for n, _ in chunks)]))
        self.types, self._cuts = common.types, starts_of([n.sum() for n, _ in chunks])
        self._cached_values = [columns for _, columns in chunks]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cached_values": []}  # a Dataset pickles as the names of its files

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._cached_values = [columns for _, columns in self._chunks()]

    def read(self, spans: list[Span]) -> list[Columns]:
        def part(number: int, start: int, stop: int) -> Columns:
            return cut(self._cached_values[number], start, stop, "the table")

        return [joined(self._cuts, span, part, self.types) for span in spans]

    def _chunks(self) -> list[tuple[Indices, Columns]]:
        table = self._documents.data if _is_hugging_face(self._documents) else self._documents
        if not hasattr(table, "column_names"):
            table = sys.modules["pyarrow"].table({self._column or IDS: table})
        batches = table.to_batches() if hasattr(table, "to_batches") else [table]
        return [arrow_columns(batch, self._column, "the table") for batch in batches]


class CommonColumns:
    """Finds the per-token columns that all documents have, and their types."""

    def __init__(self) -> None:
        self.types: Types = {}

    def add(self, columns: Columns, where: str) -> None:
        """Take in one document, or several that are laid end to end."""
        if not len(columns[IDS]):
            return
        if not self.types:
            self.types = dict.fromkeys(columns, np.int64)
        for name in self.types.keys() ^ columns.keys():
            if name in _NEEDED:
                has = "has" if name in columns else "lacks"
                raise ValueError(f"{where} {has} {name!r}, unlike others; all or none must have it")
            self.types.pop(name, None)
        for name in self.types.keys() - {IDS}:
            if _array(columns[name]).dtype.kind == "f":
                self.types[name] = np.float32


def column_among(names: list[Any], column: str | None) -> Any:
    """The column that was asked for, or else the only one, or else `input_ids`."""
    if column is None and len(names) == 1:
        return names[0]
    if (column or IDS) not in names:
        asked = "no column was named" if column is None else f"there is no column {column!r}"
        raise ValueError(f"{asked}; pass column= the one of {names} that holds the tokens")
    return column or IDS


def columns_in(sample: Any, column: str | None, where: str) -> Columns:
    """The tokens of a document and its other per-token fields, as they are stored."""
    others = {}
    if isinstance(sample, Mapping):
        others = dict(sample)
        try:
            sample = others.pop(column_among(list(sample), column))
        except ValueError as error:
            raise ValueError(f"in {where}, {error}") from None
    elif column is not None:
        raise TypeError(f"column is {column!r}, but {where} is not a dict")
    if not (isinstance(sample, list | tuple) and (not sample or type(sample[0]) is int)):
        _as_tokens(sample if _length(sample) is None else sample[:1], where)
    columns = {IDS: sample}
    for name, values in others.items():
        if (length := _length(values)) is None or name in (IDS, "position_ids"):
            continue
        if length == len(sample) and _are_numbers(values):
            columns[name] = values
        elif name in _NEEDED:
            raise _not_per_token(name, where)
    return columns


def arrow_columns(batch: Any, column: str | None, where: str) -> tuple[Indices, Columns]:
    """The lengths of a record batch's documents, and its per-token columns, end to end."""
    is_a, column = sys.modules["pyarrow"].types, column_among(batch.column_names, column)

    def lengths_of(lists: Any) -> Any:
        has_null = lists.null_count or lists.flatten().null_count
        return None if has_null else lists.value_lengths().to_numpy().astype(np.int64)

    tokens = batch.column(column)
    kind = tokens.type.value_type if hasattr(tokens, "value_lengths") else tokens.type
    if not (hasattr(tokens, "value_lengths") and (is_a.is_integer(kind) or is_a.is_null(kind))):
        raise TypeError(
            f"{column!r} in {where} holds {tokens.type}; it must hold lists of token ids"
        )
    if (lengths := lengths_of(tokens)) is None:
        raise ValueError(f"{where} holds a null; filter out documents that lack their tokens")
    columns = {IDS: tokens.flatten().to_numpy(zero_copy_only=False)}
    for name, lists in zip(batch.column_names, batch.columns, strict=True):
        if name in (column, IDS, "position_ids") or not hasattr(lists, "value_lengths"):
            continue
        kind = getattr(lists.type, "value_type", lists.type)
        is_number = is_a.is_integer(kind) or is_a.is_floating(kind) or is_a.is_boolean(kind)
        if is_number and np.array_equal(lengths_of(lists), lengths):
            columns[name] = lists.flatten().to_numpy(zero_copy_only=False)
        elif name in _NEEDED and lengths.any():
            raise _not_per_token(name, where)
    return lengths, columns


def _not_per_token(name: str, where: str) -> ValueError:
    return ValueError(
        f"{name!r} in {where} does not have one number for each token; make it as long as the "
        "tokens, or leave it out"
    )


def cut(columns: Columns, start: int, stop: int, where: str) -> Columns:
    """A part of each column, as an array."""
    part = {name: _array(values[start:stop]) for name, values in columns.items()}
    _as_tokens(part[IDS], where)
    return part


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)


def _length(values: Any) -> int | None:
    """That of a list, an array or the like. Text and single values have none."""
    if isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0:
        return None
    return len(values) if hasattr(values, "__len__") and hasattr(values, "__getitem__") else None


def _are_numbers(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return all(issubclass(t, int | float | np.number | np.bool) for t in set(map(type, values)))
    first = _array(values[:1])
    return first.ndim == 1 and first.dtype.kind in "biuf"


def _as_tokens(values: Any, where: str) -> None:
    array = _array(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        held = f"{array.dtype} values in shape {array.shape}" if array.ndim else repr(values)[:40]
        held = "text" if array.dtype.kind in "US" else held
        raise TypeError(f"{where} holds {held}; it must be a flat list of token ids")


def starts_of(lengths: Any) -> Indices:
    return np.append(0, np.cumsum(lengths, dtype=np.int64))


def parts_of(cuts: Indices, span: Span) -> Iterator[tuple[int, int, int]]:
    """Each piece between cuts that the span overlaps: its number, and a start and stop in it."""
    start, stop = span
    first, last = int(cuts.searchsorted(start, "right")) - 1, int(cuts.searchsorted(stop))
    edges = cuts[first : last + 1].tolist()
    for number, low, high in zip(range(first, last), edges, edges[1:], strict=False):
        if high > low:
            yield number, max(start, low) - low, min(stop, high) - low


def joined(
    cuts: Indices, span: Span, part: Callable[[int, int, int], Columns], types: Types
) -> Columns:
    """The columns of a span, from a function that reads within one piece."""
    return concatenated((part(*each) for each in parts_of(cuts, span)), types)


def concatenated(parts: Iterable[Columns], types: Types) -> Columns:
    """New arrays of these types."""
    parts = list(parts)
    return {
        name: np.concatenate([part[name] for part in parts], dtype=kind)
        for name, kind in types.items()
    }


def _is_hugging_face(documents: Any) -> bool:
    """Whether it is a Dataset that gives its rows as they are stored, with no transform."""
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)
    return type(documents) is kind and documents.format["type"] != "custom"
