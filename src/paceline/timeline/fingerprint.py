"""What a run folder remembers of its plan, and how another plan differs from it."""

from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Any

from paceline.timeline import shuffle
from paceline.timeline.describe import fold
from paceline.timeline.segments import ByStep
from paceline.timeline.timeline import Timeline
from paceline.timeline.weights import table_of

Fingerprint = dict[str, Any]

SETTINGS = ("seed", "shuffle_version", "drop_last", "span_epochs")


class PlanChanged(ValueError):
    """A run folder was opened with a plan other than the one that it was started with.

    >>> with Run("runs/changed", Plan(torch.arange(4), batch_size=2), {}):
    ...     pass
    >>> try:
    ...     Run("runs/changed", Plan(torch.arange(4), batch_size=2, seed=1), {}).__enter__()
    ... except PlanChanged as error:
    ...     "seed was 0 and is now 1" in str(error)
    True
    """


def fingerprint_of(timeline: Timeline, seed: int) -> Fingerprint:
    """All that decides which samples the steps hold, as plain data. It is part of the format."""
    limits = timeline.limits
    # Of a stream that is bounded by steps alone, only the first epoch is sure to come.
    epochs = timeline.epochs if timeline.exact else limits.epochs or 1
    fingerprint = {
        "seed": seed,
        "shuffle_version": shuffle.VERSION,
        "drop_last": limits.drop_last,
        "span_epochs": limits.span_epochs,
        "epochs": epochs if timeline.exact else limits.epochs,
        "steps": timeline.total_steps if timeline.exact else limits.steps,
        "by_epoch": [{"epochs": len(span), **row} for span, row in fold(_rows(timeline, epochs))],
    }
    return fingerprint | ({"samples": limits.samples} if limits.samples else {})


def _rows(timeline: Timeline, epochs: int) -> Iterator[tuple[int, dict[str, Any]]]:
    for number in range(epochs):
        shape = timeline.shape_of(number)
        size, cap = shape.batch_size, shape.max_steps
        row = {
            "batch_size": size._as_data() if isinstance(size, ByStep) else size and int(size),
            "max_steps_per_epoch": cap and int(cap),
            "data size": shape.population,
            "sampler": str(shape.sampler),
        } | ({"files": dict(shape.files)} if shape.files else {})
        yield epochs - number if shape.steady else 1, row
        if shape.steady:
            return


def difference(old: Fingerprint, new: Fingerprint, epochs: int | None = None) -> str | None:
    """The first setting that differs, in words. `epochs` looks only at so many epochs."""
    if old == new:
        return None
    for name in SETTINGS:
        if old[name] != new[name]:
            return f"{name} was {old[name]} and is now {new[name]}"
    if change := _sources_differ(old, new):
        return change
    pairs = zip(_by_epoch(old), _by_epoch(new), strict=False)
    for number, (before, now) in enumerate(islice(pairs, epochs)):
        if (path := rewritten(before, now)) is not None:
            files = f"the files of {path!r}" if path else "the data's files"
            return f"{files} for epoch {number} have other contents now"
        for name in sorted(before.keys() - {"epochs", "files"}):
            if before[name] != now[name]:
                return f"{name} for epoch {number} was {before[name]} and is now {now[name]}"
    if change := _weights_differ(old, new):
        return change
    if epochs is None and _length(old) != _length(new):
        return f"the plan had {_length(old)} and now has {_length(new)}"
    return None


def rewritten(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    """The path of files that differ between two rows of `by_epoch`, if both know of them."""
    old, new = before.get("files", {}), now.get("files", {})
    return next((path for path in old if old[path] != new.get(path, old[path])), None)


def _sources_differ(old: Fingerprint, new: Fingerprint) -> str | None:
    before, now = (each.get("sources", [["", "one source"]]) for each in (old, new))
    for (name, was), (other, it_is) in zip_longest(before, now, fillvalue=(None, None)):
        if name is None:
            return f"source {other!r} is new{_length_to_keep(old, new)}"
        if other is None:
            return f"source {name!r} is gone"
        if name != other:
            return f"source {other!r} is in the place of {name!r} (a new source must come last)"
        if was != it_is:
            return f"{f'source {name!r}' if name else 'the data'} was {was} and is now {it_is}"
    return None


def _length_to_keep(old: Fingerprint, new: Fingerprint) -> str:
    """By default a new source lengthens a Mix's epochs, even at a weight of 0."""
    was, it_is = (each["by_epoch"][0]["sampler"] for each in (old, new))
    if was == it_is or not was.startswith("Mix("):
        return ""
    return f", and moves the ends of the epochs (to keep them, pass {was[4:-1]} to the Mix)"


def _weights_differ(old: Fingerprint, new: Fingerprint) -> str | None:
    if (mixes := old.get("weights", {}).keys()) != new.get("weights", {}).keys():
        return "a sampler has taken the place of the weights, or they have taken its place"
    for mix in mixes:
        for path, data in old["weights"][mix].items():
            before, now = table_of(data), table_of(new["weights"][mix][path])
            for step in sorted({*before.steps, *now.steps}):
                if (was := before.at(step)[0]) != (it_is := now.at(step)[0]):
                    return f"the weight of {path!r} from step {step} was {was} and is now {it_is}"
    return None


def _by_epoch(fingerprint: Fingerprint) -> Iterator[dict[str, Any]]:
    return (row for row in fingerprint["by_epoch"] for _ in range(row["epochs"]))


def _length(fingerprint: Fingerprint) -> str:
    counts = ((fingerprint.get(unit), unit) for unit in ("epochs", "steps", "samples"))
    return " and ".join(f"{n} {unit[:-1] if n == 1 else unit}" for n, unit in counts if n)
