"""Checks that each metric which a rule or a scheduler monitors will be logged."""

from collections.abc import Callable, Collection
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from paceline.config.calls import Call
from paceline.config.mistakes import Mistakes, suggestion
from paceline.config.objects import objective
from paceline.config.objects.plans import Plans
from paceline.config.schema import STEP, Config
from paceline.data.plan.plan import feed_of


def check_names(config: Config, mistakes: Mistakes) -> None:
    """Before any data is loaded, if the config alone shows what will be logged."""
    measured = objective.names(config)
    sources = ("loss", "metrics", "objective", "validate", "clip_norm", "precision")
    if measured is None or mistakes.any_at(
        *sources, "data.validation", "data.holdout", "data.folds"
    ):
        return
    logged = [*measured, *(f"{p}_{name}" for p in config.validations for name in measured), "lr"]
    logged += ["grad_norm"] * bool(config.clip_norm) + ["skipped"] * (config.precision == "fp16")
    _check(config, logged, mistakes)


def check_intervals(config: Config, plans: Plans, mistakes: Mistakes) -> None:
    """Once the plan is known: a validation that is never due, or a schedule with no effect."""
    timeline = feed_of(plans.train).timeline
    own = [i for p, (_, i) in plans.validations.items() if config.monitor.startswith(f"{p}_")]
    is_plateau = config.scheduler and config.scheduler.target is ReduceLROnPlateau
    if is_plateau and config.schedule not in (None, STEP, *own):
        mistakes.add(
            "schedule", f"leave it out: ReduceLROnPlateau steps whenever {config.monitor} is logged"
        )
    for prefix, (_, interval) in plans.validations.items():
        if interval._is_never_due(timeline):
            for key, name in _monitored(config).items():
                if name.startswith(f"{prefix}_"):
                    never = f'"{interval}" is never due in {timeline.total_steps:,} steps'
                    mistakes.add(key, f"{name!r} will never be logged: {never}")


def checker(config: Config, mistakes: Mistakes) -> Callable[..., None] | None:
    """For an objective: a callback for `fit`, which checks once every validation has been seen."""
    if objective.names(config) is not None or not _monitored(config):
        return None
    logged: dict[str, Any] = {}
    waiting = {f"{prefix}_loss" for prefix in config.validations}

    def check(run: object, step: object, stats: dict[str, Any]) -> None:
        logged.update(dict.fromkeys(stats))
        if "loss" in logged and waiting <= logged.keys():
            _check(config, logged, mistakes)
            mistakes.report()

    return check


def _monitored(config: Config) -> dict[str, str]:
    rules = enumerate(config.rules or ())
    monitored = {f"rules.{place}.metric": getattr(rule, "metric", None) for place, rule in rules}
    if _has_plateau(config.scheduler):
        monitored["monitor"] = config.monitor
    return {key: str(name) for key, name in monitored.items() if name is not None}


def _has_plateau(call: Any) -> bool:
    if not isinstance(call, Call):
        return False
    inner = (*call.args, *call.kwargs.values())
    return call.target is ReduceLROnPlateau or any(map(_has_plateau, inner))


def _check(config: Config, logged: Collection[str], mistakes: Mistakes) -> None:
    for key, name in _monitored(config).items():
        if name not in logged:
            unvalidated = name.startswith("val") and not config.validations
            hint = "nothing is validated" if unvalidated else suggestion(name, logged)
            mistakes.add(key, f"{name!r} will never be logged; {hint}")
