"""The files of DTensors, through torch.distributed.checkpoint, which takes a second to import."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from paceline.torch_private import DCP_METADATA_NAMES

# All that the metadata of a checkpoint of tensors refers to. None of it does more than hold data.
_DATA_CLASSES = {
    *DCP_METADATA_NAMES,
    *(f"torch.{name}" for name, v in vars(torch).items() if isinstance(v, torch.dtype)),
    *(f"pathlib.{m}{kind}Path" for m in ("", "_local.") for kind in ("Posix", "Windows")),
    "torch.Size",
}


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if "." in name or f"{module}.{name}" not in _DATA_CLASSES:
            raise ValueError(f"the checkpoint's metadata would run {module}.{name}; it is refused")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):  # type: ignore[name-defined,misc]
    """Reads the metadata, which is a pickle, without running anything that it names."""

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        with open(Path(self.path) / ".metadata", "rb") as file:
            metadata = _DataUnpickler(file).load()
        # Anything but a tensor would be stored as a pickle of its own.
        if not all(type(m) is TensorStorageMetadata for m in metadata.state_dict_metadata.values()):
            raise ValueError("the checkpoint's DTensor files hold more than tensors; it is refused")
        return metadata


def save(tensors: dict[str, Any], path: Path, group: Any) -> list[str]:
    """Write this rank's part of each tensor, and name the files. A collective over `group`."""
    # To copy ahead, torch would open a CUDA context on this thread's current GPU, which is GPU 0.
    writer = dcp.FileSystemWriter(path, per_thread_copy_ahead=0)  # type: ignore[attr-defined]
    try:
        dcp.save(tensors, storage_writer=writer, process_group=group, no_dist=group is None)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        raise next(iter(error.failures.values()))[0] from error
    return [file.name for file in path.glob(f"__{0 if group is None else group.rank()}_*.distcp")]


def load(templates: dict[str, Any], path: Path) -> None:
    """Fill tensors that are sharded in any way, or not at all. Each rank reads for itself."""
    reader = _Reader(path)
    reader.read_metadata()  # torch would bury a refusal in an error of its own
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*single process")
        dcp.load(templates, storage_reader=reader, no_dist=True)  # type: ignore[attr-defined]
