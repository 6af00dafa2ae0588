"""PyTorch training runs that can be counted, previewed, steered and resumed exactly."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from paceline.store.scratch import protect_debugged_run as _protect_debugged_run
from paceline.store.version import __version__ as __version__

if TYPE_CHECKING:
    from paceline.checkpoint.loading import load as load
    from paceline.checkpoint.trainable import Trainable as Trainable
    from paceline.data.collate import pad_collate as pad_collate
    from paceline.data.plan.plan import Plan as Plan
    from paceline.data.sources.combined import Mix as Mix
    from paceline.data.sources.combined import Zip as Zip
    from paceline.data.sources.episodes import Episodes as Episodes
    from paceline.data.sources.packed import Packed as Packed
    from paceline.data.sources.shards import Shards as Shards
    from paceline.data.sources.stream import Stream as Stream
    from paceline.fit_loop import fit as fit
    from paceline.run.load_plan import load_plan as load_plan
    from paceline.run.reporting.log import Mean as Mean
    from paceline.run.reporting.log import Sum as Sum
    from paceline.run.rules import EarlyStopping as EarlyStopping
    from paceline.run.rules import KeepBest as KeepBest
    from paceline.run.rules import RequireFinite as RequireFinite
    from paceline.run.rules import RewindOnSpike as RewindOnSpike
    from paceline.run.rules import Threshold as Threshold
    from paceline.run.rules import TimeLimit as TimeLimit
    from paceline.run.run import Run as Run
    from paceline.run.schedules import Stretched as Stretched
    from paceline.run.step import Step as Step
    from paceline.store.control import Control as Control
    from paceline.timeline.changes import by_step as by_step
    from paceline.timeline.fingerprint import PlanChanged as PlanChanged
    from paceline.timeline.intervals import Interval as Interval
    from paceline.timeline.intervals import at as at
    from paceline.timeline.intervals import every as every
    from paceline.timeline.intervals import per_epoch as per_epoch
    from paceline.timeline.not_exact import NotExact as NotExact
    from paceline.timeline.samplers import InOrder as InOrder
    from paceline.timeline.samplers import Shuffle as Shuffle
    from paceline.timeline.samplers import TokenBudget as TokenBudget
    from paceline.timeline.samplers import Weighted as Weighted
    from paceline.timeline.splits import RotatingFolds as RotatingFolds
    from paceline.timeline.splits import Tasks as Tasks
    from paceline.timeline.splits import holdout as holdout
    from paceline.timeline.splits import kfold as kfold

# Names load at first use, so that `paceline pause` need not wait for torch.
_MODULES = {
    "data.collate": ["pad_collate"],
    "data.sources.combined": ["Mix", "Zip"],
    "data.sources.episodes": ["Episodes"],
    "data.plan.plan": ["Plan"],
    "data.sources.packed": ["Packed"],
    "data.sources.shards": ["Shards"],
    "data.sources.stream": ["Stream"],
    "fit_loop": ["fit"],
    "run.reporting.log": ["Mean", "Sum"],
    "run.rules": [
        "EarlyStopping",
        "KeepBest",
        "RequireFinite",
        "RewindOnSpike",
        "Threshold",
        "TimeLimit",
    ],
    "run.run": ["Run"],
    "checkpoint.loading": ["load"],
    "run.schedules": ["Stretched"],
    "checkpoint.trainable": ["Trainable"],
    "run.load_plan": ["load_plan"],
    "run.step": ["Step"],
    "store.control": ["Control"],
    "timeline.changes": ["by_step"],
    "timeline.fingerprint": ["PlanChanged"],
    "timeline.intervals": ["Interval", "at", "every", "per_epoch"],
    "timeline.not_exact": ["NotExact"],
    "timeline.samplers": ["InOrder", "Shuffle", "TokenBudget", "Weighted"],
    "timeline.splits": ["RotatingFolds", "Tasks", "holdout", "kfold"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

_protect_debugged_run()

if not TYPE_CHECKING:  # a type checker would accept any misspelt name if it saw these
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'paceline' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"paceline.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
