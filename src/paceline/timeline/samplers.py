"""Samplers: for one epoch, how many samples, and which at these positions."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.timeline.checks import Indices, flag, integer, naturals, vector
from paceline.timeline.keys import digest, mix, uniform
from paceline.timeline.shuffle import Permutation

# `TokenBudget` sorts lengths that it has stretched at random by up to this share. Without that,
# samples of distinct lengths would meet the same neighbours in every epoch.
_JITTER = 0.1
_BLOCK = 2**16  # long arrays are worked on in pieces that stay in the processor's cache
_SLOW = 5_000_000  # sorting so many takes about a second


class Draw(NamedTuple):
    """What a sampler gives for one epoch. Making one is cheap; `between` does the work."""

    samples: int
    between: Callable[[int, int], Indices]
    bounds: Indices | None = None  # the positions at which batches start and end, if it fixes them
    positions_of: Callable[[Indices], Indices] | None = None  # if the order can be inverted

    def find(self, indices: Indices, stop: int) -> Indices:
        """The positions before `stop` that hold any of these indices."""
        if self.positions_of is not None:
            positions = self.positions_of(indices)
            return positions[positions < stop]
        found = [
            block.start + np.flatnonzero(np.isin(self.between(block.start, block.stop), indices))
            for block in _blocks(min(stop, self.samples))
        ]
        return np.concatenate([np.empty(0, np.int64), *found])


class _Candidates:
    """The indices that a sampler may pick: those listed, or all of the data."""

    def __init__(self, indices: Any) -> None:
        self.listed: range | Indices | None = None
        self.largest = -1
        self.text = ""
        self.inputs = [_weakly(indices)]
        if indices is None:
            return
        if not (isinstance(indices, range) and indices and indices.start >= 0 < indices.step):
            indices = naturals("indices", indices)
            if (np.diff(indices) == 1).all():
                indices = range(indices[0], indices[-1] + 1)
            elif len(indices) > 1 and indices[1] > indices[0] and not np.diff(indices, 2).any():
                indices = range(indices[0], indices[-1] + 1, indices[1] - indices[0])
        self.listed = indices
        if isinstance(indices, range):
            self.largest = indices[-1]
            self.text = f"indices={range(indices.start, self.largest + 1, indices.step)}"
        else:
            self.largest = int(indices.max())
            self.text = f"indices=<{len(indices)} listed, {digest(indices)}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "inputs": []}

    def as_data(self, sampler: Any, length: int | None = None, **arguments: Any) -> dict[str, Any]:
        """Its sampler as plain data and arrays. `length` is an epoch's, if not one of each."""
        indices: Any = self.listed
        if isinstance(indices, range):
            indices = {"range": [int(n) for n in (indices.start, indices.stop, indices.step)]}
        length = length or (None if self.listed is None else len(self.listed))
        described = {"kind": type(sampler).__name__, "text": repr(sampler), "length": length}
        return described | {"arguments": arguments | {"indices": indices}}

    def count(self, population: int) -> int:
        if self.listed is None:
            return population
        if self.largest >= population:
            ascending = isinstance(self.listed, range)
            place = len(self.listed) - 1 if ascending else int(np.argmax(self.listed))
            raise ValueError(
                f"indices[{place}] is {self.largest}, but the data has {population} samples"
            )
        return len(self.listed)

    def at(self, places: Indices) -> Indices:
        if self.listed is None:
            return places
        if isinstance(self.listed, range):
            return self.listed.start + places * self.listed.step
        return self.listed[places]

    def places_of(self, indices: Indices, population: int) -> Indices:
        """The inverse of `at`, for those of these indices that are among the candidates."""
        listed = range(population) if self.listed is None else self.listed
        if isinstance(listed, range):
            return np.array([listed.index(i) for i in indices.tolist() if i in listed], np.int64)
        return np.flatnonzero(np.isin(listed, indices))

    @cached_property
    def distinct(self) -> range | Indices | None:
        """Those listed, in ascending order and each once."""
        return np.unique(self.listed) if isinstance(self.listed, np.ndarray) else self.listed


