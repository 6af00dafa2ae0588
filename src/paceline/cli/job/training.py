"""`paceline train` and `paceline plan`: a config, taken through `Plan`, `Run` and `fit`."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paceline.cli import report
from paceline.cli.config import saved, schema
from paceline.cli.config.calls import build
from paceline.cli.config.files import Source
from paceline.cli.config.mistakes import Mistakes
from paceline.cli.config.schema import Config
from paceline.cli.errors import is_refusal, raised_within
from paceline.cli.job import objective, optimizers, plans, watched
from paceline.cli.job.parallel import Launch
from paceline.data.plan import Plan
from paceline.fit_loop import fit
from paceline.run.run import Run
from paceline.store.control import Control
from paceline.store.folder import Folder
from paceline.store.text import printable


def preview(source: Source) -> str:
    """The config's plan as a table. The data is loaded, but no model is made."""
    config = _checked(source)
    source.mistakes.report()
    return _described(_plans(config, source.mistakes))


def train(source: Source, folder: Path | None, rendezvous: str | None = None) -> dict[str, Any]:
    """Train to the end of the plan, or to a stop. Return the latest value of each metric."""
    config, mistakes, launch = _checked(source), source.mistakes, Launch.found(rendezvous)
    with mistakes.noted("run.device"):
        device = launch.device(config.run.device)
    mistakes.report()

    with launch.joined(device):
        made = _plans(config, mistakes, launch.size)
        state = _state(config, made.train, launch, device, mistakes)
        with mistakes.noted("objective" if config.objective else "loss"):
            loss = objective.make(config, state.get("model"), device)
        with mistakes.noted("run"):
            sinks = [] if launch.rank else list(filter(None, config.run.sinks))
            options = build(vars(config.run) | {"device": device, "sinks": sinks})
            run = Run(folder, made.train, state, **options)
        mistakes.report()

        with _entered(run):
            if launch.rank == 0:
                if run.status == "running":
                    print(_described(made), flush=True)
                _record(source, run)
            fit(
                run,
                loss,
                validation=made.validations,
                weigh=options["weigh"],
                clip_norm=config.clip_norm,
                clip_value=config.clip_value,
                schedule=config.schedule,
                monitor=config.monitor,
                precision=None if config.precision == "fp32" else config.precision,  # type: ignore[arg-type]
                compile=config.compile,
                rules=list(filter(None, config.rules)),
                callback=watched.checker(config, mistakes),
            )
    return {} if launch.rank else _summed_up(run, folder)


def _checked(source: Source) -> Config:
    config = schema.read(source)
    watched.check_names(config, source.mistakes)
    return config


def _plans(config: Config, mistakes: Mistakes, ranks: int = 1) -> plans.Plans:
    made = plans.make(config, mistakes, ranks)
    watched.check_intervals(config, made, mistakes)
    mistakes.report()
    return made


def _described(made: plans.Plans) -> str:
    return "\n".join(map(printable, str(made).split("\n")))


def _state(
    config: Config, plan: Plan, launch: Launch, device: torch.device, mistakes: Mistakes
) -> dict[str, Any]:
    """As much of the state as can be made. Each part needs the one before."""
    state: dict[str, Any] = {}
    with mistakes.noted("model"):
        if not isinstance(model := plans.seeded(config.model, plan.seed), nn.Module):
            raise TypeError(f"it gives a {type(model).__name__}; it must give a torch.nn.Module")
        state["model"] = launch.spread(model, config.parallel, device)
    if "model" in state:
        with mistakes.noted("optimizer"):
            state["optimizer"] = optimizers.optimizer(config.optimizer, model)
    if "optimizer" in state and config.scheduler:
        with mistakes.noted("scheduler"):
            state["scheduler"] = optimizers.scheduler(
                config.scheduler, state["optimizer"], plan, config.schedule
            )
    if config.precision == "fp16":
        state["scaler"] = torch.amp.GradScaler(device.type)
    return state


def _entered(run: Run) -> ExitStack:
    stack = ExitStack()
    try:
        stack.enter_context(run)
    except (KeyError, RuntimeError, ValueError) as error:
        if is_refusal(error) or not raised_within(error, ["torch"]):
            raise
        cause = " ".join(str(error).split())[:300]
        raise ValueError(
            f"cannot go on with the run in {run.path}: {cause}; if the model, optimizer, scheduler "
            "or precision has changed, restore it or use another --dir"
        ) from None
    return stack


def _record(source: Source, run: Run) -> None:
    """Save the config, unless the run is over and so owes nothing to it."""
    if run.path is None:
        return
    path = Folder(run.path).config
    if run.next_step and (changed := saved.changes(source, path)):
        effect = f"from step {run.next_step} on"
        if run.status != "running":
            effect = f"but the run is {run.status}; use another --dir to train with it"
        text = f"the config differs from the run's own in {', '.join(changed)}, {effect}"
        print(f"paceline: {printable(text)}", file=sys.stderr)
    if run.status == "running":
        saved.save(source, path, run.next_step)


def _summed_up(run: Run, folder: Path | None) -> dict[str, Any]:
    if folder is None:
        return {name: value for row in run.history() for name, value in row.items()}
    latest = Control(folder).status().metrics
    print(
        f"{printable(str(folder))} is {run.status} at step {run.next_step}: {report.pairs(latest)}"
    )
    return latest
