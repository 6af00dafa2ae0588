"""The trainer's loop, over the steps of a run."""

import math
import os
from contextlib import nullcontext, suppress
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from paceline.checkpoint.loading import load
from paceline.checkpoint.trainable import Trainable
from paceline.data.plan.plan import Plan, feed_of
from paceline.integrations.transformers import arguments, private
from paceline.integrations.transformers.batches import Parts, microbatches, plan_for, share_of_epoch
from paceline.run.run import Run
from paceline.run.schedules import Stretched
from paceline.run.step import Step
from paceline.store.folder import PathLike
from paceline.store.scratch import Instructions
from paceline.timeline.keys import key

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
    private.train_with(trainer, lambda: runs.append(_train(trainer, path, plan, run_options)))
    return runs[0]


def _train(trainer: Any, path: PathLike | None, plan: Plan | None, options: dict[str, Any]) -> Run:
    if plan is None:
        plan = plan_for(trainer)
        torch.manual_seed(plan.seed)  # or the run would advise giving the plan torch's seed
    args, is_counted = trainer.args, feed_of(plan).timeline.exact
    if (rerun := Instructions.from_environment()) is not None:
        _move_outputs(trainer, rerun.runs)
    options = arguments.run_options(args, plan.total_steps) | options
    progress = private.Progress(trainer, plan.total_steps, plan.loader())
    state = _state(trainer, progress, options.pop("state", {}))
    if path is not None and Path(path).resolve() in Path(args.output_dir).resolve().parents:
        with suppress(OSError):
            os.rmdir(args.output_dir)  # just made by the trainer; a new run needs an empty folder
    with Run(path, plan, state, **options) as run:
        if args.should_save:
            os.makedirs(args.output_dir, exist_ok=True)
        progress.start()
        trainer.model_wrapped.zero_grad()
        _follow_plan(trainer, run.plan)
        _tell(trainer, "on_train_begin")
        if args.eval_on_start and run.next_step == 0:
            progress.evaluate_at_start()
        if run.status == "running" and trainer.state.epoch % 1:
            _tell(trainer, "on_epoch_begin")  # as the trainer does, but with no step's random draws
        for step in run:
            if args.seed != plan.seed:  # then dropout follows both
                set_seed(key(torch.initial_seed(), "trainer", args.seed) % 2**32)
            logged = len(trainer.state.log_history)
            _follow_plan(trainer, run.plan)
            if step.starts_epoch:
                _tell(trainer, "on_epoch_begin")
            _tell(trainer, "on_step_begin")
            parts = microbatches(step, run.plan, args, options["microbatch_size"])
            loss = _backward(trainer, progress, parts)
            norm, rates = _update(trainer, run)
            run.log(loss=loss, grad_norm=norm, **rates)

            share = (step.index_in_epoch + 1) / run.plan.total_steps
            share = share_of_epoch(step, run.plan, args) if is_counted else share
            trainer.state.global_step, trainer.state.epoch = step.index + 1, step.epoch + share
            _finish_step(trainer, progress, run, step, norm, next(iter(rates.values()), None))
            for logs in map(private.repeatable, trainer.state.log_history[logged:]):
                run.log(**{k: v for k, v in logs.items() if k not in _OWN and isinstance(v, Real)})

    if args.load_best_model_at_end:
        _bring_back_best(trainer, run)
    samples = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    steps = run.plan.total_steps
    progress.finish(run.plan.samples_before_step(steps) if is_counted else samples * steps)
    return run


def _state(trainer: Any, progress: private.Progress, extra: dict[str, Any]) -> dict[str, Any]:
    model, scheduler = trainer.model_wrapped, trainer.lr_scheduler
    state = {
        "model": Trainable(model) if hasattr(trainer.model, "peft_config") else model,
        "optimizer": trainer.optimizer,
        "scheduler": scheduler if private.follows_metric(scheduler) else Stretched(scheduler),
        "scaler": trainer.accelerator.scaler,
        "ref_model": trainer.ref_model if getattr(trainer.args, "sync_ref_model", False) else None,
        "trainer": progress,
    }
    state = {name: value for name, value in state.items() if value is not None}
    if taken := sorted(extra.keys() & state.keys()):
        raise ValueError(f"state has {taken[0]!r}, which the run saves already; leave it out")
    return state | extra


def _move_outputs(trainer: Any, scratch: str) -> None:
    """`verify` and `debug` leave the trainer's checkpoints, its trackers and the Hub alone."""
    args = trainer.args
    args.output_dir, args.push_to_hub = os.path.join(scratch, "trainer-output"), False
    for callback in list(trainer.callback_handler.callbacks):
        kinds = type(callback).__mro__
        if any(kind.__module__.startswith("transformers.integrations") for kind in kinds):
            trainer.remove_callback(callback)


def _bring_back_best(trainer: Any, run: Run) -> None:
    """Write the trainer's best checkpoint again if it is gone, as after a move to another node."""
    best = trainer.state.best_model_checkpoint
    if best and trainer.args.should_save and run.path and not os.path.isdir(best):
        try:
            load(run.path, {"model": run.state["model"]}, int(best.rpartition("-")[2]))
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"load_best_model_at_end needs {best}, which is gone, and {error}; copy it there, "
                "or turn load_best_model_at_end off to get the last weights"
            ) from None
        trainer.save_model(best)
    trainer.accelerator.wait_for_everyone()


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


def _backward(trainer: Any, progress: private.Progress, parts: Parts) -> Any:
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


def _update(trainer: Any, run: Run) -> tuple[torch.Tensor, dict[str, float]]:
    """Apply the gradient. Give its norm, and the learning rates that were used."""
    model, most = trainer.model_wrapped, trainer.args.max_grad_norm
    norm = trainer.accelerator.clip_grad_norm_(model.parameters(), most if most > 0 else math.inf)
    _tell(trainer, "on_pre_optimizer_step")
    rates, scheduler = run.rates(), run.state["scheduler"]
    trainer.optimizer.step()
    _tell(trainer, "on_optimizer_step")
    if isinstance(scheduler, Stretched) and not trainer.accelerator.optimizer_step_was_skipped:
        scheduler.step()  # the trainer steps the other kind after an evaluation
    model.zero_grad()
    return norm, rates


def _finish_step(
    trainer: Any, progress: private.Progress, run: Run, step: Step, norm: Any, rate: float | None
) -> None:
    """Log, evaluate, save and stop, as the callbacks ask."""
    best = trainer.state.best_model_checkpoint
    _tell(trainer, "on_step_end")
    progress.log_evaluate_and_save(step.epoch, norm, rate)
    control = trainer.control
    if control.should_epoch_stop and not (step.ends_epoch or control.should_training_stop):
        raise ValueError("should_epoch_stop cannot be used in a run: the plan fixes each epoch")
    if step.ends_epoch or control.should_training_stop:
        _tell(trainer, "on_epoch_end")
        progress.log_evaluate_and_save(step.epoch, norm, rate)
    if run.path and trainer.state.best_model_checkpoint != best:
        run.snapshot("best")
    if trainer.control.should_training_stop and not step.ends_plan:
        run.stop("a callback of the trainer's")
    trainer.control.should_training_stop = False  # a command may yet lengthen the plan