class _Scored(_Candidates):
    """Candidates with a number each, given for every listed index or for all of the data."""

    def __init__(self, indices: Any, name: str, scores: NDArray[Any]) -> None:
        super().__init__(indices)
        self._name = name
        self._population: int | None = None
        if self.listed is None or len(scores) != len(self.listed):
            self._population = len(scores)
            if self.largest >= len(scores):
                raise ValueError(
                    f"there are {len(scores)} {name}, and indices up to {self.largest}; "
                    "give one for each index, or one for each sample of the data"
                )
        own = self.listed is None or self._population is None
        self.scores = scores if own else scores[self.listed]
        listed = f", {self.text}" if self.text else ""
        self.text = f"{name}=<{len(self.scores)} listed, {digest(self.scores)}>{listed}"

    def count(self, population: int) -> int:
        if self._population not in (None, population):
            raise ValueError(
                f"there are {self._population} {self._name}, but the data has {population} samples"
            )
        return super().count(population)


def _weakly(given: Any) -> Callable[[], Any]:
    """The user's own array or list, for as long as the user can still change it."""
    return (
        (lambda: given)
        if isinstance(given, list)
        else weakref.ref(given)
        if hasattr(given, "ndim")
        else type(None)
    )


def _freeze(sampler: object, **fields: object) -> None:
    vars(sampler).update(fields)


def _blocks(count: int) -> Iterator[slice]:
    return (slice(start, min(start + _BLOCK, count)) for start in range(0, count, _BLOCK))


def _sorted_by(count: int, values_of: Callable[[slice], NDArray[np.float64]]) -> Indices:
    """A stable argsort of `count` numbers that are not negative, given block by block.

    Sorting integers is many times as fast as an argsort. So each holds a number's leading bits,
    which order as the number does, above its place. Ties in those bits are settled afterwards.
    """
    values, packed = np.empty(count), np.empty(count, np.uint64)
    bits = count.bit_length()
    for block in _blocks(count):
        values[block] = np.abs(values_of(block))  # clears the sign of -0.0 and of NaN
        places = np.arange(block.start, block.stop, dtype=np.uint64)
        packed[block] = values[block].view(np.uint64) >> (bits - 1) << bits | places
    packed.sort()
    start = 0
    while start < count:
        last = packed[min(start + _BLOCK, count) - 1] | (2**bits - 1)
        stop = start + int(np.searchsorted(packed[start:], last, side="right"))  # splits no tie
        piece = packed[start:stop]
        same = (piece[1:] ^ piece[:-1]) >> bits == 0
        tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
        piece &= 2**bits - 1
        piece[tied] = piece[tied][np.argsort(values[piece[tied]], kind="stable")]
        start = stop
    return packed.view(np.int64)


# A sampler's repr is part of a run's fingerprint, so its wording is part of the folder format.
_immutable = dataclass(frozen=True, init=False, repr=False, eq=False)


@_immutable
class InOrder:
    """Every sample once, or every one of `indices`, in the order given.

    Args:
        indices: The dataset indices to use. By default, all.

    >>> Plan(torch.arange(9), batch_size=4, sampler=InOrder([7, 2, 5])).indices(0)
    array([7, 2, 5])
    """

    _candidates: _Candidates

    def __init__(self, indices: Any = None) -> None:
        _freeze(self, _candidates=_Candidates(indices))

    def _draw(self, population: int, key: int) -> Draw:
        return Draw(
            self._candidates.count(population),
            lambda start, stop: self._candidates.at(np.arange(start, stop, dtype=np.int64)),
            positions_of=lambda indices: self._candidates.places_of(indices, population),
        )

    def _as_data(self) -> dict[str, Any]:
        return self._candidates.as_data(self)

    def __repr__(self) -> str:
        return f"InOrder({self._candidates.text})"


