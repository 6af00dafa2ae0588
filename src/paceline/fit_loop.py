"""A ready-made loop. It uses only the public surface, so copy it when you need another."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Literal

import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.lr_scheduler import ReduceLROnPlateau

from paceline.data.plan.plan import Plan
from paceline.run.fit_arguments import check_fit
from paceline.run.reporting.log import Sum
from paceline.run.rules import Rule
from paceline.run.run import Run
from paceline.run.schedules import Stretched
from paceline.run.step import Step
from paceline.timeline.intervals import Interval

Loss = Callable[[Any], torch.Tensor | Mapping[str, Any]]
Stats = dict[str, Any]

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
    schedule: Interval | str = "step",
    monitor: str = "val_loss",
    precision: Literal["bf16", "fp16"] | None = None,
    compile: bool = False,
    rules: Sequence[Rule] = (),
    callback: Callable[[Run, Step, Stats], object] | None = None,
) -> None:
    """Train the state's "optimizer", and step its "scheduler" if it has one, to the run's end.

    The schedule follows a change of the plan, as under `Stretched`.
    An optimizer that needs a closure, such as LBFGS, gets one. A schedule-free optimizer is in
    eval mode between updates, so that its averaged weights are validated and saved.

    Args:
        run: A run that has been entered. Its microbatches give gradient accumulation.
        loss: A function from a batch to its mean loss, or to a dict of means with one named "loss".
        validation: A plan, whose values are logged as "val_loss" and so on. For several, a dict
            of prefix: (plan, interval).
        validate: How often to evaluate a single validation plan.
        score: The function to evaluate on it. By default, `loss`.
        weigh: How much a validation batch counts, such as its tokens. By default, its samples.
        clip_norm, clip_value: Gradient clipping, by the total norm or by each value.
        schedule: How often to step the scheduler.
        monitor: For ReduceLROnPlateau: the metric to step it with, whenever that is logged.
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
    check_fit(**locals())
    validations = {"val": (validation, validate)} if isinstance(validation, Plan) else validation
    validations = validations or {}
    forward = _prepared(run, loss, precision, compile)
    judge = _prepared(run, score, precision, compile) if score else forward
    scaler = run.state.get("scaler") or torch.amp.GradScaler(enabled=False)
    clip = partial(_clip, clip_norm, clip_value)

    def backward(step: Step, optimizer: Any) -> Stats:
        """Compute the step's gradient. Return this rank's means."""
        means: Stats = {}
        optimizer.zero_grad()
        for batch, weight in step.microbatches:
            values = forward(batch)
            scaler.scale(values["loss"] * weight).backward()
            share = weight / step.weight if step.weight else 1.0
            for name, value in values.items():
                if isinstance(value, Sum):
                    means[name] = Sum(means.get(name, Sum(0)).value + value.value * bool(weight))
                else:
                    means[name] = means.get(name, 0) + torch.as_tensor(value).detach() * share
        return means

    first = run.state.get("scheduler")
    stretched = _stretched(first, schedule)
    # A check makes the ranks wait for each other, so a rule on validation is checked only then.
    prefixes = () if callback else tuple(f"{prefix}_" for prefix in validations)
    step_rules = [r for r in rules or () if not getattr(r, "metric", "").startswith(prefixes)]
    for step in run:
        optimizer = run.state["optimizer"]
        scheduler: Any = run.state.get("scheduler")
        stats: Stats = run.rates()
        with _train_mode(optimizer):
            if not len(step.microbatches):  # a weightless batch has no gradient
                optimizer._opt_called = True  # or the scheduler would warn that it comes too early
            elif _needs_closure(optimizer):
                stats = _update_by_closure(step, optimizer, scaler, backward, clip) | stats
            else:
                stats = backward(step, optimizer) | stats
                stats |= _update(optimizer, scaler, clip)

        for prefix, (plan, interval) in validations.items():
            if step.due(interval):
                epoch = step.epoch % plan.epochs
                scores = run.evaluate(judge, plan, epoch=epoch, weigh=weigh)
                stats |= {f"{prefix}_{name}": value for name, value in scores.items()}

        if isinstance(getattr(scheduler, "scheduler", scheduler), ReduceLROnPlateau):
            if monitor in stats:
                scheduler.step(_over_ranks(stats[monitor]))
            elif "loss" in stats and all(step.due(due) for _, due in validations.values()):
                raise ValueError(f"monitor is {monitor!r}, but there are only {list(stats)}")
        elif scheduler is not None and step.due(schedule):
            # The schedule follows the steps, even those whose update an overflow has skipped.
            (stretched if scheduler is first else scheduler).step()

        run.log(**stats)
        if callback is not None:
            callback(run, step, stats)
        if rules:
            checks_all = step.ends_epoch or any(name.startswith(prefixes) for name in stats)
            run.check(*(rules if checks_all else step_rules))


