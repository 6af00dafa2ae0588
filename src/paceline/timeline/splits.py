"""Ways to divide a dataset: a held-out part, folds and tasks."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from paceline.timeline.checks import ByEpoch, Indices, any_seed, integer, naturals, real, vector
from paceline.timeline.keys import key
from paceline.timeline.samplers import InOrder, Shuffle, Weighted
from paceline.timeline.shuffle import Permutation

Split = tuple[Indices, Indices]


def holdout(n: int, validation: Any, *, seed: int = 0) -> Split:
    """Divide `range(n)` into train and validation indices, which cannot overlap.

    Args:
        n: The number of samples.
        validation: A share (a float), a count (an int) or the indices themselves.
        seed: Decides which samples are held out. It is independent of any plan's seed.

    >>> train, validation = holdout(10, 0.2)
    >>> len(train), len(validation)
    (8, 2)
    >>> holdout(4, [0, 3])
    (array([1, 2]), array([0, 3]))
    """
    n = integer("n", n, least=2)
    if np.ndim(validation):
        held = naturals("validation", validation)
        if held.max() >= n:
            raise ValueError(f"validation holds index {held.max()}, but there are {n} samples")
    else:
        count = (
            round(n * real("validation", validation))
            if isinstance(validation, float)
            else validation
        )
        if not 0 < integer("validation", count, least=None) < n:
            raise ValueError(
                f"validation={validation} holds out {count} of {n} samples; "
                "each side needs at least one"
            )
        held = Permutation(n, key(any_seed(seed), "split")).between(0, count)
    mask = np.zeros(n, dtype=bool)
    mask[held] = True
    if mask.all():
        raise ValueError(f"validation holds all {n} samples, which leaves none to train on")
    return np.flatnonzero(~mask), np.flatnonzero(mask)


def kfold(n: int, k: int, *, seed: int = 0) -> list[Split]:
    """`k` pairs of (train, validation) indices, at random. Each sample is validated once.

    Args:
        n: The number of samples.
        k: The number of folds.
        seed: Decides which fold each sample falls in.

    >>> [len(validation) for train, validation in kfold(25, 3)]
    [9, 8, 8]
    """
    n, k = integer("n", n, least=2), integer("k", k, least=2)
    if k > n:
        raise ValueError(f"k is {k}, but there are only {n} samples; a fold would be empty")
    order = Permutation(n, key(any_seed(seed), "split")).between(0, n)
    return [holdout(n, fold) for fold in np.array_split(order, k)]


class RotatingFolds:
    """Samplers by epoch for one model that moves through the folds, and round again.

    Args:
        splits: Pairs of (train, validation) indices, as `kfold` or a scikit-learn splitter gives.
        epochs_per_fold: How many epochs each fold is held out for.
        weights: One for each sample of the data, to draw the training side by weight.

    >>> folds = RotatingFolds(kfold(25, 3), epochs_per_fold=2)
    >>> Plan(torch.arange(25), batch_size=8, epochs=folds.epochs, sampler=folds.train).total_steps
    16
    """

    def __init__(
        self, splits: Iterable[tuple[Any, Any]], epochs_per_fold: int = 1, *, weights: Any = None
    ) -> None:
        self._epochs_per_fold = integer("epochs_per_fold", epochs_per_fold)
        self._folds: list[tuple[Shuffle | Weighted, InOrder]] = []
        pairs = (
            list(splits) if isinstance(splits, Iterable) and not isinstance(splits, str) else [()]
        )
        if any(len(pair) != 2 for pair in pairs):
            raise TypeError("splits must hold (train, validation) pairs, as kfold gives")
        for number, (train, validation) in enumerate(pairs):
            if (shared := np.intersect1d(train, validation)).size:
                raise ValueError(f"fold {number} has index {shared[0]} on both sides")
            sampler = Shuffle(train) if weights is None else Weighted(weights, indices=train)
            self._folds.append((sampler, InOrder(validation)))
        if not self._folds:
            raise ValueError("splits is empty; give (train, validation) pairs, as kfold does")

    @property
    def epochs(self) -> int:
        """The number of epochs in one round of the folds."""
        return len(self._folds) * self._epochs_per_fold

    def fold_of(self, epoch: int) -> int:
        """The fold that is held out in this epoch."""
        return epoch // self._epochs_per_fold % len(self._folds)

    def train(self, epoch: int) -> Shuffle | Weighted:
        """The training sampler of this epoch. Pass the method itself as `sampler`."""
        return self._folds[self.fold_of(epoch)][0]

    def validation(self, epoch: int) -> InOrder:
        """The validation sampler of this epoch. Pass the method itself as `sampler`."""
        return self._folds[self.fold_of(epoch)][1]


class Tasks:
    """A labelled dataset as a sequence of tasks, each with classes of its own.

    Args:
        labels: The class of each sample of the data.
        classes_per_task: A number, which takes the classes in sorted order, or a list of classes
            for each task.
        epochs_per_task: A number, or a list by task.

    >>> tasks = Tasks([0, 1, 2, 3, 0, 3], classes_per_task=2, epochs_per_task=3)
    >>> len(tasks), tasks.epochs, tasks.task_of(4), tasks.classes(1), tasks.indices(1)
    (2, 6, 1, [2, 3], array([2, 3, 5]))
    """

    def __init__(
        self,
        labels: Any,
        classes_per_task: int | Sequence[Sequence[Any]],
        epochs_per_task: int | Sequence[int] = 1,
    ) -> None:
        labels = vector("labels", labels)
        present = np.unique(labels).tolist()
        if isinstance(classes_per_task, Sequence):
            self._classes = [
                vector(f"classes_per_task[{task}]", classes).tolist()
                for task, classes in enumerate(classes_per_task)
            ]
        else:
            size = integer("classes_per_task", classes_per_task)
            self._classes = [present[at : at + size] for at in range(0, len(present), size)]
        for task, classes in enumerate(self._classes):
            if missing := [label for label in classes if label not in present]:
                raise ValueError(f"task {task} has class {missing[0]!r}, which no sample has")
        self._indices = [np.flatnonzero(np.isin(labels, classes)) for classes in self._classes]
        self._samplers = [Shuffle(indices) for indices in self._indices]
        epochs = ByEpoch("epochs_per_task", epochs_per_task)
        self._task_by_epoch = [
            task
            for task in range(len(self))
            for _ in range(integer(f"epochs_per_task for task {task}", epochs(task)))
        ]

    def __len__(self) -> int:
        return len(self._classes)

    @property
    def epochs(self) -> int:
        """The number of epochs in all tasks together."""
        return len(self._task_by_epoch)

    def task_of(self, epoch: int) -> int:
        """The task that this epoch trains."""
        if not 0 <= epoch < self.epochs:
            raise IndexError(f"epoch {epoch} has no task; the tasks take {self.epochs} epochs")
        return self._task_by_epoch[epoch]

    def train(self, epoch: int) -> Shuffle:
        """The sampler of this epoch. Pass the method itself as `sampler`."""
        return self._samplers[self.task_of(epoch)]

    def classes(self, task: int) -> list[Any]:
        """The labels that belong to this task."""
        return list(self._classes[task])

    def indices(self, task: int) -> Indices:
        """The samples that belong to this task."""
        return self._indices[task].copy()
