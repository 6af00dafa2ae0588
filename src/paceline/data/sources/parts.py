"""A Mix, opened for reading: its sources side by side, with their samples numbered in a row."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline.data.collate import Allocate
from paceline.data.sources.arrays import Columns, gather, take
from paceline.data.sources.datasets import Samples
from paceline.data.sources.subsets import under
from paceline.timeline.checks import Indices
from paceline.timeline.weights import listed


class Part(NamedTuple):
    """One source that is not itself a Mix."""

    names: tuple[str, ...]  # from the outermost Mix inwards
    first: int  # the index of its first sample
    size: int
    source: Columns | Samples

    @property
    def path(self) -> str:
        return ".".join(self.names)

    def own(self, function: Any) -> Any:
        """Its transform or collate, from one for all sources or a dict by name."""
        for name in self.names:
            function = function.get(name) if isinstance(function, dict) else function
        return function


class Parts:
    """A batch takes one read from each source that has samples in it."""

    def __init__(self, mix: Any, parts: list[Part]) -> None:
        self.dataset, self.parts = mix, parts
        self._bounds = np.cumsum([0, *(part.size for part in parts)])
        self._firsts = [np.array(part.first) for part in parts]  # quicker to subtract than ints
        sources = self._sources = [part.source for part in parts]
        self.on_device = any(source.on_device for source in sources)
        self.listens = any(isinstance(source, Samples) and source.listens for source in sources)
        self.are_arrays = all(isinstance(source, Columns) for source in sources)

    def __len__(self) -> int:
        for part in self.parts:
            check_size(part.path, len(part.source), part.size)
        return self.parts[-1].first + self.parts[-1].size

    def split(self, indices: Indices) -> Iterator[tuple[Part, Indices]]:
        """Each source that has some of these indices, with their places among them."""
        owners = self._bounds.searchsorted(indices, "right") - 1
        places, ends = owners.argsort(kind="stable"), np.bincount(owners).cumsum().tolist()
        for part, (start, stop) in zip(self.parts, pairwise([0, *ends]), strict=False):
            if start < stop:
                yield part, places[start:stop]

    def gather(self, indices: Indices, allocate: Allocate | None) -> Any:
        """The batch, if all sources are arrays."""
        order = indices.argsort()  # which puts each source's indices together
        ordered = indices[order]
        cuts = pairwise(ordered.searchsorted(self._bounds).tolist())
        reads = []  # of each source with samples in the batch: its columns, and their rows
        source: Any
        for source, first, (start, stop) in zip(self._sources, self._firsts, cuts, strict=True):
            if stop - start == len(indices):
                return source.gather(indices - first, allocate)
            if start < stop:
                reads.append((source.by_name(), under(source.subsets, ordered[start:stop] - first)))
                if len(reads) == 1:
                    leader, names = source, reads[0][0].keys()
                elif reads[-1][0].keys() != names:
                    raise ValueError(f"the sources have different columns\n{self.advice(indices)}")
        back, columns = order.argsort(), []
        for name in names:
            pieces = [take(table[name], rows) for table, rows in reads]
            try:
                columns.append(gather(_joined(pieces), back, allocate))
            except (ValueError, TypeError, RuntimeError) as error:
                raise ValueError(f"{error}\n{self.advice(indices)}") from None
        return leader.assembled(columns)

    def advice(self, indices: Indices) -> str:
        """For a batch of several sources that could not be made."""
        return (
            f"The batch has samples of {listed(part.path for part, _ in self.split(indices))}. If "
            "those differ in structure, make them alike with transform={name: function}, or keep "
            "them apart with Mix(per_batch=True)."
        )


def _joined(pieces: list[Any]) -> Any:
    """One column's rows from several sources, end to end."""
    dtypes = {piece.dtype for piece in pieces}
    if len(dtypes) == 1 and isinstance(pieces[0], np.ndarray):
        return np.concatenate(pieces)
    if all(isinstance(dtype, np.dtype) and dtype.kind not in "biufc" for dtype in dtypes):
        return np.concatenate(pieces, dtype=object)  # text or other objects
    return torch.cat([torch.as_tensor(piece) for piece in pieces])


def check_size(path: str, size: int, counted: int) -> None:
    """Refuse a source whose length has changed, as it would shift the indices of the others."""
    if size != counted:
        raise ValueError(
            f"source {path!r} has {size} samples, but had {counted} when it was given; "
            "the sources of a Mix or a Zip must keep their lengths"
        )


def blame(error: Exception, path: str, first: int) -> None:
    """Name the source in an error from reading it, and number its sample among all sources'."""
    if hasattr(error, "paceline_index"):
        index = vars(error)["paceline_index"] = error.paceline_index + first
        error.add_note(f"That is in source {path!r}, and is sample {index} of all the sources.")
    else:
        error.add_note(f"That is in source {path!r}.")
