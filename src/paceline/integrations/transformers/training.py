"""The trainer's loop, over the steps of a run."""

import math
import os
from contextlib import nullcontext, suppress
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

from paceline.checkpoint.trainable import Trainable
from paceline.data.plan.plan import Plan, feed_of
from paceline.integrations.transformers import arguments, private
from paceline.integrations.transformers.batches import microbatches, plan_for
from paceline.run.run import Run
from paceline.run.schedules import Stretched
from paceline.run.step import Step
from paceline.store.folder import PathLike

# In the trainer's log. The run has their values at every step, and not means over several.
_OWN = {"loss", "grad_norm", "learning_rate", "epoch", "step"}


def train(trainer: Any, path: PathLike | None, plan: Plan | None = None, **run_options: Any) -> Run:
    """`trainer.train()` as a run, which resumes exactly and can be steered and debugged.

    The trainer keeps its loss, optimizer, schedule, precision, evaluation, callbacks, logs and
    checkpoints. An argument that a run cannot honour is refused before the first step.

    Args:
        trainer: A `transformers.Trainer`, or one of TRL's that trains on fixed data, such as
            `SFTTrainer` or `DPOTrainer`.
        path: The run's folder.
        plan: Which samples every step holds. By default it is made from the trainer's dataset,
            collator and arguments. A plan of your own takes the place of all those, and is split
            into microbatches of `per_device_train_batch_size`.
        run_options: Those of `Run`. `state` adds entries to the trainer's own.

    Returns:
        The run, which has ended.

    >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    >>> from paceline.integrations.transformers import train
    >>> model = GPT2LMHeadModel(GPT2Config(n_embd=4, n_layer=1, n_head=1))
    >>> rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 16
    >>> trainer = Trainer(model, TrainingArguments("out", use_cpu=True), train_dataset=rows)
    >>> train(trainer, "runs/trainer").status, trainer.state.global_step  # doctest: +ELLIPSIS
    {...}
    ('finished', 6)
    """
    arguments.check(trainer, has_plan=plan is not None)
    if run_options.keys() & {"weigh", "data_group"}:
        raise TypeError("weigh and data_group cannot be given: the trainer scales its own loss")
    if plan is not None:
        feed_of(plan)
    runs: list[Run] = []
    private.train_with(
        trainer, lambda: runs.append(_train(trainer, path, plan or plan_for(trainer), run_options))
    )
    return runs[0]


def _train(trainer: Any, path: PathLike | None, plan: Plan, options: dict[str, Any]) -> Run:
    args = trainer.args
    options = arguments.run_options(args, plan.total_steps) | options
    progress = private.Progress(trainer, plan.total_steps, plan.loader())
    state = _state(trainer, options.pop("state", {})) | {"trainer": progress}
    run = Run(path, plan, state, **options)
    if run.path is not None and run.path.resolve() != (path and Path(path).expanduser().resolve()):
        _leave_no_trace(trainer, run.path)
    with run:
        progress.start()
        trainer.model_wrapped.zero_grad()
        _follow_plan(trainer, run.plan)
        _tell(trainer, "on_train_begin")
        is_resumed = run.next_step > 0
        for step in run:
            logged = len(trainer.state.log_history)
            trainer.control.should_training_stop = False  # the plan may have grown since
            _follow_plan(trainer, run.plan)
            if step.index == 0 and args.eval_on_start:
                progress.evaluate_at_start()
            if step.starts_epoch or is_resumed:
                _tell(trainer, "on_epoch_begin")
            is_resumed = False

            _tell(trainer, "on_step_begin")
            parts = microbatches(step, run.plan, args, options["microbatch_size"] or 2**31)
            loss = _backward(trainer, progress, parts)
            rates = run.rates()
            grad_norm = _update(trainer, state["scheduler"])
            run.log(loss=loss, grad_norm=grad_norm, **rates)
            _finish_step(trainer, progress, run, step, grad_norm, next(iter(rates.values()), None))
            for logs in map(private.repeatable, trainer.state.log_history[logged:]):
                run.log(**{k: v for k, v in logs.items() if k not in _OWN and isinstance(v, Real)})

    best = trainer.state.best_model_checkpoint
    if args.load_best_model_at_end and best and args.should_save and not os.path.isdir(best):
        raise FileNotFoundError(
            f"load_best_model_at_end needs {best}, which is gone; copy it there. After a rewind, "
            "save_total_limit may have deleted it. The last weights are in the run's checkpoint"
        )
    samples = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    samples *= run.plan.total_steps
    with suppress(ValueError):  # a stream's length may be unknown
        samples = run.plan.samples_before_step(run.plan.total_steps)
    progress.finish(samples)
    return run


