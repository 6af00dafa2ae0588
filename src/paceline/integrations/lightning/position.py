"""Where training stands in a plan, and how Lightning's loops are put there.

Lightning infers its place from dozens of counters, and what it infers depends on the hook that
saved them: it can skip a validation, or take a stop for an epoch's end. So the counters are
set from a position of our own. All that touches the loops' private names is in this file.
"""

from dataclasses import dataclass
from typing import Any

import lightning
from lightning.pytorch import Trainer


@dataclass(frozen=True)
class Position:
    """The last optimizer update. Gradients gathered since then are in no checkpoint."""

    epoch: int = 0
    step: int = 0  # how many of the epoch's steps are finished
    ends_epoch: bool = False  # whether only the epoch's validation and hooks remain
    validated: bool = False  # whether validation has run since
    ends_plan: bool = False  # whether nothing remains
    closing: bool = False  # whether the last epoch's end is still being dealt with
    batches: int = 0  # of all epochs
    updates: int = 0  # of all epochs


def seek(trainer: Trainer, position: Position) -> None:
    """Make `position` the place from which the trainer goes on."""
    if trainer.global_step and not position.batches:
        raise ValueError(
            f"the trainer is at step {trainer.global_step}, but did not get there under this "
            "PlanDataModule, so its place in the plan is unknown; use a new Trainer, and take "
            "only the weights from a checkpoint with load_from_checkpoint"
        )
    fit, within = trainer.fit_loop, position.step > 0
    steps, validation = fit.epoch_loop, fit.epoch_loop.val_loop
    for counter in (fit.epoch_progress.total, fit.epoch_progress.current):
        _set(counter, finished=position.epoch, begun=within)
    _set(steps.batch_progress.total, finished=position.batches)
    _set(steps.batch_progress.current, finished=position.step)
    steps.batch_progress.is_last_batch = position.ends_epoch
    # If a validation is due at this step, Lightning runs it only when it seems to be half done.
    _set(validation.batch_progress.total, finished=0, begun=within and not position.validated)
    _set(validation.batch_progress.current, finished=0)
    validation._combined_loader = None  # it may be that of another epoch
    for loop in (fit, steps, validation):
        loop._restarting = within


def check_place(trainer: Trainer, batch_idx: int, position: Position) -> None:
    """Refuse a Lightning on which `seek` has not worked, at the first batch after it."""
    place = trainer.current_epoch, batch_idx, trainer.fit_loop.total_batch_idx
    if place != (position.epoch, position.step, position.batches):
        raise RuntimeError(
            f"the plan goes on with batch {position.step} of epoch {position.epoch}, but Lightning "
            f"{lightning.__version__} has counted it as batch {batch_idx} of epoch "
            f"{trainer.current_epoch}, and number {place[2]} of all; PlanDataModule sets the "
            "counters of trainer.fit_loop, so let nothing else change them, and use Lightning 2.6"
        )


def align_loggers(trainer: Trainer, position: Position) -> None:
    """Set the step that loggers are given, once the trainer has its data."""
    steps, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    # Where a validation is due, Lightning goes through the end of the last step again.
    again = steps.restarting and fetcher is not None and steps._should_check_val_fx(fetcher)
    steps._batches_that_stepped = position.updates - again


def drop_batches(trainer: Trainer) -> None:
    """Have the trainer ask for its training data again."""
    trainer.fit_loop._combined_loader = None


def needs_batches(trainer: Trainer) -> bool:
    """Whether it is time for the trainer to ask for its training data."""
    return trainer.fit_loop._combined_loader is None or trainer.fit_loop._should_reload_train_dl


def is_accumulating(trainer: Trainer) -> bool:
    """Whether the gradient of the batch in hand still waits for its update."""
    return trainer.fit_loop._should_accumulate()


def newest_metrics(trainer: Trainer) -> dict[str, Any]:
    """`trainer.callback_metrics` itself. That property may wait for the other ranks."""
    return trainer._logger_connector._callback_metrics


def _set(counter: Any, *, finished: int, begun: bool = False) -> None:
    counter.ready = counter.started = finished + begun
    counter.processed = counter.completed = finished
