"""What the status and a preview say of the plan and the settings, for a run live or not."""

from typing import TYPE_CHECKING, Any

from paceline.store.steering.in_force import Steering
from paceline.store.steering.settable import in_effect

if TYPE_CHECKING:
    from paceline.timeline.skips import Skips
    from paceline.timeline.timeline import Timeline


def of_steering(steering: Steering, step: int) -> dict[str, Any]:
    """The fields `settings` and `ahead` of the status."""
    steering = steering.settings_due(step).changes_due(step)
    ahead = [("set", each) for each in steering.settings_ahead]
    ahead += [("replan", each) for each in steering.changes_ahead]
    return {
        "settings": in_effect(steering.settings),
        "ahead": [
            {"step": at, "event": event, "values": {k: _plain(v) for k, v in values.items()}}
            for event, (at, values) in sorted(ahead, key=lambda pair: pair[1].step)
        ],
    }


def of_plan(timeline: "Timeline | None", steering: Steering, skips: "Skips", step: int) -> Any:
    """The field `plan` of the status. The timeline, if known, includes the changes ahead."""
    changes = steering.changes_due(step).changes
    segment = timeline and timeline.segment_at(step)
    return {
        "batch_size": (segment and segment.batch_size) or None,
        "sampler": segment and str(segment.shape.sampler),
        "epochs": timeline and timeline.known_epochs,
        "changed_at": changes[-1]["step"] if changes else None,
        "skipped_steps": skips.step_count,
        "skipped_samples": len(skips.samples),
    }


def _plain(value: Any) -> Any:
    """A sampler by its description, as its arrays may be long."""
    return value.get("text", value) if isinstance(value, dict) else value
