"""Sequence packing: tokenized documents as sequences of one length."""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from tqdm import tqdm

from paceline.data.collate import IGNORED, padding_of
from paceline.data.read_ahead import Fetch, Prefetch
from paceline.data.sources.documents import (
    IDS,
    MASKS,
    Columns,
    Span,
    Tokens,
    concatenated,
    starts_of,
    tokens_of,
    unwrapped,
)
from paceline.data.sources.shards import Shards, checked_indices
from paceline.timeline.bins import best_fit
from paceline.timeline.blocks import BlockShuffle
from paceline.timeline.checks import Indices, flag, integer
from paceline.timeline.keys import digest
from paceline.timeline.samplers import Shuffle

if TYPE_CHECKING:
    from paceline.data.shards.blocks import Blocks

# Whole documents in shards are packed within groups of blocks that fill at least so many
# sequences, of which one may stay part empty. It decides the samples of stored runs.
_GROUP = 128


class _NoCache(torch.Tensor):
    """A sample's `use_cache`. With a cache, Hugging Face models let documents attend to each other.

    They need one False for the whole batch, so that is what any collate gets by stacking these.
    """

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.stack:
            return torch.tensor(False)
        return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]


def is_packed(sample: Any) -> bool:
    """Whether it is a sequence of a `Packed`."""
    return isinstance(sample, dict) and isinstance(sample.get("use_cache"), _NoCache)


