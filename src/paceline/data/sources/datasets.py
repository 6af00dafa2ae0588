"""Map-style datasets, which give one sample at a time or, with `__getitems__`, one batch."""

from typing import Any

from torch.utils.data import BatchSampler, ConcatDataset, Subset

from paceline.data.sources.subsets import Subsets, under
from paceline.timeline.checks import Indices


class Samples:
    """Anything with `__len__` and `__getitem__`."""

    on_device = False

    def __init__(self, dataset: Any, subsets: Subsets) -> None:
        self.dataset = dataset
        self.listens = bool(_listeners(dataset))
        self.is_plain = type(dataset) in (list, tuple, range, dict)
        is_shards = "_is_local" in vars(type(dataset))  # and not a subclass
        self.runs_no_user_code = self.is_plain or (is_shards and dataset._is_local())
        self._subsets = subsets
        # An inherited __getitems__ knows nothing of a subclass's __getitem__.
        owner = next(c for c in type(dataset).__mro__ if _reads(c) or c is object)
        self.reads_batches = callable(vars(owner).get("__getitems__"))

    def __len__(self) -> int:
        return len(self._subsets[0] if self._subsets else self.dataset)

    def keys(self, indices: Indices) -> list[int]:
        """The arguments for the dataset's `__getitem__`."""
        return under(self._subsets, indices).tolist()  # type: ignore[no-any-return]

    def stored(self, indices: Indices) -> list[Any]:
        """The samples, where reading them runs no code of the user's."""
        if self.reads_batches:
            return self.dataset.__getitems__(self.keys(indices))  # type: ignore[no-any-return]
        return list(map(self.dataset.__getitem__, self.keys(indices)))


def _reads(kind: type) -> bool:
    return "__getitem__" in vars(kind) or "__getitems__" in vars(kind)


def is_combined(data: Any) -> bool:
    """Whether it is a Mix or a Zip. Their module builds on this one."""
    return getattr(type(data), "_combines_sources", False)


def tell_epoch(data: Any, epoch: int) -> None:
    """Call `set_epoch` where it exists."""
    for listener in _listeners(data):
        listener.set_epoch(epoch)


def _listeners(data: Any) -> list[Any]:
    """What has a `set_epoch`, looking inside torch's wrappers, a Mix and a Zip."""
    if hasattr(data, "set_epoch"):
        return [data]
    if isinstance(data, ConcatDataset):
        return [listener for dataset in data.datasets for listener in _listeners(dataset)]
    if is_combined(data):
        return [listener for source in data._sources.values() for listener in _listeners(source)]
    if isinstance(data, Subset):
        return _listeners(data.dataset)
    return _listeners(data.sampler) if isinstance(data, BatchSampler) else []
