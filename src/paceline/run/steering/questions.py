"""What the dashboard may ask of a live run. An answer changes nothing, and is not journalled."""

from collections.abc import Callable
from typing import Any

from paceline.data.plan.stream_feed import StreamFeed
from paceline.run.run_state import RunState
from paceline.timeline.describe import describe, outline

_MOST_INDICES = 10_000


def samples(current: RunState, arguments: dict[str, Any]) -> dict[str, Any]:
    """A step's dataset indices, by their source, which is "" if there is only one."""
    step, feed = arguments["step"], current.feed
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


def preview(current: RunState, change: dict[str, Any]) -> dict[str, Any]:
    """The plan that `replan` would give now, or the ValueError with which it would be refused."""
    feed = current.plans.with_change({"step": current.next_step, **change})
    current.schedules.check(feed.timeline)
    return {
        "warnings": current.schedules.mismatches(feed.timeline, current.next_step),
        "epochs": outline(feed.timeline),
        "text": "\n".join([describe(feed.timeline, {}), *feed.notes()]),
    }


QUESTIONS: dict[str, Callable[[RunState, dict[str, Any]], dict[str, Any]]] = {
    "samples": samples,
    "preview": preview,
}
