"""What the dashboard may ask of a live run. An answer changes nothing, and is not journalled."""

from dataclasses import replace
from functools import partial
from typing import Any

from paceline.data.plan.stream_feed import StreamFeed
from paceline.run.run_state import RunState
from paceline.run.steering.requests import Question
from paceline.store.steering.events import Replan
from paceline.timeline.checks import integer
from paceline.timeline.describe import describe, outline

_MOST_INDICES = 10_000


def questions(current: RunState) -> dict[str, Question]:
    """By the name under which each is asked."""

    def answer(find: Question, /, **arguments: Any) -> dict[str, Any]:
        return {"step": current.next_step, "found": find(current, **arguments)}

    return {"samples": partial(answer, _samples), "preview": partial(answer, _preview)}


def _samples(current: RunState, /, step: Any = None) -> dict[str, Any]:
    """A step's dataset indices, by their source, which is "" if there is only one."""
    step = integer("step", step, least=0)
    feed = current.plans.with_ahead(current.feed, current.steering)
    if isinstance(feed, StreamFeed):
        raise ValueError("a stream has no indices; plan.batch(step) gives its samples")
    if step >= (total := feed.timeline.total_steps):
        raise ValueError(f"there is no step {step}; the plan has steps 0 to {total - 1}")
    # A copy, so that the loop's feed keeps the order that it has worked out for its own epoch.
    (spec,) = feed.skipping([]).specs(step, step + 1)
    indices = spec.items.ravel()[:_MOST_INDICES]
    names = feed.sources_of(indices) or [""] * len(indices)
    sources: dict[str, list[int]] = {}
    for name, index in zip(names, indices.tolist(), strict=True):
        sources.setdefault(name, []).append(index)
    is_skipped = feed.skips.has_step(step)
    return {"count": spec.items.size, "sources": list(sources.items()), "skipped": is_skipped}


def _preview(current: RunState, /, **changes: Any) -> dict[str, Any]:
    """The plan that `replan` would give now, or the ValueError with which it would be refused."""
    step, before = current.next_step, current.steering
    after = replace(Replan.asked(**changes), step=step, by="outside").applied(before)
    feed = current.plans.with_ahead(current.plan_under(after), after)
    return {
        "warnings": current.schedules.mismatches(feed.timeline, step),
        "epochs": outline(feed.timeline),
        "text": "\n".join([describe(feed.timeline, {}), *feed.notes()]),
        "revision": before.revision,
    }