@_immutable
class Shuffle:
    """Every sample once, or every one of `indices`, in a new order each epoch.

    Args:
        indices: The dataset indices to use. By default, all.

    >>> plan = Plan(torch.arange(9), batch_size=4, sampler=Shuffle(range(4)))
    >>> sorted(plan.indices(0).tolist())
    [0, 1, 2, 3]
    """

    _candidates: _Candidates

    def __init__(self, indices: Any = None) -> None:
        _freeze(self, _candidates=_Candidates(indices))

    def _draw(self, population: int, key: int) -> Draw:
        candidates = self._candidates
        order = Permutation(count := candidates.count(population), key)
        return Draw(
            count,
            lambda start, stop: candidates.at(order.between(start, stop)),
            positions_of=lambda indices: order.positions_of(
                candidates.places_of(indices, population)
            ),
        )

    def _as_data(self) -> dict[str, Any]:
        return self._candidates.as_data(self)

    def __repr__(self) -> str:
        return f"Shuffle({self._candidates.text})"


@_immutable
class Weighted:
    """`samples` draws for each epoch, each with a chance in proportion to its weight.

    Args:
        weights: One for each sample of the data, or for each of `indices`. They need not sum to 1.
        samples: The length of an epoch. By default the number of candidates or, without
            replacement, the number whose weight is above zero.
        replacement: Whether a sample can be drawn more than once in an epoch.
        indices: The dataset indices to draw from. By default, all.

    >>> Plan(torch.arange(3), batch_size=4, sampler=Weighted([0, 0, 1], samples=4)).indices(0)
    array([2, 2, 2, 2])
    """

    _candidates: _Scored
    _samples: int
    _asked: int | None  # the number of samples, if it was given
    _totals: NDArray[np.float64] | None  # running sums of the weights, with replacement

    def __init__(
        self,
        weights: Any,
        samples: int | None = None,
        replacement: bool = True,
        indices: Any = None,
    ) -> None:
        given, replacement = weights, flag("replacement", replacement)
        weights = vector("weights", weights).astype(np.float64, copy=False)
        if not (weights.min() >= 0 and weights.max() < np.inf):
            bad = np.argmax(~np.isfinite(weights) | (weights < 0))
            raise ValueError(
                f"weights[{bad}] is {weights[bad]}; it must be finite and not negative"
            )
        candidates = _Scored(indices, "weights", weights)
        candidates.inputs.append(_weakly(given))
        scores = candidates.scores
        possible = int(np.count_nonzero(scores))
        if not possible:
            raise ValueError("every weight is 0; at least one must be above 0")
        default = len(scores) if replacement else possible
        asked = None if samples is None else integer("samples", samples)
        samples = asked or default
        if not replacement and samples > possible:
            raise ValueError(
                f"samples is {samples}, but only {possible} weights are above 0; "
                "ask for fewer, or draw with replacement"
            )
        totals = None
        if replacement:  # the weights are needed no more, so their sums take their memory
            totals, largest, before = scores, scores.max(), 0.0
            del candidates.scores
            for block in _blocks(len(totals)):
                shares = totals[block] / largest
                shares[0] += before
                before = np.cumsum(shares, out=totals[block])[-1]
        _freeze(self, _candidates=candidates, _samples=samples, _asked=asked, _totals=totals)

    def _draw(self, population: int, key: int) -> Draw:
        count = self._candidates.count(population)

        def waits(block: slice) -> NDArray[np.float64]:
            # Efraimidis and Spirakis: order by exponential waiting times, with weights as rates.
            rates: NDArray[np.float64] = self._candidates.scores[block]
            with np.errstate(divide="ignore", invalid="ignore"):
                return -np.log1p(-uniform(key, block.start, block.stop)) / rates

        @cache
        def race() -> Indices:
            order = _sorted_by(count, waits)
            return order if self._samples == count else order[: self._samples].copy()

        def between(start: int, stop: int) -> Indices:
            if self._totals is None:
                return self._candidates.at(race()[start:stop])
            darts = uniform(key, start, stop) * self._totals[-1]
            return self._candidates.at(np.searchsorted(self._totals, darts, side="right"))

        return Draw(self._samples, between)

    def _as_data(self) -> dict[str, Any]:
        samples, totals = self._samples, self._totals
        if totals is None:
            weights = self._candidates.scores
            return self._candidates.as_data(
                self, samples, weights=weights, samples=self._asked, replacement=False
            )
        return self._candidates.as_data(
            self, samples, cumulative_weights=totals, samples=self._asked
        )

    def __repr__(self) -> str:
        return (
            f"Weighted({self._candidates.text}, samples={self._samples}, "
            f"replacement={self._totals is not None})"
        )


