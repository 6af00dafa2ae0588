"""Every key of a config. `plan`, `run` and most top-level keys are those of Plan, Run and fit."""

import sys
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator

from paceline.checkpoint import lengths
from paceline.config import numbers
from paceline.config.calls import Call, as_by_step, read_call
from paceline.config.datasets import DATA_ARGUMENTS
from paceline.config.files import Source
from paceline.config.groups import read_groups
from paceline.config.mistakes import Mistakes, Where
from paceline.config.numbers import Numbers
from paceline.config.sections import Section, read_by, validate
from paceline.config.values import (
    ByEpoch,
    Count,
    Every,
    Flag,
    Function,
    Functions,
    Integer,
    ListOf,
    Named,
    NonNegative,
    Parallel,
    Positive,
    Precision,
    Target,
    Text,
    target,
)
from paceline.data.read.workers.pool import TIMEOUT
from paceline.run.rules import Rule
from paceline.timeline.intervals import every

LENGTHS = (*lengths.LENGTHS, "num_training_steps")
EPOCH, STEP = every(epochs=1), every(steps=1)
OMITTED: Any = object()  # the default of a key for which null means something else

Samplers = ListOf[Annotated[Call, target(*DATA_ARGUMENTS)]]
_FoldsTarget = Annotated[
    Call,
    read_by(
        partial(read_call, supplied=DATA_ARGUMENTS),
        when=lambda given: isinstance(given, dict) or str(given).startswith("sklearn."),
    ),
]


def _holdout(given: Any, where: Where) -> float | Numbers | Call:
    if isinstance(given, dict) and "_target_" in given:
        return read_call(given, where, DATA_ARGUMENTS)
    if isinstance(given, list | dict | str) and not str(given).endswith("%"):
        return numbers.read("indices", given, where)
    if (type(given) is float and 0 < given < 1) or (type(given) is int and given > 0):
        return given
    raise ValueError(f"is {given!r}; it must be a fraction such as 0.2, a count, or indices")


def _ema(given: Any, where: Where) -> float | Call:
    if isinstance(given, dict):
        return read_call(given, where, ("model",))
    if type(given) is float and 0 < given < 1:
        return given
    raise ValueError(f"is {given!r}; it must be a decay between 0 and 1, such as 0.999")


def _device(given: Any, where: Where) -> torch.device:
    try:
        return torch.device(f"cuda:{given}" if type(given) is int else str(given).lower())
    except RuntimeError:
        raise ValueError(f"is {given!r}; it must be a device, such as cpu or cuda") from None


def _rule(given: Any, where: Where) -> Any:
    made = read_call(given, where)
    if where.mistakes.any_at(where.key):
        return None
    if not isinstance(rule := made.build({}), Rule):
        raise ValueError(f"returns a {type(rule).__name__}, not a rule like paceline.EarlyStopping")
    return rule


def _named_validations(given: Any) -> Any:
    """Expand the short forms: an interval for a validation, and one validation with no name."""
    if not isinstance(given, dict) or given.keys() & {key.name for key in fields(Validation)}:
        given = {"val": given}
    return {
        name: keys if isinstance(keys, dict | None) else {"every": keys}
        for name, keys in given.items()
    }


@dataclass(frozen=True)
class Data(Section):
    train: Target
    validation: Target | None = None
    test: Target | None = None
    holdout: Annotated[float | Numbers | Call, read_by(_holdout)] | None = None
    folds: Count | _FoldsTarget | None = None
    fold: NonNegative | None = None
    epochs_per_fold: Count | None = None
    groups: Annotated[Any, read_by(read_groups)] | None = None


@dataclass(frozen=True)
class PlanKeys(Section):
    """Each key is passed to `Plan` as the argument of the same name."""

    batch_size: Annotated[ByEpoch, BeforeValidator(as_by_step)] | None = None
    epochs: Count | None = None
    steps: Count | None = None
    samples: Count | None = None
    seed: Integer = 0
    sampler: Samplers | None = None
    drop_last: Flag = False
    span_epochs: Flag = False
    max_steps_per_epoch: ByEpoch | None = None
    transform: Functions | None = None
    collate: Functions | None = None


@dataclass(frozen=True)
class Validation(Section):
    every: Every = EPOCH
    batch_size: Count | None = None
    max_steps_per_epoch: Count | None = None
    sampler: Samplers | None = None
    transform: Functions | None = OMITTED
    collate: Functions | None = None


@dataclass(frozen=True)
class TestKeys(Section):
    """For `paceline test`. What is left out is as in the first validation."""

    batch_size: Count | None = None
    transform: Functions | None = OMITTED
    collate: Functions | None = None


