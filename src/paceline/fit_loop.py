"""A ready-made loop. It uses only public names, so copy this file when you need another."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from numbers import Real
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.optim.swa_utils import AveragedModel

from paceline import Interval, Mean, Plan, Run, Step, Stretched, Sum

Stats = dict[str, Any]
Loss = Callable[[Any], torch.Tensor | Mapping[str, Any]]

_MOST_SHAPES = 32
_DTYPES = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
_signature = cache(inspect.signature)


def fit(
    run: Run,
    loss: Loss,
    *,
    validation: Plan | Mapping[str, tuple[Plan, Interval | str]] | None = None,
    validate: Interval | str = "epoch",
    score: Loss | None = None,
    weigh: Callable[[Any], Any] | None = None,
    clip_norm: float | None = None,
    clip_value: float | None = None,
    schedule: Interval | str | None = None,
    monitor: str = "val_loss",
    precision: Literal["bf16", "fp16"] | None = None,
    compile: bool = False,
    rules: Sequence[Any] = (),
    callback: Callable[[Run, Step, Stats], object] | None = None,
) -> None:
    """Train the state's "optimizer", and step its "scheduler" if it has one, to the run's end.

    The schedule follows a change of the plan, as under `Stretched`. An `AveragedModel` in the
    state as "ema" is updated from its "model" after each update. If the weights become NaN or
    infinite, the run stops.

    An optimizer that needs a closure, such as LBFGS, gets one. A schedule-free optimizer is in
    eval mode between updates, so that its averaged weights are validated and saved.

    Args:
        run: A run that has been entered. Its microbatches give gradient accumulation.
        loss: A function from a batch to its mean loss, or to a dict of means with one named "loss".
        validation: A plan, whose values are logged as "val_loss" and so on. For several, a dict
            of prefix: (plan, interval).
        validate: How often to evaluate a single validation plan.
        score: The function to evaluate on it, as by `run.evaluate`. By default, `loss`.
        weigh: How much a validation batch counts, such as its tokens. By default, as in the run.
        clip_norm, clip_value: Gradient clipping, by the total norm or by each value.
        schedule: How often to step the scheduler. By default, after every step or, if it takes a
            metric, only when that is logged.
        monitor: The metric for ReduceLROnPlateau, or for a scheduler that wraps one.
        precision: Mixed precision. "fp16" needs a `torch.amp.GradScaler` in the state, as "scaler".
        compile: Whether to run `loss` and `score` through `torch.compile`.
        rules: Stop rules, checked after every step.
        callback: Called as `callback(run, step, stats)` after every step. It may steer the run.

    >>> x = torch.linspace(-1, 1, 64).unsqueeze(1)
    >>> model = torch.nn.Linear(1, 1)
    >>> state = dict(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.3))
    >>> with Run(None, Plan((x, 3 * x), batch_size=8, epochs=9), state) as run:
    ...     fit(run, lambda batch: torch.nn.functional.mse_loss(model(batch[0]), batch[1]))
    >>> round(model.weight.item(), 2)
    3.0
    """
    _check_arguments(**locals())
    validations = {"val": (validation, validate)} if isinstance(validation, Plan) else validation
    validations = validations or {}
    device = run.state["optimizer"].param_groups[0]["params"][0].device
    forward = _prepared(loss, device, precision, compile)
    judge = _prepared(score, device, precision, compile) if score else forward
    scaler = run.state.get("scaler") or torch.amp.GradScaler(enabled=False)
    first = run.state.get("scheduler")
    stretched, step_with_metric = _stretched(first, schedule or "step"), cache(_step_with_metric)

    def backward(step: Step, optimizer: Any) -> Stats:
        """Compute and clip the step's gradient."""
        optimizer.zero_grad()
        parts = defaultdict(list)
        for batch, weight in step.microbatches:
            values = forward(batch)
            scaler.scale(values["loss"] * weight).backward()
            for name, value in values.items():
                parts[name].append((value, weight / step.weight if step.weight else 1.0))
        stats = {name: _combined(pairs) for name, pairs in parts.items()}
        return stats | _clip(optimizer, scaler, clip_norm, clip_value)

    for step in run:
        optimizer, ema = run.state["optimizer"], run.state.get("ema")
        scheduler: Any = run.state.get("scheduler")
        scheduler = stretched if scheduler is first else scheduler
        stats: Stats = run.rates()
        if len(step.microbatches):  # a batch of weight 0 has no gradient
            with _train_mode(optimizer):
                stats = _update(step, optimizer, scaler, backward, device) | stats
        is_updated = "loss" in stats and not (scaler.is_enabled() and stats["skipped"])
        if is_updated and isinstance(ema, AveragedModel):
            ema.update_parameters(run.state["model"])
        is_local = monitor in stats  # a validation's values are the same on every rank

        for prefix, (plan, interval) in validations.items():
            if step.due(interval):
                scores = run.evaluate(judge, plan, epoch=step.epoch % plan.epochs, weigh=weigh)
                stats |= {f"{prefix}_{name}": value for name, value in scores.items()}

        # The schedule follows the steps, so torch need not warn of one that made no update.
        with nullcontext() if is_updated else warnings.catch_warnings(action="ignore"):
            if not (step_with := step_with_metric(scheduler)):
                if scheduler is not None and step.due(schedule or "step"):
                    scheduler.step()
            elif monitor in stats:
                step_with(_over_ranks(stats[monitor], step, device) if is_local else stats[monitor])
            elif "loss" in stats and all(step.due(due) for _, due in validations.values()):
                raise ValueError(f"monitor is {monitor!r}, but there are only {list(stats)}")
            elif schedule and step.due(schedule) and not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()  # a warm-up that counts steps

        run.log(**stats)
        if callback is not None:
            callback(run, step, stats)
        if rules:
            run.check(*rules)
        if run.not_finite_since is not None:
            run.stop(f"the weights are not finite since step {run.not_finite_since}")