def _stretched(scheduler: Any, schedule: Interval | str) -> Any:
    """So that the schedule ends with the run, even if the plan changes."""
    in_time = str(Interval.parse(schedule)).partition(",")[0].endswith("seconds")
    as_it_is = scheduler is None or in_time or isinstance(scheduler, Stretched)
    return scheduler if as_it_is else Stretched(scheduler, schedule)


def _update(optimizer: Any, scaler: Any, clip: Callable[[Any, Any], Stats]) -> Stats:
    """Clip the gradients and step the optimizer."""
    stats = clip(optimizer, scaler)
    scale = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    if scaler.is_enabled():
        stats["skipped"] = int(scaler.get_scale() < scale)
        optimizer._opt_called = True  # or the scheduler would warn that it is stepped too early
    return stats


def _clip(norm: float | None, value: float | None, optimizer: Any, scaler: Any) -> Stats:
    stats: Stats = {}
    if norm is not None or value is not None:
        scaler.unscale_(optimizer)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if norm is not None:
            stats["grad_norm"] = clip_grad_norm_(parameters, norm)
        if value is not None:
            clip_grad_value_(parameters, value)
    return stats


def _needs_closure(optimizer: Any) -> bool:
    inner = getattr(optimizer, "optimizer", optimizer)  # of Accelerate's or Fabric's wrapper
    closure = _signature(type(inner).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _update_by_closure(
    step: Step,
    optimizer: Any,
    scaler: Any,
    backward: Callable[[Step, Any], Stats],
    clip: Callable[[Any, Any], Stats],
) -> Stats:
    """Let the optimizer ask for the gradient as often as it likes. Return the first values."""
    if scaler.is_enabled():
        raise ValueError('an optimizer that needs a closure cannot use a GradScaler; use "bf16"')
    passes = []

    def closure() -> torch.Tensor:
        passes.append(backward(step, optimizer) | clip(optimizer, scaler))
        # A line search must see the global batch's loss, or the ranks would part ways.
        return torch.tensor(_over_ranks(passes[-1]["loss"] * step.weight), dtype=torch.float64)

    optimizer.step(closure)
    return passes[0]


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


def _prepared(run: Run, loss: Loss, precision: Any, compile: bool) -> Callable[[Any], Stats]:
    """`loss` under autocast and torch.compile, and always giving a dict."""
    device = run.state["optimizer"].param_groups[0]["params"][0].device
    function = loss
    if compile:
        # With dynamic shapes the kernels depend on which shapes came first, so a resumed run
        # would round differently. Each shape gets its own instead.
        function = torch.compiler.config.patch(recompile_limit=_MOST_SHAPES)(  # type: ignore[attr-defined]
            torch.compile(loss, dynamic=False)
        )

    def forward(batch: Any) -> Stats:
        if batch is None:
            raise ValueError(
                "collate gave None; to skip such batches, give the Run and fit weigh=, "
                "a function that counts the samples left in a batch"
            )
        with torch.autocast(device.type, _DTYPES[precision], enabled=precision is not None):
            values = function(batch)
        return dict(values) if isinstance(values, Mapping) else {"loss": values}

    return forward


def _over_ranks(value: Any) -> float:
    """A training loss differs by rank, and the ranks' schedulers must not part ways."""
    if not (torch.is_tensor(value) and torch.distributed.is_initialized()):
        return float(value)
    total = value.clone()
    torch.distributed.all_reduce(total)
    return float(total) / torch.distributed.get_world_size()