@dataclass(frozen=True)
class RunKeys(Section):
    """Each key is passed to `Run` as the argument of the same name."""

    checkpoint: Every | None = every(seconds=600)  # noqa: RUF009
    keep: Count | None = 3
    workers: NonNegative = 0
    worker_timeout: Positive = TIMEOUT
    device: Annotated[torch.device, read_by(_device)] | None = None
    microbatch_size: Count | None = None
    weigh: Function | None = None
    reopen: Flag = False
    sinks: ListOf[Target] | None = None
    progress: Flag | None = None
    skip_errors: NonNegative = 0
    mirror: Text | None = None


@dataclass(frozen=True)
class Config(Section):
    model: Target
    data: Data
    optimizer: Annotated[Call, target("params", "model")]
    plan: PlanKeys
    run: RunKeys
    test: TestKeys
    loss: Function | None = None
    metrics: Named[Function] | None = None
    objective: Function | None = None
    scheduler: Annotated[Call, target("optimizer", *LENGTHS)] | None = None
    schedule: Every | None = None
    monitor: Text = "val_loss"
    # If omitted, it is every epoch, provided there is validation data. Null turns it off.
    validate: Annotated[Named[Validation], BeforeValidator(_named_validations)] | None = field(
        default_factory=dict
    )
    rules: ListOf[Annotated[Rule, read_by(_rule)]] | None = None
    ema: Annotated[float | Call, read_by(_ema)] | None = None
    clip_norm: Positive | None = None
    clip_value: Positive | None = None
    precision: Precision = "fp32"
    compile: Flag = False
    parallel: Parallel = "ddp"

    @property
    def validations(self) -> dict[str, Validation]:
        """Each validation, by the prefix of the names that it logs."""
        data = self.data
        if self.validate is None or not (data.validation or data.holdout or data.folds):
            return {}
        return self.validate or {"val": Validation()}


def read(source: Source) -> Config:
    """The valid part of the config. Each mistake is added to `source.mistakes`."""
    folders = [str(folder) for folder in source.folders]
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    where = Where("", source.folders, source.mistakes)
    config = validate(Config, source.tree, where)
    source.mistakes.sort(list(source.tree))
    _check_together(config, source.mistakes)
    return config


def _check_together(config: Config, mistakes: Mistakes) -> None:
    """Check the rules that involve more than one key."""
    data, plan = config.data, config.plan
    if not mistakes.any_at("loss", "objective"):
        if not (config.loss or config.objective):
            mistakes.add("loss", "is missing; give one, as {_target_: torch.nn.CrossEntropyLoss}")
        elif config.objective and (config.loss or config.metrics):
            mistakes.add("objective", "it takes the place of loss and metrics; set those to null")
    if not (plan.batch_size or plan.sampler or mistakes.any_at("plan.batch_size", "plan.sampler")):
        mistakes.add("plan.batch_size", "is missing; give one, such as 32")

    for name, keys in config.validations.items() if plan.transform else ():
        if keys.transform is OMITTED and not mistakes.any_at("validate", "plan.transform"):
            own = f"{{every: {keys.every}, transform: null}}"
            own = own if name == "val" else f"{{{name}: {own}}}"
            mistakes.add(
                "validate.transform" if name == "val" else f"validate.{name}.transform",
                "is missing; repeat plan.transform here if it prepares the data, or give null if "
                f"it only augments, as in 'validate={own}'",
            )

    splits = (f"data.{name}" for name in vars(data) if name not in ("train", "test"))
    if data.train is None or mistakes.any_at(*splits):
        return
    given = [name for name in ("validation", "holdout", "folds") if getattr(data, name)]
    if len(given) > 1:
        mistakes.add("data", f"has both {given[0]} and {given[1]}; set one of them to null")
    if config.validate and not given:
        mistakes.add("validate", "has no data; give data.validation, data.holdout or data.folds")
    if data.groups is not None and not (data.holdout or data.folds):
        mistakes.add("data.groups", "needs data.holdout or data.folds, which it keeps from leaking")
    uses = [name for name in ("fold", "epochs_per_fold") if getattr(data, name) is not None]
    if data.folds and len(uses) != 1:
        mistakes.add(
            "data.folds",
            "needs either data.fold, to hold one fold out for the whole run, "
            "or data.epochs_per_fold, to rotate through them",
        )
    elif uses and not data.folds:
        mistakes.add(f"data.{uses[0]}", "needs data.folds, the number of folds")