def _update(
    step: Step,
    optimizer: Any,
    scaler: Any,
    backward: Callable[[Step, Any], Stats],
    device: torch.device,
) -> Stats:
    """Step the optimizer. Return this rank's values, from before the update."""
    if not _needs_closure(optimizer):
        stats, scale = backward(step, optimizer), scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        return stats | ({"skipped": int(scaler.get_scale() < scale)} if scaler.is_enabled() else {})

    if scaler.is_enabled():
        raise ValueError('an optimizer that needs a closure cannot use a GradScaler; use "bf16"')
    passes = []

    def closure() -> torch.Tensor:
        passes.append(backward(step, optimizer))
        return torch.tensor(_over_ranks(passes[-1]["loss"], step, device), dtype=torch.float64)

    optimizer.step(closure)
    return passes[0]


def _needs_closure(optimizer: Any) -> bool:
    inner = getattr(optimizer, "optimizer", optimizer)  # of Accelerate's or Fabric's wrapper
    closure = _signature(type(inner).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _clip(optimizer: Any, scaler: Any, norm: float | None, value: float | None) -> Stats:
    stats: Stats = {}
    if norm is not None or value is not None:
        scaler.unscale_(optimizer)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if norm is not None:
            stats["grad_norm"] = clip_grad_norm_(parameters, norm)
        if value is not None:
            clip_grad_value_(parameters, value)
    return stats


def _combined(pairs: list[tuple[Any, float]]) -> Any:
    """One value from those of the microbatches, each with its share of this rank's batch."""
    counted = [value for value, share in pairs if share]
    if isinstance(counted[0], Sum):
        return Sum(sum(each.value for each in counted))
    if isinstance(counted[0], Mean):
        weights = torch.stack([torch.as_tensor(each.weight) for each in counted])
        values = torch.stack([torch.as_tensor(each.value) for each in counted], -1).detach()
        weights = weights.to(values.device)
        return Mean((values * weights).where(weights > 0, 0).sum(-1) / weights.sum(), weights.sum())
    return sum(torch.as_tensor(value).detach() * share for value, share in pairs if share)


def _over_ranks(value: Any, step: Step, device: torch.device) -> float:
    """A rank's value as the global batch's, or line searches and schedulers would part ways."""
    number = float(value.value if isinstance(value, Sum | Mean) else value)
    if not dist.is_initialized():
        return number
    weight = float(value.weight if isinstance(value, Mean) else step.weight)
    own = [number, 0] if isinstance(value, Sum) else [number * weight if weight else 0, weight]
    sums = torch.tensor(own, dtype=torch.float64, device=device)  # NCCL takes nothing from the CPU
    dist.all_reduce(sums)
    return float(sums[0] if isinstance(value, Sum) else sums[0] / sums[1])


@contextmanager
def _train_mode(optimizer: Any) -> Iterator[None]:
    """A schedule-free optimizer swaps the model's weights with its mode.

    That rounds them. So it is done at every step, or validating and saving would change the result.
    """
    has_modes = hasattr(optimizer, "train") and hasattr(optimizer, "eval")
    if has_modes:
        optimizer.train()
    yield
    if has_modes:
        optimizer.eval()


def _prepared(
    loss: Loss, device: torch.device, precision: Any, compile: bool
) -> Callable[[Any], Stats]:
    """`loss` under autocast and torch.compile, and always giving a dict."""
    if compile:
        # With dynamic shapes the kernels depend on which shapes came first, so a resumed run
        # would round differently. Each shape gets its own instead.
        loss = torch.compiler.config.patch(recompile_limit=_MOST_SHAPES)(  # type: ignore[attr-defined]
            torch.compile(loss, dynamic=False)
        )

    def forward(batch: Any) -> Stats:
        if batch is None:
            raise ValueError(
                "collate gave None; to skip such batches, give the Run weigh=, "
                "a function that counts the samples left in a batch"
            )
        with torch.autocast(device.type, _DTYPES[precision], enabled=precision is not None):
            values = loss(batch)
        return dict(values) if isinstance(values, Mapping) else {"loss": values}

    return forward


def _stretched(scheduler: Any, schedule: Interval | str) -> Any:
    """So that the schedule ends with the run, even if the plan changes."""
    in_time = str(Interval.parse(schedule)).partition(",")[0].endswith("seconds")
    if scheduler is None or in_time or isinstance(scheduler, Stretched):
        return scheduler
    return scheduler if _step_with_metric(scheduler) else Stretched(scheduler, schedule)


def _step_with_metric(scheduler: Any) -> Callable[[float], object] | None:
    """For ReduceLROnPlateau, or a scheduler that holds one: its `step`, as a function of that."""
    if not _holds_plateau(scheduler):
        return None
    names = [name for name in _signature(type(scheduler).step).parameters if "metric" in name]
    return (lambda value: scheduler.step(**{names[0]: value})) if names else scheduler.step


def _holds_plateau(value: Any, depth: int = 2) -> bool:
    if isinstance(value, ReduceLROnPlateau):
        return True
    held = getattr(value, "__dict__", {}).values() if depth else ()
    return any(_holds_plateau(each, depth - 1) for each in held if hasattr(each, "step"))


def _check_arguments(run: Run, **given: Any) -> None:
    """Refuse them by name, before any training."""

    def require(name: str, value: Any, is_right: bool, wanted: str) -> None:
        if not is_right:
            if isinstance(value, str | Real | None):
                raise ValueError(f"{name} is {value!r}; it must be {wanted}")
            raise TypeError(f"{name} is a {type(value).__name__}; it must be {wanted}")

    require("run", run, isinstance(run, Run), "a Run")
    needed = {"optimizer": True, "model": isinstance(run.state.get("ema"), AveragedModel)}
    for name in (name for name in needed if needed[name] and name not in run.state):
        raise ValueError(f"fit needs the {name!r} in the state, which has {list(run.state)}")
    if given["precision"] == "fp16" and "scaler" not in run.state:
        raise ValueError('fp16 needs state["scaler"] = torch.amp.GradScaler(device), to save it')

    def is_limit(value: Any) -> bool:
        return isinstance(value, Real | torch.Tensor) and value is not True and float(value) > 0

    kinds: dict[str, tuple[Callable[[Any], bool], str]] = {
        **dict.fromkeys(["loss", "score", "weigh", "callback"], (callable, "a function")),
        **dict.fromkeys(["clip_norm", "clip_value"], (is_limit, "a number above 0")),
        "validation": (lambda v: isinstance(v, Plan | Mapping), "a Plan, or a dict"),
        "monitor": (lambda v: isinstance(v, str), "a metric's name"),
        "precision": (lambda v: v in ("bf16", "fp16"), '"bf16", "fp16" or None'),
        "compile": (lambda v: v in (True, False), "True or False"),
        "rules": (lambda v: isinstance(v, Sequence), 'a list, as [KeepBest("val_loss")]'),
    }
    for name, (is_right, wanted) in kinds.items():
        if given[name] is not None or name in ("loss", "monitor"):
            require(name, given[name], is_right(given[name]), wanted)

    intervals = {"validate": given["validate"], "schedule": given["schedule"] or "step"}
    several = given["validation"] if isinstance(given["validation"], Mapping) else {}
    for prefix, pair in several.items():
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Plan)
        require(f"validation[{prefix!r}]", pair, is_pair, "a pair (plan, interval)")
        intervals[f"validation[{prefix!r}]"] = pair[1]
    for name, interval in intervals.items():
        try:
            Interval.parse(interval)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
