"""Data from several sources: `Mix` draws from them in turn, and `Zip` from all at once."""

import warnings
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from paceline.data.sources.arrays import Columns
from paceline.data.sources.datasets import Samples
from paceline.data.sources.indexed import check_not_columns, open_source
from paceline.data.sources.parts import Part, Parts
from paceline.data.sources.stream import Stream
from paceline.timeline import weights as weighing
from paceline.timeline.checks import flag, function, integer, real
from paceline.timeline.not_exact import NotExact
from paceline.timeline.samplers import Draw
from paceline.timeline.segments import ByStep
from paceline.timeline.weights import listed

_MOST_RATIO = 100_000

# The data of the plan whose batch is being made. A plan reads a Mix's sources, and never the Mix.
data_being_read: ContextVar[Any] = ContextVar("data_being_read", default=None)


class Mix:
    """A weighted mixture of datasets, in exact proportions.

    Each source runs through a shuffle of its own, across the ends of epochs, and repeats no sample
    until it is used up. Indices number the sources' samples one after the other.

    Args:
        sources: A dict from names to arrays, map-style datasets or other mixtures.
        weights: A dict from those names to numbers, or `by_step` of such dicts. They need not sum
            to 1. By default, each source's share of all samples. `replan` can change them.
        length: The number of samples in an epoch. By default, the sum of the sizes.
        per_batch: Draw each batch from one source. The weights then count steps, and the sources'
            samples may differ in structure. The plan's `sampler` may be a dict by name, with a
            `TokenBudget` or a batch sampler for each source.

    >>> mix = Mix({"web": torch.arange(90), "code": torch.arange(10)}, {"web": 3, "code": 1})
    >>> mix.source_of(Plan(mix, batch_size=4).indices(0))
    ['web', 'web', 'code', 'web']
    """

    _combines_sources = True
    _has_warned = False

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Mapping[str, float] | ByStep | None = None,
        *,
        length: int | None = None,
        per_batch: bool = False,
    ) -> None:
        if type(self).__getitem__ is not Mix.__getitem__:
            raise TypeError(
                f"a plan reads the sources of a Mix directly, so {type(self).__name__}.__getitem__ "
                "is never called; change the samples with Plan(transform=...), or wrap each source"
            )
        self._sources, self._sizes = _counted("Mix", sources)
        self._per_batch = flag("per_batch", per_batch)
        self._length = len(self) if length is None else integer("length", length)
        self._has_weights, self._has_length = weights is not None, length is not None
        self._is_plain = not (self._has_weights or self._has_length or self._per_batch)
        for name, source in self._sources.items():
            if isinstance(source, Mix):
                if source._per_batch:
                    raise ValueError(
                        f"source {name!r} has per_batch=True, which only the outermost Mix can have"
                    )
                self._is_plain &= source._is_plain
        if weights is None:
            weights = {name: size / len(self) for name, size in self._sizes.items()}
        self._weights = _tables(weights, list(self._sources))

    def __len__(self) -> int:
        return sum(self._sizes.values())

    def __getitem__(self, index: int) -> Any:
        if (data := data_being_read.get()) is not None and not _is_in(self, data):
            self._warn_of_outside_reading()
        name = self.source_of(index)
        data, index = self._sources[name], index - firsts_of(self)[name]
        source = open_data(data)
        if isinstance(source, Columns):
            return source.rows(np.array([index]))[0]
        return data[index]

    def __getitems__(self, indices: list[int]) -> list[Any]:  # as a DataLoader asks
        self._warn_of_outside_reading()
        return [self[index] for index in indices]

    def source_of(self, indices: Any) -> Any:
        """The name of the source of each of these indices, as a list; or of one index.

        >>> Mix({"a": torch.zeros(2), "b": torch.ones(3)}).source_of([0, 2, 4])
        ['a', 'b', 'b']
        """
        return _names_at(self._sizes, indices)

    def __repr__(self) -> str:
        return f"<Mix of {listed(self._sources)}>"

    def _order(self) -> "_Endless":
        return _Endless(self._length)

    def _warn_of_outside_reading(self) -> None:
        if not (self._is_plain or self._has_warned):
            warnings.warn(
                f"the Mix of {listed(self._sources)} is read through another dataset or a "
                "DataLoader, so its weights, length and per_batch are ignored; give the plan the "
                "Mix itself, and change its samples with Plan(transform=...), or wrap each source",
                NotExact,
                stacklevel=3,
            )
            self._has_warned = True


