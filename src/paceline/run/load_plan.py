"""`paceline.load_plan`: a script's plan as a run has steered it, outside any run."""

from dataclasses import replace
from itertools import takewhile
from operator import attrgetter

from paceline.data.plan.plan import Plan, feed_of, plan_of
from paceline.run.plan_history import PlanHistory
from paceline.store import journal
from paceline.store.folder import Folder, PathLike
from paceline.store.steering import events
from paceline.store.steering.events import Replan, Rewind, Started
from paceline.store.steering.held import likely_start
from paceline.store.steering.in_force import Ahead
from paceline.timeline.fingerprint import PlanChanged, difference


def load_plan(path: PathLike, plan: Plan) -> Plan:
    """The plan after every `replan` and `skip` of a run, live or not. It writes nothing.

    Args:
        path: The run's folder.
        plan: The plan that the run's script makes. Any other raises `PlanChanged`.

    >>> plan = Plan(torch.arange(8), batch_size=2, sampler=InOrder())
    >>> with Run("runs/steered", plan, {}) as run:
    ...     for step in run:
    ...         run.replan(batch_size=3)
    >>> load_plan("runs/steered", plan).batch(1)
    tensor([2, 3, 4])
    """
    folder = Folder.at(path)
    if change := difference(folder.read_manifest()["plan"], feed_of(plan).fingerprint()):
        raise PlanChanged(
            f"the plan is not the one that the run in {folder.path} has had: {change}"
        )
    start, plans = likely_start(folder), PlanHistory(plan, folder)
    # What the loop has changed since its last checkpoint stands only in the journal.
    newest_first = reversed(events.parsed(journal.read(folder.journal)))
    recent = list(takewhile(lambda each: not isinstance(each, Started | Rewind), newest_first))
    unsaved = [
        Ahead(each.step, each.values)
        for each in reversed(recent)
        if isinstance(each, Replan) and not each.lasts and each.step >= start.index["step"]
    ]
    ahead = sorted([*unsaved, *start.steering.changes_ahead], key=attrgetter("step"))
    steering = replace(start.steering, changes_ahead=tuple(ahead))
    return plan_of(plans.with_ahead(plans.restored(steering, start.index["stream"]), steering))
