"""What a checkpoint keeps of the plan, and going on from it under that plan or another."""

from dataclasses import asdict, replace
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from paceline.data.plan.feed import Feed
from paceline.integrations.lightning.position import Position
from paceline.timeline.fingerprint import PlanChanged, difference
from paceline.timeline.reopening import first_altered


def saved(feed: Feed, position: Position) -> dict[str, Any]:
    """Plain values, which load with `weights_only=True`."""
    number = feed.last_epoch(position.epoch - position.ends_plan)
    timeline = feed.timeline
    epoch = timeline.epoch(number)
    within = epoch.steps if position.ends_plan else min(position.step, epoch.steps)
    steps = epoch.first_step + within
    return {
        "plan": feed.fingerprint(),
        "position": asdict(position),
        "lengths": feed.learned(epoch.first_step + 1),
        "finished": {
            "steps": steps,
            "samples": int(timeline.samples_before(steps)),
            "all": steps == timeline.total_steps,
        },
    }


def restored(feed: Feed, state: dict[str, Any]) -> tuple[Feed, Position]:
    """Any plan can take over whose finished steps are the same, such as a longer one."""
    old, new, position = state["plan"], feed.fingerprint(), Position(**state["position"])
    if (change := difference(old, new)) is None:
        return feed.knowing(state["lengths"]), position
    if finished := state.get("finished"):  # an older checkpoint cannot be compared
        feed, steps = feed.knowing(state["lengths"]), finished["steps"]
        altered = first_altered(old, new, feed.timeline, steps, finished["samples"])
        if altered is None:
            rank_zero_info(f"Going on from step {steps} under another plan: {change}.")
            return feed, _moved(position, feed, steps, finished["all"]) if steps else position
        change = difference(old, new, feed.timeline.epochs_touched(altered + 1)) or change
        change += f", and step {altered} is finished but would change"
    raise PlanChanged(
        f"the plan is not the one that this checkpoint was made with: {change}; "
        "restore the plan, or take only the weights with load_from_checkpoint"
    )


def _moved(position: Position, feed: Feed, steps: int, was_at_end: bool) -> Position:
    """The position after so many steps, under a plan in which its epoch may end elsewhere."""
    ends_epoch = feed.timeline.ends_epoch(steps - 1)
    if position.step:
        return replace(position, ends_epoch=ends_epoch or (position.ends_epoch and not was_at_end))
    if ends_epoch:
        return replace(position, ends_plan=feed.last_epoch(position.epoch) < position.epoch)
    epoch, index = feed.timeline.locate(steps)  # the old plan cut this epoch short
    return Position(
        epoch, index, validated=True, batches=position.batches, updates=position.updates
    )