class Zip:
    """Several datasets side by side: a batch is a dict with a batch of each.

    The first source sets the epoch. `batch_size`, `sampler` and `plan.indices` are about its
    samples. The others run through shuffles of their own, across the ends of epochs. A plan's
    `transform` and `collate` apply to each source by itself, and may be dicts by name.

    Args:
        sources: A dict from names to arrays, map-style datasets or mixtures.
        ratios: A dict from names to integers: how many samples that source gives for each sample
            of the first. By default, 1.

    >>> pair = Zip({"labelled": torch.zeros(6), "unlabelled": torch.ones(99)}, {"unlabelled": 3})
    >>> [(len(b["labelled"]), len(b["unlabelled"])) for b in Plan(pair, batch_size=4).loader()]
    [(4, 12), (2, 6)]
    """

    _combines_sources = True

    def __init__(self, sources: Mapping[str, Any], ratios: Mapping[str, int] | None = None) -> None:
        self._sources, self._sizes = _counted("Zip", sources)
        ratios = by_name("ratios", {} if ratios is None else ratios, list(self._sources))
        self._ratios = {name: _ratio(name, ratios.get(name, 1)) for name in self._sources}
        name, self._first = next(iter(self._sources.items()))
        if self._ratios[name] != 1:
            raise ValueError(
                f"the ratio of {name!r} is {ratios[name]}, but batch_size counts the first "
                "source's samples, so its ratio is 1; leave it out"
            )

    def __len__(self) -> int:
        return next(iter(self._sizes.values()))

    def __repr__(self) -> str:
        return f"<Zip of {listed(self._sources)}>"


class _Endless:
    """A Mix's place among the samplers. It cuts into epochs an order that runs on across them."""

    def __init__(self, length: int) -> None:
        self._length = length

    def _draw(self, population: int, key: int) -> Draw:
        return Draw(self._length, self._between)

    def _between(self, start: int, stop: int) -> Any:
        raise TypeError("a Mix has an order only as the data of a Plan, or in a Mix or a Zip")

    def __repr__(self) -> str:
        return f"Mix(length={self._length})"


def open_data(data: Any) -> Columns | Samples | Parts:
    """As `open_source`, for data that may be a Mix."""
    if isinstance(data, Mix):
        leaves = leaves_of(data)
        return Parts(data, [Part(names, at, n, open_source(own)) for names, at, n, own in leaves])
    return open_source(data)


def _is_in(mix: Mix, data: Any) -> bool:
    sources = data._sources.values() if isinstance(data, Mix | Zip) else ()
    return data is mix or any(_is_in(mix, source) for source in sources)


def leading(data: Any) -> Any:
    """The data that sets the epoch, and that a sampler picks from."""
    return data._first if isinstance(data, Zip) else data


def takes_sampler(data: Any) -> bool:
    """Whether a sampler can choose the samples, with nothing that the data asks for ignored."""
    return not isinstance(lead := leading(data), Mix) or lead._is_plain


def firsts_of(data: Mix | Zip) -> dict[str, int]:
    """The index of each source's first sample."""
    return dict(zip(data._sizes, accumulate(data._sizes.values(), initial=0), strict=False))


def leaves_of(
    data: Mix | Zip, names: tuple[str, ...] = (), first: int = 0
) -> Iterator[tuple[tuple[str, ...], int, int, Any]]:
    """The names, first index, size and data of each source that is not itself a Mix."""
    for name, own in firsts_of(data).items():
        if isinstance(source := data._sources[name], Mix):
            yield from leaves_of(source, (*names, name), first + own)
        else:
            yield (*names, name), first + own, data._sizes[name], source


def names_of(data: Mix | Zip, indices: Any) -> list[str]:
    """The source of each index. For a Mix in a Zip it is a path, such as "labelled.web"."""
    names: list[str] = _names_at(data._sizes, indices)
    if isinstance(data, Zip):
        firsts = firsts_of(data)
        for place, name in enumerate(names):
            if isinstance(source := data._sources[name], Mix):
                names[place] += "." + source.source_of(indices[place] - firsts[name])
    return names


