"""Every key of a config. `plan`, `run` and most top-level keys are those of Plan, Run and fit."""

import sys
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

import torch

from paceline.config import numbers
from paceline.config.calls import Call, read_function
from paceline.config.datasets import FACTS
from paceline.config.files import Source
from paceline.config.mistakes import Mistakes, Where
from paceline.config.numbers import Numbers
from paceline.config.values import (
    call,
    choice,
    count,
    count_by_epoch,
    each,
    flag,
    integer,
    interval,
    named,
    natural,
    positive,
    read_section,
    text,
)
from paceline.data.workers.pool import TIMEOUT
from paceline.run.rules import Rule
from paceline.timeline.intervals import Interval, every

LENGTHS = ("total_steps", "T_max", "total_iters", "num_training_steps")
EPOCH, STEP = every(epochs=1), every(steps=1)

Function = Annotated[Call | None, read_function]
ByEpoch = Annotated[int | list[int | None] | Call | None, count_by_epoch]
Samplers = Annotated[list[Call | None] | None, each(call(*FACTS))]


def _holdout(given: Any, where: Where) -> float | Numbers | Call:
    if isinstance(given, dict) and "_target_" in given:
        return call(*FACTS)(given, where)  # type: ignore[no-any-return]
    if isinstance(given, list | dict | str) and not str(given).endswith("%"):
        return numbers.read("indices", given, where)
    if (type(given) is float and 0 < given < 1) or (type(given) is int and given > 0):
        return given
    raise ValueError(f"is {given!r}; it must be a share such as 0.2, a count, or indices")


def _folds(given: Any, where: Where) -> Any:
    return (call(*FACTS) if isinstance(given, dict) else count)(given, where)


def _device(given: Any, where: Where) -> torch.device:
    try:
        return torch.device(f"cuda:{given}" if type(given) is int else str(given).lower())
    except RuntimeError:
        raise ValueError(f"is {given!r}; it must be a device, such as cpu or cuda") from None


def _parallel(given: Any, where: Where) -> Any:
    is_function = isinstance(given, dict) or "." in str(given)
    return (read_function if is_function else choice("ddp", "fsdp"))(given, where)


def _rule(given: Any, where: Where) -> Any:
    made = call()(given, where)
    if where.mistakes.touch(where.key):
        return None
    if not isinstance(rule := made.build({}), Rule):
        raise ValueError(f"gives a {type(rule).__name__}, not a rule like paceline.EarlyStopping")
    return rule


def _validations(given: Any, where: Where) -> Any:
    if not isinstance(given, dict):
        return {"val": Validation(interval(given, where))}
    if given.keys() & {each.name for each in fields(Validation)}:
        return {"val": _validation(given, where)}
    return named(_validation)(given, where)


def _validation(given: Any, where: Where) -> "Validation":
    if isinstance(given, dict):
        return read_section(Validation, given, where)
    return Validation(interval(given, where))


@dataclass(frozen=True)
class Data:
    train: Annotated[Call, call()]
    validation: Annotated[Call | None, call()] = None
    holdout: Annotated[float | Numbers | Call | None, _holdout] = None
    folds: Annotated[int | Call | None, _folds] = None
    fold: Annotated[int | None, natural] = None
    epochs_per_fold: Annotated[int | None, count] = None


@dataclass(frozen=True)
class PlanKeys:
    batch_size: ByEpoch = None
    epochs: Annotated[int | None, count] = None
    steps: Annotated[int | None, count] = None
    seed: Annotated[int, integer] = 0
    sampler: Samplers = None
    drop_last: Annotated[bool, flag] = False
    span_epochs: Annotated[bool, flag] = False
    max_steps_per_epoch: ByEpoch = None
    transform: Function = None
    collate: Function = None


@dataclass(frozen=True)
class Validation:
    every: Annotated[Interval, interval] = EPOCH
    batch_size: Annotated[int | None, count] = None
    max_steps_per_epoch: Annotated[int | None, count] = None
    sampler: Samplers = None
    transform: Function = None
    collate: Function = None


