"""The trainer's arguments: those that become options of the run, and those that are refused."""

import math
from typing import Any

from transformers import Trainer

from paceline.timeline.intervals import every

_PREFETCH = "the run prefetches in its own way, on dataloader_num_workers processes"
_SHARDED = "use one process or DistributedDataParallel, or a loop of your own in a Run"
# Each must be left at None or False.
_REFUSED = {
    "deepspeed": _SHARDED,
    "fsdp": _SHARDED,
    "parallelism_config": _SHARDED,
    "auto_find_batch_size": "the plan fixes each batch before it is tried",
    "resume_from_checkpoint": "a run resumes from its own folder",
    "ignore_data_skip": "a run resumes at its very sample, without reading the earlier ones",
    "enable_jit_checkpoint": "a run saves on SIGTERM by itself",
    "dataloader_prefetch_factor": _PREFETCH,
    "dataloader_multiprocessing_context": _PREFETCH,
}


def check(trainer: Any, *, has_plan: bool) -> None:
    """Refuse, by its name, whatever a run would otherwise ignore."""
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer is a {type(trainer).__name__}; it must be a transformers.Trainer")
    args, accelerator = trainer.args, trainer.args.accelerator_config
    found = {name: reason for name, reason in _REFUSED.items() if getattr(args, name)}
    backend = trainer.accelerator.distributed_type.value
    if not (backend == "NO" or backend.startswith("MULTI_")):  # as `accelerate launch` can set
        found[backend] = _SHARDED
    if trainer.is_distributed_loading_by_transformers:
        found["a model that was loaded with distributed_config"] = _SHARDED
    if not args.dataloader_in_order:
        found["dataloader_in_order=False"] = "the plan fixes the order"
    if args.train_sampling_strategy == "batch_rebalance":
        found["train_sampling_strategy='batch_rebalance'"] = "give a plan with a TokenBudget"
    if accelerator.split_batches or not accelerator.even_batches:
        name = "split_batches" if accelerator.split_batches else "even_batches=False"
        found[f"accelerator_config's {name}"] = "the run gives each rank an equal share of a batch"
    if args.optim.value.endswith(("_layerwise", "lomo")):
        found[f"optim={args.optim.value!r}"] = (
            "its state is not in the optimizer, so it is not saved"
        )
    loader = type(trainer).get_train_dataloader
    if loader.__module__.startswith("trl."):
        found[type(trainer).__name__] = "it keeps generated samples between steps"
    elif loader is not Trainer.get_train_dataloader and not has_plan:
        found[loader.__qualname__] = "pass a plan that holds the batches which it makes"
    if found:
        name, reason = next(iter(found.items()))
        raise ValueError(f"{name} cannot be used in a run: {reason}")


def run_options(args: Any, total_steps: int) -> dict[str, Any]:
    """The defaults for `Run`."""
    options = {
        "microbatch_size": args.train_batch_size,
        "workers": args.dataloader_num_workers,
        "device": args.device
        if args.dataloader_pin_memory and args.device.type == "cuda"
        else None,
        "progress": False,  # the trainer has a bar
    }
    if args.save_strategy == "epoch":
        options["checkpoint"] = every(epochs=1)
    elif args.save_strategy == "steps" and args.save_steps > 0:
        steps = args.save_steps * (total_steps if args.save_steps < 1 else 1)
        options["checkpoint"] = every(steps=math.ceil(steps))
    return options
