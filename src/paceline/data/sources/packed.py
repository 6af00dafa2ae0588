"""Sequence packing: tokenized documents as sequences of one length."""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from tqdm import tqdm

from paceline.data.read_ahead import Fetch, Prefetch
from paceline.data.sources.documents import Span, Tokens, starts_of, tokens_of, unwrapped
from paceline.data.sources.shards import Shards, checked_indices
from paceline.timeline.bins import best_fit
from paceline.timeline.blocks import BlockShuffle
from paceline.timeline.checks import Indices, flag, integer
from paceline.timeline.keys import digest
from paceline.timeline.samplers import Shuffle

if TYPE_CHECKING:
    from paceline.data.shards.blocks import Blocks

_IGNORED = -100  # the ignore_index of torch's cross_entropy
# Whole documents in shards are packed within groups of blocks that fill at least so many
# sequences, of which one may stay part empty. It decides the samples of stored runs.
_GROUP = 128


class Packed:
    """Tokenized documents, packed into sequences of one length for a language model.

    A sample is a dict of `input_ids`, `position_ids` and `labels`. Positions restart with each
    document and each sequence, and labels are -100 there and on padding, as Hugging Face models
    expect. Labels are not shifted.

    Args:
        documents: A list or dataset of token lists, arrays or dicts; a Hugging Face `Dataset`, an
            Arrow table or column, or `Shards`; or a `Subset` of any of these. A flat array or
            memory map of tokens is one document.
        length: The number of tokens in a sequence.
        column: The field that holds the tokens. By default the only one, or `input_ids`.
        split: Lay the documents end to end in their order, and pad only the last sequence. With
            False, documents stay whole, in best-fit bins, and none may be longer than `length`.
        pad_value: The token id for padding.

    >>> packed = Packed([[1, 2, 3], [4, 5], [6, 7]], length=4)
    >>> len(packed), packed[1]["input_ids"]
    (2, tensor([5, 6, 7, 0]))
    >>> packed[0]["position_ids"], packed[0]["labels"]
    (tensor([0, 1, 2, 0]), tensor([-100,    2,    3, -100]))
    """

    def __init__(
        self,
        documents: Any,
        length: int,
        *,
        column: str | None = None,
        split: bool = True,
        pad_value: int = 0,
    ) -> None:
        self._length, split = integer("length", length), flag("split", split)
        self._pad_value = integer("pad_value", pad_value, least=None)
        documents, selected = unwrapped(documents)
        self._blocks: Blocks | None = None
        self._tokens: Tokens
        if isinstance(documents, Shards) and type(documents).__getitem__ is Shards.__getitem__:
            from paceline.data.shards.tokens import ShardTokens

            self._blocks = documents._blocks
            self._tokens = ShardTokens(self._blocks, column, self._length)
        else:
            self._tokens = tokens_of(documents, column)
        self._selected, self._starts = selected, self._tokens.starts
        if selected is not None:
            self._selected = _selection(selected, len(self._starts) - 1)
            self._starts = starts_of(np.diff(self._starts)[self._selected])
        if not self._starts[-1]:
            raise ValueError("the documents hold no tokens")

        # Sequences in groups that are read together, and for whole documents the bins' members.
        groups = self._block_bounds()
        self._members: Indices | None = None
        if split:
            self._bounds = np.unique(-(-self._starts[groups] // self._length))
        else:
            self._members, self._cuts, self._bounds = self._bins(groups)
        self._blocks_per_group = 1 if split else (len(groups) - 1) // (len(self._bounds) - 1)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return self._sequences([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        if type(self).__getitem__ is not Packed.__getitem__:  # a subclass, under torch's Subset
            return [self[index] for index in indices]
        return self._sequences(indices)

    def _order(self) -> BlockShuffle | Shuffle:
        if self._blocks is None:
            return Shuffle()
        window = max(self._blocks.window // self._blocks_per_group, 1)
        layout = digest(self._starts, np.array([self._length, self._members is None]))
        return BlockShuffle(self._bounds, window, f"{self._blocks.catalog.identity}-{layout}")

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

    def _bins(self, blocks: Indices) -> tuple[Indices, Indices, Indices]:
        """The documents bin by bin, where each bin starts, and the first bin of each group."""
        lengths = np.diff(self._starts)
        if lengths[longest := lengths.argmax()] > self._length:
            raise ValueError(
                f"document {longest} has {lengths[longest]} tokens, above length={self._length} "
                f"(as have {(lengths > self._length).sum() - 1} others); truncate them, raise "
                "length, or pass split=True"
            )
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

    def _sequences(self, indices: Sequence[int]) -> list[dict[str, torch.Tensor]]:
        layouts = [self._layout(index) for index in checked_indices(indices, len(self)).tolist()]
        pieces = iter(self._tokens.read([span for spans, _ in layouts for span in spans]))
        samples, places = [], np.arange(self._length)
        for spans, counts in layouts:
            filled = int(counts.sum())
            tokens = np.full(self._length, self._pad_value, np.int64)
            np.concatenate(list(islice(pieces, len(spans))), out=tokens[:filled])
            counts = np.append(counts, self._length - filled)  # padding is like one more document
            positions = places - np.repeat(counts.cumsum() - counts, counts)
            labels = np.where((positions == 0) | (places >= filled), _IGNORED, tokens)
            arrays = {"input_ids": tokens, "position_ids": positions, "labels": labels}
            samples.append({name: torch.from_numpy(array) for name, array in arrays.items()})
        return samples

    def __repr__(self) -> str:
        full = self._starts[-1] / (len(self) * self._length)
        return (
            f"<Packed: {len(self._starts) - 1:,} documents in {len(self):,} sequences of "
            f"{self._length}, {full:.1%} full>"
        )


def _selection(indices: Indices, count: int) -> Indices:
    if len(indices) and not -count <= indices.min() <= indices.max() < count:
        raise IndexError(
            f"the Subset has indices up to {np.abs(indices).max()}, but there are {count} "
            "documents; a flat array is one document, so slice it instead"
        )
    return indices % max(count, 1)
