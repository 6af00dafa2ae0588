"""A run's model as one safetensors file, made from its checkpoint alone."""

from pathlib import Path
from typing import Any

import torch

from paceline.checkpoint import rank_files
from paceline.checkpoint.loading import from_checkpoint, joined
from paceline.checkpoint.state import decode
from paceline.checkpoint.trainable import DIGESTS
from paceline.store.checkpoints import Index
from paceline.store.extras import missing_extra
from paceline.store.folder import PathLike


def export_weights(
    path: PathLike, file: PathLike, at: int | str | None = None, entry: str | None = None
) -> str:
    """Write the weights of a run's model, joined from all ranks, and say what was written.

    Args:
        path: The run's folder. Nothing is written to it.
        file: The safetensors file. Tied weights are in it under each of their names.
        at: A step, or the name of a snapshot such as "best". By default, the newest.
        entry: The model's name in the state. By default "model", or the only one.
    """
    if (target := Path(file).expanduser()).suffix != ".safetensors":
        raise ValueError(f"the weights would go to {file}; its name must end in .safetensors")
    try:
        from safetensors.torch import save_file
    except ImportError:
        raise ModuleNotFoundError(missing_extra("exporting weights", "export")) from None
    index, (entry, others, saved) = from_checkpoint(path, at, lambda p, i: _model(p, i, entry))
    frozen = saved.pop(DIGESTS, {})
    if saved.pop("n_averaged", None) is not None:  # an AveragedModel stands for its model
        saved = {key.removeprefix("module."): value for key, value in saved.items()}
    if other := [
        k for k, v in saved.items() if not torch.is_tensor(v) or v.is_sparse or v.is_quantized
    ]:
        raise ValueError(
            f"{other[0]!r} in {entry!r} is no dense tensor, so safetensors cannot hold it; "
            "use paceline.load, and then torch.save"
        )
    tensors, seen = {}, set()
    for key, tensor in saved.items():  # safetensors refuses two names for one memory
        tensors[key] = (tensor.clone() if id(tensor) in seen else tensor).cpu().contiguous()
        seen.add(id(tensor))
    target.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, target, {"format": "pt", "step": str(index["step"])})
    lines = [f"wrote {len(tensors)} tensors of {entry!r} at step {index['step']} to {file}"]
    if frozen:
        lines.append(
            f"{len(frozen)} frozen parameters are not in it, as Trainable did not save them: "
            "load it into the pretrained model, with strict=False"
        )
    if not index["finite"]:
        lines.append("some weights are NaN or infinite; --at chooses an earlier step")
    if others:
        lines.append(f"the run also has {', '.join(map(repr, others))}, which --entry chooses")
    return "\n".join(lines)


def _model(path: Path, index: Index, entry: str | None) -> tuple[str, list[str], Any]:
    """Its name, those of the other models, and its state dict."""
    ranks = sorted(set(index["weights"]))
    models = list(dict.fromkeys(n for rank in ranks for n in rank_files.models_in(path, rank)))
    entry = entry or (models[0] if len(models) == 1 else "model")
    if entry not in models:
        held = f"choose one of {', '.join(map(repr, models))} with --entry"
        raise ValueError(f"{path} has no model {entry!r}; {held if models else 'it has none'}")
    parts = (part for rank in ranks for part in rank_files.read(path, rank, [entry]).values())
    saved = decode({entry: joined(entry, parts)}, path, {})[entry]
    return entry, [name for name in models if name != entry], saved
