"""Changes to a plan as plain data, which is how the journal and checkpoints hold them.

A change is a dict with some of `batch_size`, `sampler`, `end` and `weights.NAME`, and the `step`
where it starts.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from operator import attrgetter
from typing import Any

from paceline.timeline import weights
from paceline.timeline.checks import Indices, integer
from paceline.timeline.samplers import OWN, Draw, from_data, listed, narrowed
from paceline.timeline.segments import ByStep, Shape
from paceline.timeline.timeline import Settings, Timeline

Change = dict[str, Any]
Load = Callable[[Any], Any]  # reads the arrays that a change names by file

BOUNDS = ("epochs", "steps", "samples")


def by_step(values: Mapping[int, Any]) -> ByStep:
    """A value from each of these steps on, for `batch_size` or a Mix's weights, in mid-epoch too.

    Args:
        values: A dict from steps to values. The first step is 0.

    >>> plan = Plan(torch.arange(10), batch_size=by_step({0: 2, 3: 3}))
    >>> [len(batch) for batch in plan.loader()]
    [2, 2, 2, 3, 1]
    """
    if not isinstance(values, Mapping):
        raise TypeError(f"by_step got {values!r}; it takes a dict, such as {{0: 64, 2000: 256}}")
    given = {integer("a step in by_step", step, least=0): value for step, value in values.items()}
    if 0 not in given:
        raise ValueError(f"by_step has no value for step 0; its steps are {sorted(given)}")
    return ByStep(tuple(sorted(given)), tuple(given[step] for step in sorted(given)))


def checked_sizes(sizes: ByStep) -> ByStep:
    """The same, if every value can be a batch size."""
    pairs = zip(sizes.steps, sizes.values, strict=True)
    return ByStep(sizes.steps, tuple(integer(f"batch_size from step {at}", n) for at, n in pairs))


def checked(given: Mapping[str, Any]) -> Change:
    """The arguments of `replan` as a change. They may be plain data already, from a command."""
    named = {key: value for key, value in given.items() if key.startswith(weights.PREFIX)}
    if unknown := given.keys() - {"batch_size", "sampler", "weights", *BOUNDS, *named}:
        raise TypeError(
            f"replan cannot change {min(unknown)!r}; it takes batch_size, sampler, weights, "
            "epochs, steps and samples"
        )
    change: Change = {}
    if (size := given.get("batch_size")) is not None:
        size = sizes_of(size)
        is_table = isinstance(size, ByStep)
        change["batch_size"] = (
            checked_sizes(size)._as_data() if is_table else integer("batch_size", size)
        )
    if (sampler := given.get("sampler")) is not None:
        sampler = from_data(sampler) if isinstance(sampler, dict) else sampler
        if not isinstance(sampler, OWN):
            raise TypeError(
                f"sampler is a {type(sampler).__name__}; the journal can hold only paceline's "
                "own: Shuffle, Weighted, TokenBudget, or InOrder(indices) for any other order"
            )
        change["sampler"] = sampler._as_data()
        if listed(sampler) is None:  # a stored change that lacks this draws from all of the data
            change["sampler"]["keeps_indices"] = True
    if given.get("weights") is not None:
        change |= weights.as_change(given["weights"])
    for key, value in named.items():
        change |= weights.as_change(value, f"{key}.")
    if end := {unit: integer(unit, given[unit]) for unit in BOUNDS if given.get(unit) is not None}:
        change["end"] = end
    if not change:
        raise ValueError("replan was given nothing to change")
    return change


def sizes_of(data: Any) -> Any:
    """A batch size from its plain data."""
    is_table = isinstance(data, dict) and data.keys() == {"by_step"}
    return by_step(dict(data["by_step"])) if is_table else data


def amended(
    timeline: Timeline,
    changes: list[Change],
    shapes_with: Callable[[Any], Callable[[int], Shape]],
    load: Load | None = None,
) -> Timeline:
    """The timeline after these changes. `shapes_with(sampler)` gives its epochs' shapes."""
    if not changes:
        return timeline
    settings, last = [], timeline.settings_at(changes[0]["step"])[0]
    for change in [*changes, *_later(timeline, changes[-1])]:
        named = [key for key in change if key.startswith(weights.PREFIX)]
        if unknown := change.keys() - {"step", "batch_size", "sampler", "end", *named}:
            raise ValueError(f"the plan's {min(unknown)!r} was changed; upgrade paceline")
        shape_of, limits, sizes = last.shape_of, last.limits, last.batch_size
        if "sampler" in change:
            given = change["sampler"]
            shape_of = given if callable(given) else shapes_with(Replanned(given, load))
        if "end" in change:
            limits = replace(limits, **(dict.fromkeys(BOUNDS) | change["end"]))
        if "batch_size" in change:
            sizes = sizes_of(change["batch_size"])
        tables = {key.removeprefix(weights.PREFIX): weights.table_of(change[key]) for key in named}
        in_force = {**last.weights, **tables} if tables else last.weights
        settings.append(last := Settings(change["step"], shape_of, limits, sizes, in_force))
    return timeline.amended(settings)


