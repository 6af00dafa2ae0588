"""Few-shot episodes, as a dataset whose sample is one whole episode."""

from typing import Any

import numpy as np

from paceline.data.collate import collate, emptied
from paceline.data.sources.arrays import Columns
from paceline.data.sources.datasets import tell_epoch
from paceline.data.sources.indexed import open_source
from paceline.timeline.checks import Indices, any_seed, integer, vector
from paceline.timeline.keys import key, mix


class Episodes:
    """A dataset of `length` episodes, drawn afresh for each epoch. `batch_size` counts episodes.

    An episode is a dict of three batches. `support` has `shots` samples of each of `ways` classes,
    class by class. `query` has `queries` other samples of those classes, in the same order.
    `replay` has samples of the remaining classes, or unused ones if too few classes remain.

    Args:
        data: Arrays or a dataset, as for a `Plan`.
        labels: The class of each sample.
        ways: The number of classes in an episode.
        shots: The number of support samples for each class.
        queries: The number of query samples for each class.
        replay: The number of samples from other classes.
        length: The number of episodes in an epoch.
        seed: Decides which samples the episodes hold.

    >>> x, y = torch.arange(40), torch.arange(40) // 4
    >>> episode = Episodes((x, y), y, ways=2, shots=3, queries=1, replay=5, length=100)[0]
    >>> {part: len(labels) for part, (_, labels) in episode.items()}
    {'support': 6, 'query': 2, 'replay': 5}
    """

    def __init__(
        self,
        data: Any,
        labels: Any,
        ways: int,
        shots: int,
        queries: int,
        replay: int = 0,
        length: int = 1000,
        *,
        seed: int = 0,
    ) -> None:
        self._data, self._source = data, open_source(data)
        self._ways, self._shots = integer("ways", ways), integer("shots", shots)
        self._queries, self._replay = integer("queries", queries, 0), integer("replay", replay, 0)
        self._length, self._seed, self._epoch = integer("length", length), any_seed(seed), 0
        labels = vector("labels", labels)
        if len(labels) != len(self._source):
            raise ValueError(
                f"there are {len(labels)} labels, but the data has {len(self._source)} samples"
            )
        classes, self._class_of, counts = np.unique(labels, return_inverse=True, return_counts=True)
        self._members = np.split(np.argsort(self._class_of, kind="stable"), np.cumsum(counts)[:-1])
        if ways > len(classes):
            raise ValueError(f"ways is {ways}, but the labels have only {len(classes)} classes")
        if counts.min() < shots + queries:
            raise ValueError(
                f"class {classes[counts.argmin()]} has {counts.min()} samples, "
                f"but shots and queries need {shots + queries}"
            )
        if replay > (left := len(labels) - ways * (shots + queries)):
            raise ValueError(f"replay is {replay}, but an episode leaves only {left} samples")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_source": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _source=open_source(state["_data"]))

    def __len__(self) -> int:
        return self._length

    def set_epoch(self, epoch: int) -> None:
        """Choose whose episodes to give. A plan calls this itself."""
        self._epoch = epoch
        tell_epoch(self._data, epoch)

    def __getitem__(self, index: int) -> dict[str, Any]:
        own = key(self._seed, "episode", self._epoch, range(self._length)[index])
        classes = _choose(np.arange(len(self._members)), self._ways, mix(own, 0))
        each = self._shots + self._queries
        chosen = np.stack([_choose(self._members[c], each, mix(own, 1)) for c in classes])
        spare = chosen[0, :0]
        if self._replay:
            spare = np.flatnonzero(~np.isin(self._class_of, classes))
            if len(spare) < self._replay:
                spare = np.setdiff1d(np.arange(len(self._class_of)), chosen)
        return {
            "support": self._read(chosen[:, : self._shots].ravel()),
            "query": self._read(chosen[:, self._shots :].ravel()),
            "replay": self._read(_choose(spare, self._replay, mix(own, 2))),
        }

    def _read(self, indices: Indices) -> Any:
        if isinstance(self._source, Columns):
            return self._source.gather(indices, None)
        if not len(indices):
            return emptied(self._read(self._members[0][:1]))
        return collate([self._source.dataset[i] for i in self._source.keys(indices)])


def _choose(candidates: Indices, count: int, key: int) -> Indices:
    """`count` of the candidates, in random order: those with the smallest keys."""
    keys = mix(key, candidates.astype(np.uint64))
    smallest = np.argpartition(keys, count - 1)[:count]
    return candidates[smallest[np.argsort(keys[smallest])]]
