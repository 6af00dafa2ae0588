"""Learning rate schedules under a plan that changes."""

import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from itertools import takewhile
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from paceline.checkpoint.lengths import last_step
from paceline.distributed.wrappers import SchedulerWrapper, unwrapped
from paceline.run.step import Step
from paceline.timeline.intervals import Interval, every, interval_for
from paceline.timeline.not_exact import Warnings
from paceline.timeline.timeline import UNKNOWN_LENGTH, Timeline

_STEP, _EPOCH = every(steps=1), every(epochs=1)


class _Ramp(NamedTuple):
    """How far the scheduler has been stepped, by how often its interval has come: a line."""

    calls: int  # at its start
    position: int
    last_calls: int  # at the plan's last update
    last_position: int

    def at(self, calls: int) -> int:
        if calls == self.calls > self.last_calls:  # the plan has been ended here
            return self.position
        if calls >= self.last_calls:  # from there, one more ends the schedule
            return max(self.last_position + min(calls - self.last_calls, 1), self.position)
        ahead = max(self.last_position - self.position, 0)
        return self.position + ahead * (calls - self.calls) // (self.last_calls - self.calls)

    def pace(self, calls: int) -> int:
        """How far it rises when the interval has come for this time."""
        return self.at(calls) - self.at(calls - 1) if calls > self.calls else 1


