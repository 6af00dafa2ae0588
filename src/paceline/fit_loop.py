"""A ready-made loop. It uses only the public surface, so copy it when you need another."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.lr_scheduler import ReduceLROnPlateau

from paceline.data.plan import Plan
from paceline.run.rules import Rule
from paceline.run.run import Run
from paceline.run.step import Step
from paceline.timeline.intervals import Interval

Loss = Callable[[Any], torch.Tensor | Mapping[str, Any]]
Stats = dict[str, Any]

_MOST_SHAPES = 32
_DTYPES = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}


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
    _check(run.state, precision, clip_norm, clip_value)
    if isinstance(validation, Plan):
        validation = {"val": (validation, validate)}
    forward = _prepared(run, loss, precision, compile)
    judge = _prepared(run, score, precision, compile) if score else forward
    scaler = run.state.get("scaler") or torch.amp.GradScaler(enabled=False)

    for step in run:
        optimizer, scheduler = run.state["optimizer"], run.state.get("scheduler")
        stats: Stats = {}
        optimizer.zero_grad()
        for batch, weight in step.microbatches:
            values = forward(batch)
            scaler.scale(values["loss"] * weight).backward()
            share = weight / step.weight if step.weight else 1.0
            for name, value in values.items():
                stats[name] = stats.get(name, 0) + torch.as_tensor(value).detach() * share

        stats |= run.rates()
        if len(step.microbatches):  # a step with nothing to weigh has no gradient
            stats |= _update(optimizer, scaler, clip_norm, clip_value)

        for prefix, (plan, interval) in (validation or {}).items():
            if step.due(interval):
                epoch = step.epoch % plan.epochs
                scores = run.evaluate(judge, plan, epoch=epoch, weigh=weigh)
                stats |= {f"{prefix}_{name}": value for name, value in scores.items()}

        if isinstance(scheduler, ReduceLROnPlateau):
            if monitor in stats:
                scheduler.step(_over_ranks(stats[monitor]))
            elif all(step.due(interval) for _, interval in (validation or {}).values()):
                raise ValueError(f"monitor is {monitor!r}, but there are only {list(stats)}")
        elif scheduler is not None and step.due(schedule):
            # The schedule follows the steps, even those whose update an overflow has skipped.
            scheduler.step()

        run.log(**stats)
        if callback is not None:
            callback(run, step, stats)
        if rules:
            run.check(*rules)


def _update(
    optimizer: Any, scaler: Any, clip_norm: float | None, clip_value: float | None
) -> Stats:
    """Clip the gradients and step the optimizer."""
    stats: Stats = {}
    if clip_norm is not None or clip_value is not None:
        scaler.unscale_(optimizer)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if clip_norm is not None:
            stats["grad_norm"] = clip_grad_norm_(parameters, clip_norm)
        if clip_value is not None:
            clip_grad_value_(parameters, clip_value)
    scale = scaler.get_scale()
    scaler.step(optimizer)
    scaler.update()
    if scaler.is_enabled():
        stats["skipped"] = int(scaler.get_scale() < scale)
        optimizer._opt_called = True  # or the scheduler would warn that it is stepped too early
    return stats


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


def _check(state: Mapping[str, Any], precision: Any, *limits: float | None) -> None:
    if "optimizer" not in state:
        raise ValueError(f'fit needs an "optimizer" in the state, which has {list(state)}')
    if precision not in _DTYPES:
        raise ValueError(f'precision is {precision!r}; it must be "bf16", "fp16" or None')
    if precision == "fp16" and "scaler" not in state:
        raise ValueError(
            'fp16 needs state["scaler"] = torch.amp.GradScaler(device), to save it too'
        )
    for name, limit in zip(("clip_norm", "clip_value"), limits, strict=True):
        if limit is not None and not limit > 0:
            raise ValueError(f"{name} is {limit}; it must be above 0")
