"""The trainer's arguments: those that become options of the run, and those that are refused."""

import math
from dataclasses import fields
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset
from transformers import Trainer, TrainingArguments

from paceline.data.sources.combined import Mix
from paceline.data.sources.packed import Packed, is_packed
from paceline.integrations.transformers import private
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
# The run's config holds these, and those that TRL adds. The plan holds the batch size and length.
_HYPERPARAMETERS = (
    "learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "optim",
    "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm",
    "label_smoothing_factor", "neftune_noise_alpha", "bf16", "fp16", "seed",
)  # fmt: skip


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
    if args.n_gpu > 1:
        found[f"nn.DataParallel on {args.n_gpu} GPUs"] = (
            "its dropout would not resume; start with torchrun, or set CUDA_VISIBLE_DEVICES to one"
        )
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
    for name in private.REPLACED:
        if (method := getattr(type(trainer), name)) is not getattr(Trainer, name):
            found[method.__qualname__] = "the run's loop takes its place"
    evaluated = trainer.eval_dataset
    for data in [
        *([] if has_plan else [trainer.train_dataset]),
        *(evaluated.values() if isinstance(evaluated, dict) else [evaluated]),
    ]:
        if _spoils_packing(trainer.data_collator, data):
            found[f"{type(trainer.data_collator).__name__} on Packed sequences"] = (
                "it would let their documents attend to each other; pass "
                "data_collator=transformers.default_data_collator"
            )
        elif _is_packed(data) and _joins_documents(trainer.model):
            found[f"{type(trainer.model).__name__} on Packed sequences"] = (
                "it ignores position_ids, so their documents would see each other; give it the "
                "documents one by one, with padding"
            )
    if found:
        name, reason = next(iter(found.items()))
        raise ValueError(f"{name} cannot be used in a run: {reason}")


def _is_packed(data: Any) -> bool:
    return isinstance(data, Packed | Mix | Subset | ConcatDataset) and is_packed(data[0])


def _spoils_packing(collator: Any, data: Any) -> bool:
    """Models keep documents apart by `position_ids`, unless they get a mask for padding."""
    if not _is_packed(data):
        return False
    positions, batch = data[0]["position_ids"], collator([data[0]])
    has_positions = "position_ids" in batch and torch.equal(batch["position_ids"][0], positions)
    return not has_positions or ("attention_mask" in batch and batch["attention_mask"].ndim == 2)


def _joins_documents(model: Any) -> bool:
    """Whether a document's logits depend on the one before it, as in Mamba or under ALiBi."""
    if not (hasattr(model, "can_generate") and model.can_generate()):
        return False  # it is no language model of Hugging Face's, so its call is not known
    ids, positions = torch.tensor([[[1, 2, 3, 4]], [[0, 1, 0, 1]]], device=model.device)
    modes, embedding = {m: m.training for m in model.modules()}, model.get_input_embeddings()
    vectors = embedding(ids).detach().requires_grad_()
    with embedding.register_forward_hook(lambda *_: vectors.clone()):
        logits = model.eval()(input_ids=ids, position_ids=positions, use_cache=False).logits
    for module, mode in modes.items():
        module.training = mode
    # Through a mask the gradient is exactly 0, in any precision.
    (gradient,) = torch.autograd.grad(logits[0, 2:].amax(), vectors)
    return bool((gradient[0, :2].abs() > 0).any())


def run_options(args: Any, total_steps: int) -> dict[str, Any]:
    """The defaults for `Run`."""
    options = {
        "microbatch_size": args.train_batch_size,
        "workers": args.dataloader_num_workers,
        "device": args.device
        if args.dataloader_pin_memory and args.device.type == "cuda"
        else None,
        "progress": False,  # the trainer has a bar
        "config": _config(args),
    }
    if args.save_strategy == "epoch":
        options["checkpoint"] = every(epochs=1)
    elif args.save_strategy == "steps" and args.save_steps > 0:
        steps = args.save_steps * (total_steps if args.save_steps < 1 else 1)
        options["checkpoint"] = every(steps=math.ceil(steps))
    return options


def _config(args: Any) -> dict[str, Any]:
    added = [each.name for each in fields(args)[len(fields(TrainingArguments)) :]]
    is_trl = any(kind.__module__.startswith("trl.") for kind in type(args).__mro__)
    names = [*_HYPERPARAMETERS, *(n for n in added if is_trl and not n.startswith("dataset_"))]
    return {name: getattr(args, name) for name in names}