@_immutable
class TokenBudget:
    """Batches of similar lengths, in which longest length x count never exceeds `max_tokens`.

    Each epoch has other batches in another order, so their number can differ a little.

    Args:
        lengths: The length of each sample of the data, or of each of `indices`.
        max_tokens: The most tokens in a padded global batch. The plan takes no `batch_size`.
        indices: The dataset indices to use. By default, all.

    >>> lengths = [500] * 16 + [2000] * 4
    >>> Plan(torch.arange(20), sampler=TokenBudget(lengths, max_tokens=4000)).total_steps
    4
    """

    _candidates: _Scored
    _max_tokens: int

    def __init__(self, lengths: Any, max_tokens: int, indices: Any = None) -> None:
        candidates = _Scored(indices, "lengths", naturals("lengths", lengths))
        candidates.inputs.append(_weakly(lengths))
        max_tokens = integer("max_tokens", max_tokens)
        longest = candidates.scores.argmax(0, keepdims=True)
        if candidates.scores[longest[0]] > max_tokens:
            raise ValueError(
                f"sample {candidates.at(longest)[0]} has length {candidates.scores[longest[0]]}, "
                f"above max_tokens={max_tokens}; shorten it, leave it out or raise the budget"
            )
        _freeze(self, _candidates=candidates, _max_tokens=max_tokens)

    def _draw(self, population: int, key: int) -> Draw:
        count = self._candidates.count(population)
        lengths = self._candidates.scores

        def stretched(block: slice) -> NDArray[np.float64]:
            stretch = 1 + _JITTER * uniform(key, block.start, block.stop)
            return np.maximum(lengths[block], 1) * stretch  # type: ignore[no-any-return]

        order = _sorted_by(count, stretched)
        cuts = np.array(self._cuts(order))
        turns = Permutation(len(cuts) - 1, mix(key, count)).between(0, len(cuts) - 1)
        bounds = np.append(0, np.cumsum(np.diff(cuts)[turns]))
        shifts = cuts[turns] - bounds[:-1]  # from a batch's place in the epoch to that in `order`

        def between(start: int, stop: int) -> Indices:
            positions = np.arange(start, stop)
            batches = np.searchsorted(bounds, positions, side="right") - 1
            return self._candidates.at(order[positions + shifts[batches]])

        return Draw(count, between, bounds)

    def _cuts(self, order: Indices) -> list[int]:
        """Where batches start and end in `order`, if each is as long as the budget allows."""
        cuts, size, room = [0], 0, self._max_tokens
        for block in _blocks(len(order)):
            lengths = np.maximum(self._candidates.scores[order[block]], 1)
            for most in (self._max_tokens // lengths).tolist():  # samples in a batch with this one
                if most < room:
                    room = most
                if size >= room:
                    cuts.append(cuts[-1] + size)
                    size, room = 0, most
                size += 1
        return [*cuts, len(order)]

    def _fits(self, indices: Indices, batch_size: int) -> Any:
        """Which of these of its samples can be in a batch of this size, as a mask."""
        places = indices
        if isinstance(listed := self._candidates.listed, range):
            places = (indices - listed.start) // listed.step
        elif listed is not None:
            places = self._sorter[listed.searchsorted(indices, sorter=self._sorter)]
        return self._candidates.scores[places] * batch_size <= self._max_tokens

    @cached_property
    def _sorter(self) -> Any:
        return np.argsort(np.asarray(self._candidates.listed))

    def _as_data(self) -> dict[str, Any]:
        lengths = self._candidates.scores
        return self._candidates.as_data(self, lengths=lengths, max_tokens=self._max_tokens)

    def __repr__(self) -> str:
        return f"TokenBudget({self._candidates.text}, max_tokens={self._max_tokens})"


class Recorded:
    """What a sampler from outside gave for one epoch: indices, or batches of them.

    `choices` are the indices that it picks from, where its kind tells.
    """

    def __init__(self, given: list[Any], choices: Any = None) -> None:
        self.choices = choices
        self._bounds = None
        if given and np.ndim(given[0]):
            batches = [naturals(f"the sampler's batch {n}", batch) for n, batch in enumerate(given)]
            self._bounds = np.cumsum([0, *map(len, batches)])
            indices = np.concatenate(batches)
        else:
            indices = naturals("the sampler's output", given)
        batching = () if self._bounds is None else (self._bounds,)
        self._text = f"Recorded(<{len(indices)} listed, {digest(indices, *batching)}>)"
        self._indices = indices.astype(np.min_scalar_type(indices.max()))  # kept for the whole run

    def _draw(self, population: int, key: int) -> Draw:
        if (largest := self._indices.max()) >= population:
            raise ValueError(
                f"the sampler gave index {largest}, but the data has {population} samples"
            )
        return Draw(
            len(self._indices),
            lambda start, stop: self._indices[start:stop].astype(np.int64),
            self._bounds,
        )

    @cached_property
    def distinct(self) -> Any:
        """Its choices or else what it gave, in ascending order and each once."""
        return np.unique(self._indices if self.choices is None else self.choices).astype(np.int64)

    def __repr__(self) -> str:
        return self._text


Sampler = InOrder | Shuffle | Weighted | TokenBudget | Recorded


OWN = InOrder, Shuffle, Weighted, TokenBudget


def from_data(data: Mapping[str, Any]) -> Any:
    """The sampler whose `_as_data` gave this."""
    arguments = dict(data["arguments"])
    if isinstance(indices := arguments["indices"], dict):
        arguments["indices"] = range(*indices["range"])
    if (totals := arguments.pop("cumulative_weights", None)) is None:
        return {kind.__name__: kind for kind in OWN}[data["kind"]](**arguments)
    # The sums themselves are kept, for the differences between them would round otherwise.
    sampler = Weighted(np.diff(totals, prepend=0), **arguments)
    _freeze(sampler, _totals=np.asarray(totals, np.float64))
    sampler._candidates.text = data["text"].removeprefix("Weighted(").rpartition(", samples=")[0]
    return sampler


def listed(sampler: Any) -> range | Indices | None:
    """The indices that the user gave a sampler, in that order, or None if it names none."""
    if isinstance(sampler, Recorded):
        return None if sampler.choices is None else np.asarray(sampler.choices, np.int64)
    return sampler._candidates.listed if isinstance(sampler, OWN) else None


def drawn_from(sampler: Any) -> range | Indices | None:
    """The distinct indices that a sampler picks from, or None for all of the data."""
    if isinstance(sampler, Recorded):
        return sampler.distinct  # type: ignore[no-any-return]
    return sampler._candidates.distinct if isinstance(sampler, OWN) else None


def narrowed(sampler: Any, indices: range | Indices, population: int) -> Any:
    """One of paceline's samplers that names no indices, as if it had been given these."""
    sampler._candidates.count(population)  # it has a weight or a length for every sample
    arguments = sampler._as_data()["arguments"] | {"indices": indices}
    if (totals := arguments.pop("cumulative_weights", None)) is not None:
        arguments["weights"] = np.diff(totals, prepend=0)
    return type(sampler)(**arguments)


def inputs_of(sampler: Any) -> list[Any]:
    """The user's arrays and lists that one of paceline's samplers has copied."""
    return [each() for each in sampler._candidates.inputs]


def slow_work(sampler: Sampler) -> str | None:
    """Words for a line of progress, if drawing an epoch from this sampler takes seconds."""
    if isinstance(sampler, TokenBudget) or (
        isinstance(sampler, Weighted) and sampler._totals is None
    ):
        count = len(sampler._candidates.scores)
        if count >= _SLOW:
            return f"{type(sampler).__name__} is sorting {count:,} samples"
    return None
