"""All that is used of the private names of `Trainer`, and of TRL's trainers."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import Trainer
from transformers.optimization import GreedyLR
from transformers.trainer_callback import ExportableState

METHODS = (
    "_inner_training_loop",
    "_init_training_state",
    "_prepare_for_training",
    "_get_train_sampler",
    "_track_num_input_tokens",
    "_evaluate",
    "_maybe_log_save_evaluate",
    "_finalize_training",
)
# The run's loop stands in for these, so it would not call a subclass's own.
REPLACED = ("_inner_training_loop", "_run_epoch", "_clip_grad_norm", "_get_grad_norm")
# What the trainer adds up between two logs. The last is TRL's.
TOTALS = ("_total_loss_scalar", "_globalstep_last_logged", "current_flos", "_total_train_tokens")
_COUNTS = ("epoch", "global_step", "num_input_tokens_seen", "total_flos")
_BEST = ("best_metric", "best_global_step")
_TIME = re.compile(r".*_(runtime|per_second|preparation_time|mem_[cg]pu_\w+)")


def train_with(trainer: Any, loop: Callable[[], None]) -> None:
    """`trainer.train()`, which applies such arguments as NEFTune's, with another loop inside."""
    if missing := [name for name in METHODS if not hasattr(trainer, name)]:
        raise ImportError(f"this Trainer lacks {missing[0]}; paceline supports transformers 5.27")
    trainer._inner_training_loop = lambda *_, **__: loop()
    try:
        trainer.train()
    finally:
        del trainer._inner_training_loop


def train_sampler(trainer: Any, data: Any) -> Any:
    return trainer._get_train_sampler(data)


def follows_metric(scheduler: Any) -> bool:
    """Whether the trainer's `_evaluate` steps it."""
    return isinstance(scheduler, ReduceLROnPlateau | GreedyLR)


def repeatable(logs: dict[str, Any]) -> dict[str, Any]:
    """A log of the trainer's, without its measurements of time and memory."""
    return {name: value for name, value in logs.items() if not _TIME.fullmatch(name)}


class Progress:
    """What a trainer keeps of its training, as an entry of the run's state.

    Making one prepares the trainer's model, optimizer and scheduler for so many steps.
    """

    def __init__(self, trainer: Any, steps: int, loader: Any) -> None:
        self._trainer, self._started = trainer, time.time()
        trainer.accelerator.free_memory()
        trainer._init_training_state(steps, steps, 1, None, None)
        trainer._prepare_for_training(steps, loader, None)
        trainer._tr_loss = torch.zeros((), device=trainer.args.device)
        trainer._total_loss_scalar, trainer._globalstep_last_logged = 0.0, 0
        self._flops: dict[int, float] = {}  # by the number of tokens

    def state_dict(self) -> dict[str, Any]:
        trainer, state = self._trainer, self._trainer.state
        best = state.best_model_checkpoint
        return {
            "state": {name: getattr(state, name) for name in (*_COUNTS, *_BEST)},
            "log_history": list(map(repeatable, state.log_history)),
            "best_checkpoint": best and os.path.basename(best),  # a fork has another output_dir
            "callbacks": {
                name: each.state()["attributes"] for name, each in self._callbacks().items()
            },
            "loss": trainer._tr_loss,
            "totals": {name: getattr(trainer, name) for name in TOTALS if hasattr(trainer, name)},
            "metrics": dict(getattr(trainer, "_metrics", {}).get("train", {})),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        trainer, best = self._trainer, saved["best_checkpoint"]
        vars(trainer.state).update(saved["state"], log_history=list(saved["log_history"]))
        trainer.state.best_model_checkpoint = best and os.path.join(trainer.args.output_dir, best)
        for name, callback in self._callbacks().items():
            vars(callback).update(saved["callbacks"].get(name, {}))
        trainer._tr_loss.copy_(saved["loss"])
        vars(trainer).update(saved["totals"])
        if "train" in getattr(trainer, "_metrics", {}):
            trainer._metrics["train"] = defaultdict(list, deepcopy(saved["metrics"]))

    def _callbacks(self) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                named[f"{name} {len(named)}" if name in named else name] = callback
        return named

    def start(self) -> None:
        """The state is loaded. The trainer's speeds count from here."""
        trainer, self._started = self._trainer, time.time()
        trainer._initial_global_step = trainer.state.global_step
        trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen

    def count(self, batch: Any, loss: torch.Tensor) -> None:
        """Add a microbatch to what the trainer will log."""
        trainer = self._trainer
        if trainer.args.logging_nan_inf_filter:
            steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
            loss = torch.where(loss.isfinite(), loss, trainer._tr_loss / steps)
        trainer._tr_loss += loss
        trainer.current_flos += self._flops_of(batch)
        trainer._track_num_input_tokens(batch)

    def _flops_of(self, batch: Any) -> float:
        """The trainer's own estimate would count the model's parameters for every microbatch."""
        trainer = self._trainer
        name = getattr(trainer.model, "main_input_name", "input_ids")
        if name not in batch or type(trainer).floating_point_ops is not Trainer.floating_point_ops:
            return float(trainer.floating_point_ops(batch))
        if (tokens := batch[name].numel()) not in self._flops:
            self._flops[tokens] = float(trainer.floating_point_ops(batch))
        return self._flops[tokens]

    def evaluate_at_start(self) -> None:
        self._trainer._evaluate(None, None, skip_scheduler=True)

    def log_evaluate_and_save(self, epoch: int, grad_norm: Any, rate: float | None) -> None:
        """Whichever of them the callbacks have asked for."""
        trainer = self._trainer
        trainer._maybe_log_save_evaluate(
            trainer._tr_loss,
            grad_norm,
            trainer.model_wrapped,
            None,
            epoch,
            None,
            self._started,
            rate,
        )

    def finish(self, samples: int) -> None:
        """Log the summary, load the best model, and end the callbacks."""
        trainer, steps = self._trainer, self._trainer.state.global_step
        # It divides by the steps since the resume, and these totals are of all steps.
        mean = (trainer._total_loss_scalar + trainer._tr_loss.item()) / max(steps, 1)
        trainer._total_loss_scalar = mean * max(steps - trainer._initial_global_step, 0.001)
        trainer._tr_loss.zero_()
        trainer._finalize_training(None, samples, self._started)