def by_source(argument: str, given: Any, data: Any) -> Any:
    """A plan's `transform` or `collate`: a function or, for several sources, a dict of them."""
    if not (isinstance(given, Mapping) and isinstance(data, Mix | Zip)) or callable(given):
        return function(argument, given)
    if argument.startswith("collate") and isinstance(data, Mix) and not data._per_batch:
        raise TypeError(
            f"{argument} is a dict, but a batch of this Mix has samples of several sources; "
            "pass one function, or use Mix(per_batch=True)"
        )
    return {
        name: by_source(f"{argument}[{name!r}]", own, data._sources[name])
        for name, own in by_name(argument, given, list(data._sources)).items()
    }


def _counted(kind: str, sources: Any) -> tuple[dict[str, Any], dict[str, int]]:
    if not isinstance(sources, Mapping):
        raise TypeError(
            f"sources is a {type(sources).__name__}; it must be a dict by name, as in "
            f'{kind}({{"a": first, "b": second}})'
        )
    if not sources:
        raise ValueError(f"sources is empty; a {kind} needs at least one")
    sizes = {}
    for name, data in sources.items():
        if not isinstance(name, str) or not name:
            raise TypeError(f"a source is named {name!r}; a name must be a string, and not empty")
        sizes[name] = _size(kind, name, data)
    return dict(sources), sizes


def _size(kind: str, name: str, data: Any) -> int:
    if isinstance(data, Zip):
        raise TypeError(
            f"source {name!r} is a Zip, which cannot be inside a {kind}; "
            "make one Zip the plan's data, with any Mix inside it"
        )
    if isinstance(data, Stream | IterableDataset) or (
        callable(data) and not hasattr(data, "__len__")
    ):
        raise TypeError(
            f"source {name!r} is a stream or a function, but a {kind} reads by index; "
            "pass arrays, a map-style dataset or, for large files, Shards"
        )
    try:
        size = len(open_data(data))
        check_not_columns(data)
    except (TypeError, ValueError) as error:
        error.add_note(f"That is source {name!r} of the {kind}.")
        raise
    if not size:
        raise ValueError(f"source {name!r} has no samples; leave it out")
    return size


def by_name(argument: str, given: Any, names: list[str]) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        raise TypeError(f"{argument} is {given!r}; it must be a dict by the sources' names")
    known = set(names)
    if unknown := [name for name in given if name not in known]:
        hint = "; to change them at a step, use by_step({...})" * (
            argument == "weights" and isinstance(unknown[0], int)
        )
        raise ValueError(f"{argument} has {unknown[0]!r}; the sources are {listed(names)}{hint}")
    return given


def _tables(weights: Any, names: list[str]) -> dict[str, ByStep]:
    if isinstance(weights, ByStep):
        for row in weights.values:
            by_name("weights", row, names)
        weights = weighing.by_name(weights)
    weights = by_name("weights", weights, names)
    if missing := [name for name in names if name not in weights]:
        raise ValueError(f"weights has none for {listed(missing)}; give 0 to leave a source out")
    tables = {}
    for name in names:
        table = (
            weights[name] if isinstance(weights[name], ByStep) else ByStep((0,), (weights[name],))
        )
        tables[name] = ByStep(table.steps, tuple(weighing.checked(name, w) for w in table.values))
    for step in sorted({step for table in tables.values() for step in table.steps}):
        if not any(table.at(step)[0] for table in tables.values()):
            raise ValueError(f"every weight is 0 from step {step}; at least one must be above 0")
    return tables


def _ratio(name: str, given: Any) -> int:
    ratio = real(f"the ratio of {name!r}", given, above=0)
    if ratio > _MOST_RATIO:
        raise ValueError(
            f"the ratio of {name!r} is {given}; it must be at most {_MOST_RATIO:,}, as a batch "
            "holds that many of its samples for each sample of the first source"
        )
    if not ratio.is_integer():
        raise ValueError(
            f"the ratio of {name!r} is {given}; it must be an integer, so that every rank and "
            "microbatch gets its part. Put the source with the smallest batches first, or use a Mix"
        )
    return int(ratio)


def _names_at(sizes: dict[str, int], indices: Any) -> Any:
    indices = np.asarray(indices.cpu() if hasattr(indices, "cpu") else indices)
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"indices holds {indices.dtype} values; it must hold integers")
    ends = np.cumsum(list(sizes.values()))
    if (outside := indices[(indices < 0) | (indices >= ends[-1])]).size:
        raise IndexError(f"there is no sample {outside[0]}; the samples are 0 to {ends[-1] - 1}")
    names = np.array(list(sizes), object)[ends.searchsorted(indices, "right")]
    return names.tolist() if indices.ndim else names