class Stretched(SchedulerWrapper):
    """A scheduler that follows `replan`, by spreading its rest over the rest of the run.

    The rate does not jump, and the last update has the rate that it would have had. While the plan
    is unchanged, it does nothing. Use it and put it in the state like the scheduler itself.

    Args:
        scheduler: Any torch scheduler, made for the plan that the run was given.
        every: When the loop calls `step()`: "step", "epoch" or another interval. It may call it
            several times then, as for several updates in a step.

    >>> optimizer = torch.optim.SGD([torch.zeros(1)], lr=6.0)
    >>> scheduler = Stretched(torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / 6))
    >>> rates = []
    >>> with Run(None, Plan(range(6), batch_size=1), {"scheduler": scheduler}) as run:
    ...     run.replan(batch_size=2)
    ...     for step in run:
    ...         rates.append(round(scheduler.get_last_lr()[0]))
    ...         optimizer.step()
    ...         scheduler.step()
    >>> rates
    [6, 4, 1]
    """

    def __init__(self, scheduler: Any, every: Interval | str = "step") -> None:
        scheduler = vars(scheduler)["scheduler"] if isinstance(scheduler, Stretched) else scheduler
        if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
            raise TypeError(
                f"scheduler is a {type(scheduler).__name__}; it must be a torch scheduler"
            )
        self.scheduler = scheduler
        self._every = interval_for("every", every)
        if self._every._unit == "seconds":
            raise ValueError(f'every is "{self._every}"; a schedule cannot be counted in time')
        self._pace: Callable[[], int] | None = None  # how many steps a call makes, if not one
        self._before: list[dict[str, Any]] = []  # the groups' values before the last call
        _wrappers[id(unwrapped(scheduler))] = self

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler":  # while it is being unpickled
            raise AttributeError(name)
        return getattr(self.scheduler, name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pace": None}  # a copy belongs to no run

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Step the scheduler as often as the plan in force calls for, which may be not at all."""
        for _ in range(1 if self._pace is None else self._pace()):
            self._before = [_values(group) for group in self._groups()]
            self.scheduler.step(*args, **kwargs)

    def get_last_lr(self) -> list[Any]:
        """The rate of each group for the next update."""
        return [deepcopy(group["lr"]) for group in self._groups()]

    def state_dict(self) -> Any:
        """The scheduler's own. The run keeps the rest, so a bare scheduler can load it too."""
        return self.scheduler.state_dict()

    def load_state_dict(self, state_dict: Any) -> None:
        """Load the scheduler's state."""
        self.scheduler.load_state_dict(state_dict)

    def _groups(self) -> list[dict[str, Any]]:
        return list(getattr(getattr(unwrapped(self), "optimizer", None), "param_groups", ()))

    def _aim(self, ramp: _Ramp | None, first: Timeline, now: Timeline, step: int) -> _Ramp:
        """Aim at the end of the plan in force, from where `ramp` has led by this step."""
        calls = _calls(self._every, now, step)
        last_calls, last = _calls(self._every, now, None), _calls(self._every, first, None)
        if ramp is None or ramp[2:] != (last_calls, last):
            position = calls if ramp is None else ramp.at(calls)
            if position > last and calls <= last_calls and position == last + 1:
                # It has been stepped past its last update, often to a rate of 0.
                for group, values in zip(self._groups(), self._before, strict=False):
                    group.update(values)
            ramp = _Ramp(calls, position, last_calls, last)
            if calls == last_calls:  # only one update is left
                done = getattr(self.scheduler, "last_epoch", 0)
                calls_each_time = max(round(done / max(position, 1)), 1)
                for _ in range((ramp.at(calls) - position) * calls_each_time):
                    self.scheduler.step()
        return ramp


_wrappers: WeakValueDictionary[int, Stretched] = WeakValueDictionary()  # by their scheduler's id


def _values(group: dict[str, Any]) -> dict[str, Any]:
    return {k: v.clone() if hasattr(v, "clone") else v for k, v in group.items() if k != "params"}


def _is_known(interval: Interval, timeline: Timeline) -> bool:
    """Whether it is known how often the interval fires."""
    counts = {_STEP: timeline.known_steps, _EPOCH: timeline.known_epochs}
    return timeline.exact or bool(counts.get(interval))


def _calls(interval: Interval, timeline: Timeline, step: int | None) -> int:
    """How often a scheduler is stepped before this step's update or, with None, the last one's."""
    if step is None and not _is_known(interval, timeline):
        raise ValueError(f"the schedule cannot be stretched: {UNKNOWN_LENGTH}")
    if step is None and interval == _EPOCH:
        return (timeline.known_epochs or 0) - 1
    stop = (timeline.known_steps or 0) - 1 if step is None else step
    if interval == _STEP:
        return stop
    if interval == _EPOCH:
        return interval._passed(stop, timeline)
    return sum(1 for _ in takewhile(lambda at: at < stop, interval._firings(timeline)))


class Schedules:
    """Tells the state's schedulers of the plan in force. `ramps` is saved with the run."""

    def __init__(self, state: Mapping[str, Any], first: Timeline) -> None:
        self._state, self._first = state, first
        self._warnings = Warnings()
        self.ramps: dict[str, Any] = {}
        self.step: Step | None = None  # that the loop is in, or has finished last

    def check(self, timeline: Timeline) -> None:
        """Refuse a timeline that a scheduler could not follow."""
        for name, scheduler, wrapper in self._schedulers():
            if wrapper is not None:
                _calls(wrapper._every, timeline, None)
            elif (counts := self._counts(scheduler, timeline)) and counts[1] > counts[0]:
                raise ValueError(
                    f"state[{name!r}] ends after {counts[0]} {counts[2]}, and the plan would have "
                    f"{counts[1]}; wrap it as paceline.Stretched(scheduler), so that it follows"
                )

    def follow(self, timeline: Timeline, step: int) -> None:
        """Call it whenever the plan or the position has changed."""
        is_changed = len(timeline.settings) > len(self._first.settings)
        for name, scheduler, wrapper in self._schedulers():
            if wrapper is not None:
                wrapper._pace = None
                if is_changed or name in self.ramps:
                    ramp = _Ramp(*self.ramps[name]) if name in self.ramps else None
                    with warnings.catch_warnings():
                        warnings.simplefilter("ignore")  # of steps without an update in between
                        ramp = self.ramps[name] = wrapper._aim(ramp, self._first, timeline, step)
                    wrapper._pace = self._pace(ramp, wrapper._every, timeline)
            elif is_changed and (text := self._mismatch(name, scheduler, timeline, step)):
                self._warnings.once(name, text)

    def _pace(self, ramp: _Ramp, interval: Interval, timeline: Timeline) -> Callable[[], int]:
        """It goes by the run's step, so it holds however often the loop calls the scheduler."""
        firings = [] if interval in (_STEP, _EPOCH) else list(interval._firings(timeline))

        def pace() -> int:
            if (step := self.step) is None:
                return 1
            if interval == _EPOCH:
                return ramp.pace(step.epoch + step.ends_epoch)
            is_step = interval == _STEP
            return ramp.pace(step.index + 1 if is_step else bisect_right(firings, step.index))

        return pace

    def mismatches(self, timeline: Timeline, step: int) -> list[str]:
        """The warnings that `follow` would give for this changed timeline."""
        plain = ((name, each) for name, each, wrapper in self._schedulers() if wrapper is None)
        return [text for pair in plain if (text := self._mismatch(*pair, timeline, step))]

    def _mismatch(self, name: str, scheduler: Any, timeline: Timeline, step: int) -> str | None:
        if step >= timeline.total_steps:
            return None
        counts = self._counts(scheduler, timeline) or (
            self._first.known_steps,
            timeline.known_steps,
        )
        if counts[0] == counts[1]:
            return None
        return (
            f"from step {step} the plan has another length, but state[{name!r}] goes on with the "
            "schedule that was made for the first; wrap it as paceline.Stretched(scheduler), so "
            "that it ends with the run"
        )

    def _schedulers(self) -> Iterator[tuple[str, Any, Stretched | None]]:
        for name, value in self._state.items():
            scheduler = unwrapped(value)
            wrapper = value if isinstance(value, Stretched) else _wrappers.get(id(scheduler))
            is_scheduler = wrapper is not None or isinstance(scheduler, LRScheduler)
            if not is_scheduler or isinstance(scheduler, ReduceLROnPlateau):
                continue
            # No schedule can have been made for a length that is unknown.
            if wrapper is None or _is_known(wrapper._every, self._first):
                yield name, scheduler, wrapper

    def _counts(self, scheduler: Any, timeline: Timeline) -> tuple[int, int, str] | None:
        """(its length, the plan's, their unit), if it is seen to be made for the first plan."""
        length = last_step(scheduler) or 0
        if self._first.known_steps and length >= self._first.known_steps:
            return length, timeline.known_steps or 0, "steps"
        if length and length == self._first.known_epochs:
            return length, timeline.known_epochs or 0, "epochs"
        return None