class Packed:
    """Tokenized documents, packed into sequences of one length for a language model.

    A sample is a dict of `input_ids`, `position_ids`, `labels` and every other column in which the
    documents have a number for each token. Positions restart with each document and each sequence.
    Labels are the documents' own, or else the tokens, and are not shifted. They are -100 where a
    position restarts, on padding, and where a `completion_mask` or `assistant_masks` is 0. A batch
    also holds `use_cache`, one False, so that `model(**batch)` keeps the documents apart in a
    Hugging Face model that goes by `position_ids`, as Llama does and BLOOM and Mamba do not.

    Args:
        documents: A list or dataset of token lists, arrays or dicts; a Hugging Face `Dataset`, an
            Arrow table or column, or `Shards`; or a `Subset` of any of these. A flat array or
            memory map of tokens is one document.
        length: The number of tokens in a sequence.
        column: The field that holds the tokens. By default the only one, or `input_ids`.
        split: Lay the documents end to end in their order, and pad only the last sequence. With
            False, documents stay whole, in best-fit bins.
        overflow: With `split=False`, what becomes of a document that is longer than `length`: it
            is an "error", or "truncate" keeps its start, or "drop" leaves it out.
        pad_value: The token id for padding.

    >>> packed = Packed([[1, 2, 3], [4, 5], [6, 7]], length=4)
    >>> len(packed), packed[1]["input_ids"]
    (2, tensor([5, 6, 7, 0]))
    >>> packed[0]["position_ids"], packed[0]["labels"]
    (tensor([0, 1, 2, 0]), tensor([-100,    2,    3, -100]))
    >>> packed.documents(1), packed.sequences(1)
    ([1, 2], [0, 1])
    """

    def __init__(
        self,
        documents: Any,
        length: int,
        *,
        column: str | None = None,
        split: bool = True,
        overflow: Literal["error", "truncate", "drop"] = "error",
        pad_value: int = 0,
    ) -> None:
        self._length, split = integer("length", length), flag("split", split)
        self._pad_value = integer("pad_value", pad_value, least=None)
        if not (isinstance(overflow, str) and overflow in ("error", "truncate", "drop")):
            raise ValueError(f'overflow is {overflow!r}; it must be "error", "truncate" or "drop"')
        if split and overflow != "error":
            raise ValueError(f"overflow is {overflow!r}, but documents are split; pass split=False")
        documents, selected = unwrapped(documents)
        self._blocks: Blocks | None = None
        self._tokens: Tokens
        if isinstance(documents, Shards) and type(documents).__getitem__ is Shards.__getitem__:
            from paceline.data.sources.shard_tokens import ShardTokens

            self._blocks = documents._blocks
            self._tokens = ShardTokens(self._blocks, column, self._length)
        else:
            self._tokens = tokens_of(documents, column)
        self._selected, self._starts = selected, self._tokens.starts
        if selected is not None:
            self._selected = _selection(selected, len(self._starts) - 1)
            self._starts = starts_of(np.diff(self._starts)[self._selected])
        self._overflow, self._too_long = overflow, 0
        if not split:
            self._fit_lengths()
        if not self._starts[-1]:
            left = f" once those above length={length} are dropped" * bool(self._too_long)
            raise ValueError(f"the documents hold no tokens{left}")

        # Sequences in groups that are read together, and for whole documents the bins' members.
        groups = self._block_bounds()
        self._members: Indices | None = None
        if split:
            self._bounds = np.unique(-(-self._starts[groups] // self._length))
        else:
            self._members, self._cuts, self._bounds = self._bins(groups)
        self._layout_digest = digest(self._starts, np.array([self._length, split]))
        self._blocks_per_group = 1 if split else (len(groups) - 1) // (len(self._bounds) - 1)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return self._samples([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        if type(self).__getitem__ is not Packed.__getitem__:  # a subclass, under torch's Subset
            return [self[index] for index in indices]
        return self._samples(indices)

    def documents(self, index: int) -> list[int]:
        """The indices of the documents that sequence `index` holds, in their order there."""
        documents = self._documents(int(checked_indices([index], len(self))[0]))
        return [int(n) for n in documents if self._starts[n + 1] > self._starts[n]]

    def sequences(self, document: int) -> list[int]:
        """The indices of the sequences that hold this document: none, if it is empty or dropped."""
        (document,) = checked_indices([document], len(self._starts) - 1)
        start, stop = self._starts[document : document + 2].tolist()
        if start == stop:
            return []
        if self._members is None:
            return list(range(start // self._length, (stop - 1) // self._length + 1))
        return [int(self._cuts.searchsorted((self._members == document).argmax(), "right")) - 1]

    def _order(self) -> BlockShuffle | Shuffle:
        if self._blocks is None:
            return Shuffle()
        window = max(self._blocks.window // self._blocks_per_group, 1)
        identity = f"{self._blocks.catalog.order_identity}-{self._layout_digest}"
        return BlockShuffle(self._bounds, window, identity)

    def _identity(self) -> str | None:
        return f"{self._blocks.catalog.identity}-{self._layout_digest}" if self._blocks else None

    def _checksums(self) -> dict[str, str]:
        packing = f"{self._starts[-1]:,} tokens, length={self._length}, {self._layout_digest}"
        return {"packing": packing} | (self._blocks.catalog.checksums() if self._blocks else {})

    def _is_slow_out_of_order(self) -> bool:
        return self._blocks is not None and self._blocks.exceeds_cache

    def _prefetcher(self) -> Prefetch | None:
        return self._prefetch if self._blocks and self._blocks.cached_bytes else None

    def _prefetch(self, indices: Indices) -> list[Fetch]:
        assert self._blocks is not None
        if self._members is None:
            documents = self._starts.searchsorted(indices * self._length, "right") - 1
            used = int((self._starts.searchsorted((indices + 1) * self._length) - documents).sum())
        else:
            documents = np.concatenate([self._documents(index) for index in indices.tolist()])
            used = len(documents)
        return self._blocks.prefetch(self._stored(documents), used)

    def _block_bounds(self) -> Indices:
        """The first document of each block, and the count. Shuffled documents have no blocks."""
        selected, count = self._selected, len(self._starts) - 1
        if self._blocks is None or (selected is not None and (np.diff(selected) < 0).any()):
            return np.array([0, count])
        bounds: Indices = self._blocks.catalog.bounds
        return bounds if selected is None else np.unique(selected.searchsorted(bounds))

    def _fit_lengths(self) -> None:
        """Apply `overflow`. A dropped document keeps its number, as an empty one."""
        lengths = np.diff(self._starts)
        is_long = lengths > self._length
        self._too_long = int(is_long.sum())
        if self._too_long and self._overflow == "error":
            raise ValueError(
                f"document {lengths.argmax()} has {lengths.max()} tokens, above "
                f"length={self._length} (as have {self._too_long - 1} others); raise length, or "
                'pass overflow="truncate", overflow="drop" or split=True'
            )
        lengths[is_long] = self._length if self._overflow == "truncate" else 0
        self._starts = starts_of(lengths)

    def _bins(self, blocks: Indices) -> tuple[Indices, Indices, Indices]:
        """The documents bin by bin, where each bin starts, and the first bin of each group."""
        lengths = np.diff(self._starts)
        edges, least = [0], _GROUP * self._length
        for edge, tokens in zip(blocks.tolist(), self._starts[blocks].tolist(), strict=True):
            if min(tokens - self._starts[edges[-1]], self._starts[-1] - tokens) >= least:
                edges.append(edge)
        members, sizes = [], []
        groups = list(pairwise([*edges, len(lengths)]))
        for start, stop in tqdm(groups, "paceline: packing", unit="block", delay=2):
            own = start + np.flatnonzero(lengths[start:stop])
            bins = best_fit(lengths[own], self._length)
            members.append(own[bins.argsort(kind="stable")])
            sizes.append(np.bincount(bins))
        cuts = starts_of(np.concatenate(sizes))
        return np.concatenate(members), cuts, starts_of([len(each) for each in sizes])

    def _documents(self, index: int) -> Indices:
        """Those that have tokens in a sequence, and perhaps some empty ones."""
        if self._members is not None:
            return self._members[self._cuts[index] : self._cuts[index + 1]]
        start, stop = index * self._length, min((index + 1) * self._length, self._starts[-1])
        first = self._starts.searchsorted(start, "right") - 1
        return np.arange(first, self._starts.searchsorted(stop))

    def _stored(self, documents: Indices) -> Indices:
        return documents if self._selected is None else self._selected[documents]

    def _layout(self, index: int) -> tuple[list[Span], Indices]:
        """Where a sequence's tokens are stored, and how many each of its documents gives."""
        documents = self._documents(index)
        starts, stops = self._starts[documents], self._starts[documents + 1]
        shifts = self._tokens.starts[self._stored(documents)] - starts
        if self._members is None:
            starts[0] = index * self._length
            stops[-1] = min(stops[-1], starts[0] + self._length)
        spans: list[Span] = []
        for start, stop in zip((starts + shifts).tolist(), (stops + shifts).tolist(), strict=True):
            if stop > start:
                spans.append((spans.pop()[0] if spans and spans[-1][1] == start else start, stop))
        return spans, stops - starts

    def _samples(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        layouts = [self._layout(index) for index in checked_indices(indices, len(self)).tolist()]
        pieces = iter(self._tokens.read([span for spans, _ in layouts for span in spans]))
        return [
            self._sample(concatenated(islice(pieces, len(spans)), self._tokens.types), counts)
            for spans, counts in layouts
        ]

    def _sample(self, columns: Columns, counts: Indices) -> dict[str, torch.Tensor]:
        """From the documents' values, end to end, and how many each document gives."""
        gap = self._length - int(counts.sum())
        counts = np.append(counts, gap)  # padding is like one more document
        positions = np.arange(self._length) - np.repeat(counts.cumsum() - counts, counts)
        is_predicted = positions[: self._length - gap] > 0
        if (attended := columns.get("attention_mask")) is not None and (
            is_predicted[1:] & (attended[1:] > attended[:-1])
        ).any():
            raise ValueError("a document is padded on the left; tokenize with padding=False")
        for name in columns.keys() & MASKS:
            is_predicted &= columns[name] != 0
        labels = np.where(is_predicted, columns.pop("labels", columns[IDS]), IGNORED)
        columns.pop("attention_mask", None)  # a model that gets one ignores where positions restart

        def padded(values: np.ndarray, value: int) -> np.ndarray:
            return np.concatenate([values, np.full(gap, value, values.dtype)]) if gap else values

        arrays = {
            IDS: padded(columns.pop(IDS), self._pad_value),
            "position_ids": positions,
            "labels": padded(labels, IGNORED),
            **{n: padded(v, padding_of(n)) for n, v in columns.items()},
        }
        sample = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return sample | {"use_cache": torch.tensor(False).as_subclass(_NoCache)}

    def __repr__(self) -> str:
        full = self._starts[-1] / (len(self) * self._length)
        fate = "truncated" if self._overflow == "truncate" else "dropped"
        lost = f", {self._too_long:,} {fate}" * bool(self._too_long)
        return (
            f"<Packed: {len(self._starts) - 1:,} documents in {len(self):,} sequences of "
            f"{self._length}, {full:.1%} full{lost}>"
        )


def _selection(indices: Indices, count: int) -> Indices:
    if len(indices) and not -count <= indices.min() <= indices.max() < count:
        raise IndexError(
            f"the Subset has indices up to {np.abs(indices).max()}, but there are {count} "
            "documents; a flat array is one document, so slice it instead"
        )
    return indices % max(count, 1)
