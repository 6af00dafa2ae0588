"""Tokenized documents of any kind as one long row of tokens, which `Packed` reads in spans."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import Subset
from tqdm import tqdm

from paceline.timeline.checks import Indices

Span = tuple[int, int]  # a start and a stop, counting the tokens of all documents


class Tokens(Protocol):
    starts: Indices  # of each document, and then the number of tokens

    def read(self, spans: list[Span]) -> list[np.ndarray]: ...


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
        if documents.ndim > 1:
            documents, column = documents[column_among(list(documents), column)], None
        documents = documents.to_numpy()
    elif isinstance(documents, Mapping) and 0 not in documents:  # as a tokenizer returns
        documents, column = documents[column_among(list(documents), column)], None
    if isinstance(documents, str) or not hasattr(documents, "__getitem__"):
        raise TypeError(
            f"documents is a {type(documents).__name__}; it must be a list or a dataset of "
            "tokenized documents, or an array of tokens"
        )
    if len(documents) and np.ndim(first := documents[0]) == 0 and hasattr(first, "__index__"):
        return FlatTokens(documents)
    return ListedTokens(documents, column)


class FlatTokens:
    """An array or a memory map of tokens, which is one document."""

    def __init__(self, tokens: Any) -> None:
        self._tokens, self.starts = tokens, np.array([0, len(tokens)])
        as_tokens(tokens[:1], "the array")

    def read(self, spans: list[Span]) -> list[np.ndarray]:
        return [as_tokens(self._tokens[start:stop], "the array") for start, stop in spans]


class ListedTokens:
    """A list or a dataset of documents, or of dicts that hold them."""

    def __init__(self, documents: Any, column: str | None) -> None:
        self._documents, self._column = documents, column
        numbers = tqdm(range(len(documents)), "paceline: counting tokens", unit="doc", delay=2)
        self.starts = starts_of(np.fromiter((len(self._document(n)) for n in numbers), np.int64))

    def read(self, spans: list[Span]) -> list[np.ndarray]:
        return [joined(self.starts, span, self._part) for span in spans]

    def _document(self, number: int) -> Any:
        return document_in(self._documents[number], self._column, f"document {number}")

    def _part(self, number: int, start: int, stop: int) -> np.ndarray:
        document, counted = self._document(number), self.starts[number + 1] - self.starts[number]
        if len(document) != counted:
            raise ValueError(
                f"document {number} has {len(document)} tokens, but had {counted} when it was "
                "packed; its length must stay the same"
            )
        return as_tokens(document[start:stop], f"document {number}")


class ArrowTokens:
    """An Arrow column of lists: by itself, in a table or in a Hugging Face Dataset."""

    def __init__(self, documents: Any, column: str | None) -> None:
        self._documents, self._column = documents, column
        lengths = [arrow_lengths(chunk, "the column") for chunk in self._chunks()]
        self.starts = starts_of(np.concatenate([np.empty(0, np.int64), *lengths]))
        self._cuts = starts_of([each.sum() for each in lengths])
        self._cached_values = list(map(arrow_values, self._chunks()))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cached_values": []}  # a Dataset pickles as the names of its files

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._cached_values = list(map(arrow_values, self._chunks()))

    def read(self, spans: list[Span]) -> list[np.ndarray]:
        values = self._cached_values
        return [joined(self._cuts, span, lambda n, a, b: values[n][a:b]) for span in spans]

    def _chunks(self) -> list[Any]:
        data = self._documents.data if _is_hugging_face(self._documents) else self._documents
        if hasattr(data, "column_names"):
            data = data.column(column_among(data.column_names, self._column))
        return list(getattr(data, "chunks", [data]))


def column_among(names: list[Any], column: str | None) -> Any:
    """The column that was asked for, or else the only one, or else `input_ids`."""
    if column is None and len(names) == 1:
        return names[0]
    if (column or "input_ids") not in names:
        asked = "no column was named" if column is None else f"there is no column {column!r}"
        raise ValueError(f"{asked}; pass column= the one of {names} that holds the tokens")
    return column or "input_ids"


def document_in(sample: Any, column: str | None, where: str) -> Any:
    """The tokens of a sample, as they are stored."""
    if isinstance(sample, Mapping):
        try:
            sample = sample[column_among(list(sample), column)]
        except ValueError as error:
            raise ValueError(f"in {where}, {error}") from None
    elif column is not None:
        raise TypeError(f"column is {column!r}, but {where} is not a dict")
    is_list = isinstance(sample, list | tuple) and (not sample or type(sample[0]) is int)
    if not is_list:
        as_tokens(sample[:1] if isinstance(sample, Sequence) else sample, where)
    return sample


def as_tokens(values: Any, where: str) -> np.ndarray:
    """A flat array of integers."""
    array = np.asarray(values.cpu() if isinstance(values, torch.Tensor) else values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        held = f"{array.dtype} values in shape {array.shape}" if array.ndim else repr(values)[:40]
        held = "text" if array.dtype.kind in "US" else held
        raise TypeError(f"{where} holds {held}; it must be a flat list of token ids")
    return array


def arrow_lengths(chunk: Any, where: str) -> Indices:
    """The lengths of an Arrow array of lists, from its offsets."""
    kind = getattr(chunk.type, "value_type", None)
    if kind is None or not sys.modules["pyarrow"].types.is_integer(kind):
        raise TypeError(f"{where} holds {chunk.type}; it must hold lists of token ids")
    if chunk.null_count or chunk.flatten().null_count:
        raise ValueError(f"{where} holds a null; filter out documents that lack their tokens")
    lengths: Indices = chunk.value_lengths().to_numpy().astype(np.int64)
    return lengths


def arrow_values(chunk: Any) -> Any:
    """The tokens of an Arrow array of lists, end to end and not copied."""
    return chunk.flatten().to_numpy()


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


def joined(cuts: Indices, span: Span, part: Callable[[int, int, int], Any]) -> np.ndarray:
    """The tokens of a span, from a function that reads within one piece."""
    return np.concatenate([part(*each) for each in parts_of(cuts, span)], dtype=np.int64)


def _is_hugging_face(documents: Any) -> bool:
    """Whether it is a Dataset that gives its rows as they are stored, with no transform."""
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)
    return type(documents) is kind and documents.format["type"] != "custom"
