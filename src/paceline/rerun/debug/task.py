"""What `debug` asks of one start of the script, and what it gets back. All of it is JSON."""

import time
from collections.abc import Sequence
from typing import TypedDict

from paceline.store.debug_reports import Origin

RECORDER = "paceline.rerun.debug.recorder:DebugRecorder"
FOLDER = "debugged"  # among the scratch folders, the copy of the run
LEFT = "the script left its loop"  # in the place of an error, after a break or a return
ROUNDING = 1e-3  # by which a loss may differ on a GPU, whose kernels can add in any order

_PHASES = ("batch", "forward", "backward", "update")


class Spike(TypedDict):
    """A loss far above those of the steps before."""

    step: int
    loss: float
    highest: float  # of those before
    spread: float  # between them


class Outcome(TypedDict):
    """How one attempt at a step went."""

    error: str | None
    is_forgiven: bool  # whether the step could go on after that error
    not_finite: list[str]  # logged values, and then tensors of the state that were finite before
    loss: float | None
    origin: Origin | None  # if it was traced
    peaks: dict[str, float]  # if it was traced: the highest value of its forward pass, by dtype
    time: float


class Task(TypedDict):
    run: str  # the folder that is debugged
    first: int  # the steps to watch. The first of them that goes wrong is examined
    last: int
    spike: Spike | None  # or else this one, or else the last
    loss: str | None  # the name under which the loss is logged
    names: list[str]  # the logged values that must be finite
    gradients: bool  # whether those that a step leaves must be too, as they are accumulated
    ceiling: float | None  # a loss above this has diverged
    save_at: int | None  # a step from which further starts are to go on
    failure: str | None  # the error with which the run failed at that step
    restarts: int  # so far: an error that reaches the script ends its process
    known: dict[str, Outcome]  # the attempts of those earlier starts
    pdb: int | None  # the rank that stops in the debugger at `first`. Nothing is examined then


def outcome_of(error: str | None, origin: Origin | None = None) -> Outcome:
    """One of which nothing else is known."""
    return Outcome(
        error=error,
        is_forgiven=False,
        not_finite=[],
        loss=None,
        origin=origin,
        peaks={},
        time=time.time(),
    )


def is_bad(outcome: Outcome) -> bool:
    return bool(outcome["error"] or outcome["not_finite"])


def joined(by_rank: Sequence[Outcome]) -> Outcome:
    """One outcome for all ranks. A fault spreads from rank to rank, so the earliest counts."""
    by_time = sorted(by_rank, key=lambda each: (not each["error"], each["time"]))
    origins = [origin for each in by_time if (origin := each["origin"])]
    values = [origin for origin in origins if origin["value"] != "error"]
    values.sort(key=lambda origin: (_PHASES.index(origin["phase"]), not origin["made"]))
    return by_time[0] | {
        "not_finite": list(dict.fromkeys(name for each in by_rank for name in each["not_finite"])),
        "origin": next(iter(values + origins), None),
        "peaks": dict(sorted(peak for each in by_rank for peak in each["peaks"].items())),
    }