def _state(trainer: Any, extra: dict[str, Any]) -> dict[str, Any]:
    model, scheduler = trainer.model_wrapped, trainer.lr_scheduler
    follows_metric = isinstance(scheduler, ReduceLROnPlateau | GreedyLR)
    state = {
        "model": Trainable(model) if isinstance(extra.get("model"), Trainable) else model,
        "optimizer": trainer.optimizer,
        "scheduler": scheduler if follows_metric else Stretched(scheduler),
        "scaler": trainer.accelerator.scaler,
        "ref_model": trainer.ref_model if getattr(trainer.args, "sync_ref_model", False) else None,
    }
    state = {name: value for name, value in state.items() if value is not None}
    for name, value in extra.items():
        if name in (*state, "trainer") and not (name == "model" and isinstance(value, Trainable)):
            raise ValueError(f"state has {name!r}, which is the trainer's own; use another name")
    return extra | state


def _leave_no_trace(trainer: Any, scratch: Path) -> None:
    """`verify` or `debug` has moved the run. The trainer's outputs must stay as they are, too."""
    trainer.args.output_dir, trainer.args.push_to_hub = f"{scratch}-trainer", False
    os.makedirs(trainer.args.output_dir, exist_ok=True)
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback).__module__.startswith("transformers.integrations"):  # of report_to
            trainer.remove_callback(callback)


def _tell(trainer: Any, event: str) -> None:
    handler = getattr(trainer.callback_handler, event)
    trainer.control = handler(trainer.args, trainer.state, trainer.control)


def _follow_plan(trainer: Any, plan: Plan) -> None:
    trainer.state.max_steps = plan.total_steps
    with suppress(ValueError):
        trainer.state.num_train_epochs = plan.epochs
    for callback in trainer.callback_handler.callbacks:
        if (bar := getattr(callback, "training_bar", None)) is not None:
            bar.total = plan.total_steps


def _backward(trainer: Any, progress: private.Progress, parts: list[tuple[Any, float]]) -> Any:
    """Accumulate the step's gradient, and give its loss."""
    accelerator, model = trainer.accelerator, trainer.model_wrapped
    given = (batch for batch, _ in parts)
    batches, labels = trainer.get_batch_samples(given, len(parts), trainer.args.device)
    syncs_each = accelerator.gradient_state.plugin_kwargs.get("sync_each_batch")
    total = 0
    for number, (batch, (_, share)) in enumerate(zip(batches, parts, strict=True), 1):
        is_last = accelerator.sync_gradients = number == len(parts)
        trainer.current_gradient_accumulation_steps = 1 / share  # it divides a mean loss by this
        with nullcontext() if is_last or syncs_each else accelerator.no_sync(model):
            loss = trainer.training_step(model, batch, labels)
        progress.count(batch, loss)
        total += loss
        if not is_last:
            _tell(trainer, "on_substep_end")
    return total


def _update(trainer: Any, scheduler: Any) -> torch.Tensor:
    """Apply the gradient, and give its norm."""
    model, most = trainer.model_wrapped, trainer.args.max_grad_norm
    norm = trainer.accelerator.clip_grad_norm_(model.parameters(), most if most > 0 else math.inf)
    _tell(trainer, "on_pre_optimizer_step")
    trainer.optimizer.step()
    _tell(trainer, "on_optimizer_step")
    if isinstance(scheduler, Stretched) and not trainer.accelerator.optimizer_step_was_skipped:
        scheduler.step()  # the trainer steps the other kind after an evaluation
    model.zero_grad()
    return norm  # type: ignore[no-any-return]


def _finish_step(
    trainer: Any, progress: private.Progress, run: Run, step: Step, norm: Any, rate: float | None
) -> None:
    trainer.state.global_step = step.index + 1
    trainer.state.epoch = step.epoch + _share_of_epoch(run.plan, step)
    _tell(trainer, "on_step_end")
    progress.log_evaluate_and_save(step.epoch, norm, rate)
    control = trainer.control
    if control.should_epoch_stop and not (step.ends_epoch or control.should_training_stop):
        raise ValueError("should_epoch_stop cannot be used in a run: the plan fixes each epoch")
    if step.ends_epoch or control.should_training_stop:
        _tell(trainer, "on_epoch_end")
        progress.log_evaluate_and_save(step.epoch, norm, rate)
    if trainer.control.should_training_stop and not step.ends_plan:
        run.stop("a callback of the trainer's")


def _share_of_epoch(plan: Plan, step: Step) -> float:
    """How much of its epoch is done after this step, even if the plan ends within that epoch."""
    timeline = feed_of(plan).timeline
    segment, first = timeline.segment_at(step.index), step.index - step.index_in_epoch
    if step.ends_epoch and segment.ends_epoch:
        return 1.0
    if segment.shape.size is None:  # a stream of unknown length
        return (step.index_in_epoch + 1) / plan.total_steps
    return (timeline.samples_before(step.index + 1) - timeline.samples_before(first)) / segment.size