def _later(timeline: Timeline, change: Change) -> Iterator[Change]:
    """The changes that the timeline has after this one, less what this one supersedes."""
    first = bisect_right(timeline.settings, change["step"], key=attrgetter("step"))
    for before, after in pairwise(timeline.settings[first - 1 :]):
        end = {unit: getattr(after.limits, unit) for unit in BOUNDS}
        values = zip(
            ("sampler", "end", "batch_size"), (after.shape_of, end, after.batch_size), strict=True
        )
        changed = [
            pair for pair, a, b in zip(values, before[1:4], after[1:4], strict=True) if a is not b
        ]
        changed += [
            (weights.PREFIX + path, table)
            for path, table in after.weights.items()
            if table is not before.weights.get(path)
        ]
        yield {"step": after.step} | {key: value for key, value in changed if key not in change}


def check_fits(timeline: Timeline, change: Change) -> None:
    """Refuse a change that would alter a step before its own, in the timeline that has those."""
    if (step := change["step"]) > timeline.total_steps:
        raise ValueError(f"there is no step {step}; the plan has {timeline.total_steps} steps")
    if step:
        epochs, samples = timeline.locate(step - 1)[0] + 1, timeline.samples_before(step)
        check_end(change, {"epochs": epochs, "steps": step, "samples": samples})


def check_end(change: Change, done: Mapping[str, int]) -> None:
    """Refuse an end that lies within the epochs, steps and samples that are `done` by then."""
    for unit, bound in change.get("end", {}).items():
        if bound < done[unit]:
            raise ValueError(
                f"{unit}={bound} would alter step {done['steps'] - 1}, which comes before the "
                f"change; by then the plan has had {done[unit]} {unit}"
            )


def check_has_effect(timeline: Timeline, change: Change) -> None:
    """Refuse a batch size that the changed timeline ignores."""
    step = change["step"]
    if (
        "batch_size" in change
        and step < timeline.total_steps
        and not (timeline.segment_at(step).batch_size or timeline.segments[-1].batch_size)
    ):
        raise ValueError("the sampler fixes its own batches; change the sampler, not batch_size")


def check_no_weights(change: Change, reason: str) -> None:
    """Refuse weights for a plan that has none, for this reason."""
    if any(key.startswith(weights.PREFIX) for key in change):
        raise ValueError(
            f"weights are those of a Mix's sources, but {reason}; to weigh the samples of a "
            "dataset, use sampler=Weighted(weights)"
        )


class Replanned:
    """The sampler of a change. If it `keeps_indices`, it picks from those of the plan's own."""

    def __init__(self, data: Mapping[str, Any], load: Load | None) -> None:
        self._data, self._load = data, load
        self.keeps_indices: bool = data.get("keeps_indices", False)
        self._latest: tuple[Any, Any] | None = None  # indices, and the sampler made for them

    def among(self, indices: range | Indices | None, population: int) -> Any:
        """The sampler itself, for these distinct indices or, with None, for those that it names."""
        data, length = self._data, self._data["length"]
        if indices is not None and len(indices) == population:
            indices = None
        if indices is not None:
            has_replacement = "cumulative_weights" in data["arguments"]
            length = data["arguments"].get("samples") or has_replacement * len(indices)
        make = partial(self._made, indices, population)
        if self._load is None or not length or data["kind"] == "TokenBudget":
            if self._latest is None or self._latest[0] is not indices:
                self._latest = indices, make()
            return self._latest[1]
        return _Stored(make, length, data["text"])

    def _made(self, indices: range | Indices | None, population: int) -> Any:
        sampler = from_data(self._load(self._data) if self._load else self._data)
        return sampler if indices is None else narrowed(sampler, indices, population)


class _Stored:
    """A sampler that is read from its files when its epoch is, and let go afterwards.

    A run that gets new weights in each epoch would otherwise hold them all in memory.
    """

    def __init__(self, make: Callable[[], Any], length: int, text: str) -> None:
        self._make, self._length, self._text = make, length, text

    def _draw(self, population: int, key: int) -> Draw:
        draw = cache(lambda: self._make()._draw(population, key))
        return Draw(
            self._length,
            lambda start, stop: draw().between(start, stop),
            positions_of=lambda indices: draw().find(indices, self._length),
        )

    def __repr__(self) -> str:
        return self._text
