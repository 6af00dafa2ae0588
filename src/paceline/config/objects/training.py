"""Training from a config, with `Plan`, `Run` and `fit`."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from paceline.config import saved, schema
from paceline.config.calls import build
from paceline.config.errors import first_clause, is_refusal, raised_within
from paceline.config.files import Source
from paceline.config.mistakes import Mistakes
from paceline.config.objects import models, monitored, objective, optimizers, plans
from paceline.config.objects.parallel import Launch
from paceline.config.schema import Config
from paceline.data.plan.plan import Plan
from paceline.fit_loop import fit
from paceline.run.run import Run
from paceline.timeline.fingerprint import PlanChanged


def preview(source: Source) -> plans.Plans:
    """The config's plans. The data is loaded, but no model is built."""
    config = _checked(source)
    source.mistakes.report()
    return _plans(config, source.mistakes)


def train(
    source: Source,
    folder: Path | None,
    rendezvous: str | None,
    on_start: Callable[[Run, plans.Plans], None],
    *,
    restart: bool,
) -> Run | None:
    """Train until the plan ends or the run is stopped. Return the run on rank 0, otherwise None.

    `on_start` is called on rank 0, after any checkpoint is loaded and before the first step.
    """
    config, mistakes, launch = (
        _checked(source),
        source.mistakes,
        Launch.from_environment(rendezvous),
    )
    with mistakes.noted("run.device"):
        device = launch.device(config.run.device)
    mistakes.report()

    with launch.process_group(device):
        made = _plans(config, mistakes, launch.size)
        state = _state(config, made.train, launch, device, mistakes)
        with mistakes.noted("objective" if config.objective else "loss"):
            aim = objective.make(config, state.get("model"), models.scored(state), device)
            if aim.is_sum and (config.run.microbatch_size or launch.size > 1):
                problem = "must be mean, for a batch split by microbatches or ranks"
                mistakes.add("loss.reduction", problem)
        mistakes.report()
        with mistakes.noted("run"):
            sinks = [] if launch.rank else list(filter(None, config.run.sinks or ()))
            options = build(vars(config.run) | {"device": device, "sinks": sinks, "weigh": None})
            options["weigh"] = aim.weigh_loss
            options["if_exists"] = "restart" if restart else "resume"
            run = Run(folder, made.train, state, config=saved.hyperparameters(source), **options)
        mistakes.report()

        with _entered(run, config):
            if launch.rank == 0:
                on_start(run, made)
            fit(
                run,
                aim.loss,
                score=aim.score,
                validation=made.validations,
                weigh=aim.weigh_score,
                clip_norm=config.clip_norm,
                clip_value=config.clip_value,
                schedule=config.schedule,
                monitor=config.monitor,
                precision=None if config.precision == "fp32" else config.precision,
                compile=config.compile,
                rules=list(filter(None, config.rules or ())),
                callback=monitored.checker(config, mistakes),
            )
    return None if launch.rank else run


def _checked(source: Source) -> Config:
    config = schema.read(source)
    monitored.check_names(config, source.mistakes)
    return config


def _plans(config: Config, mistakes: Mistakes, ranks: int = 1) -> plans.Plans:
    made = plans.make(config, mistakes, ranks)
    monitored.check_intervals(config, made, mistakes)
    mistakes.report()
    return made


def _state(
    config: Config, plan: Plan, launch: Launch, device: torch.device, mistakes: Mistakes
) -> dict[str, Any]:
    """As much of the state as can be made. Each part needs the one before."""
    state: dict[str, Any] = {}
    with mistakes.noted("model"):
        model, state = models.make(config, launch, device)
    if "model" in state:
        with mistakes.noted("optimizer"):
            state["optimizer"] = optimizers.optimizer(config.optimizer, model)
    if "optimizer" in state and config.scheduler:
        with mistakes.noted("scheduler"):
            state["scheduler"] = optimizers.scheduler(
                config.scheduler, state["optimizer"], plan, config.schedule or schema.STEP
            )
    if config.precision == "fp16":
        state["scaler"] = torch.amp.GradScaler(device.type)
    return state


def _entered(run: Run, config: Config) -> ExitStack:
    stack = ExitStack()
    # The command names a changed config itself, and saves it.
    warnings.filterwarnings("ignore", "the config differs from the run's own")
    try:
        stack.enter_context(run)
    except PlanChanged as error:
        raise plans.about_split(error, config) from None
    except (KeyError, RuntimeError, ValueError) as error:
        if is_refusal(error) or not raised_within(error, ["torch"]):
            raise
        cause = first_clause(error)
        raise ValueError(
            f"cannot resume the run in {run.path}: {cause}; if the model, optimizer, scheduler, "
            "ema or precision has changed, restore it, or use --restart or another --dir"
        ) from None
    return stack