@dataclass(frozen=True)
class RunKeys:
    checkpoint: Annotated[Interval | None, interval] = every(seconds=600)  # noqa: RUF009
    keep: Annotated[int | None, count] = 3
    workers: Annotated[int, natural] = 0
    worker_timeout: Annotated[float, positive] = TIMEOUT
    device: Annotated[torch.device | None, _device] = None
    microbatch_size: Annotated[int | None, count] = None
    weigh: Function = None
    reopen: Annotated[bool, flag] = False
    sinks: Annotated[list[Call | None], each(call())] = field(default_factory=list)
    progress: Annotated[bool | None, flag] = None


@dataclass(frozen=True)
class Config:
    model: Annotated[Call, call()]
    data: Data
    optimizer: Annotated[Call, call("params", "model")]
    plan: PlanKeys = field(default_factory=PlanKeys)
    loss: Function = None
    metrics: Annotated[dict[str, Call] | None, named(read_function)] = None
    objective: Function = None
    scheduler: Annotated[Call | None, call("optimizer", *LENGTHS)] = None
    schedule: Annotated[Interval, interval] = STEP
    monitor: Annotated[str, text] = "val_loss"
    # Left out, it is every epoch if there is anything to validate on. Null is never.
    validate: Annotated[dict[str, Validation] | None, _validations] = field(default_factory=dict)
    rules: Annotated[list[Rule | None], each(_rule)] = field(default_factory=list)
    clip_norm: Annotated[float | None, positive] = None
    clip_value: Annotated[float | None, positive] = None
    precision: Annotated[str, choice("fp32", "bf16", "fp16")] = "fp32"
    compile: Annotated[bool, flag] = False
    parallel: Annotated[str | Call, _parallel] = "ddp"
    run: RunKeys = field(default_factory=RunKeys)

    @property
    def validations(self) -> dict[str, Validation]:
        """Each validation, by the prefix of the names that it logs."""
        data = self.data
        if self.validate is None or not (data.validation or data.holdout or data.folds):
            return {}
        return self.validate or {"val": Validation()}


def read(source: Source) -> Config:
    """The config, as far as it is sound. What is not is added to `source.mistakes`."""
    folders = [str(folder) for folder in source.folders]
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    where = Where("", source.folders, source.mistakes)
    config = read_section(Config, source.tree | {"data": source.tree.get("data")}, where)
    _check_together(config, source.mistakes)
    return config


def _check_together(config: Config, mistakes: Mistakes) -> None:
    """What is wrong only in view of other keys."""
    data, plan = config.data, config.plan
    if not mistakes.touch("loss", "objective"):
        if not (config.loss or config.objective):
            mistakes.add("loss", "is missing; give one, as {_target_: torch.nn.CrossEntropyLoss}")
        elif config.objective and (config.loss or config.metrics):
            mistakes.add("objective", "it takes the place of loss and metrics; set those to null")
    if not (plan.batch_size or plan.sampler or mistakes.touch("plan.batch_size", "plan.sampler")):
        mistakes.add("plan.batch_size", "is missing; give one, such as 32")

    splits = (f"data.{name}" for name in vars(data) if name != "train")
    if data.train is None or mistakes.touch(*splits):
        return
    given = [name for name in ("validation", "holdout", "folds") if getattr(data, name)]
    if len(given) > 1:
        mistakes.add("data", f"has both {given[0]} and {given[1]}; set one of them to null")
    if config.validate and not given:
        mistakes.add("validate", "has no data; give data.validation, data.holdout or data.folds")
    uses = [name for name in ("fold", "epochs_per_fold") if getattr(data, name) is not None]
    if data.folds and len(uses) != 1:
        mistakes.add(
            "data.folds",
            "needs either data.fold, to hold one fold out for the whole run, "
            "or data.epochs_per_fold, to rotate through them",
        )
    elif uses and not data.folds:
        mistakes.add(f"data.{uses[0]}", "needs data.folds, the number of folds")
