"""The rows of docs/from-dataloader.md, against a real DataLoader."""

import pytest
import torch
from support import same
from support.datasets import Made
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
    get_worker_info,
)

from paceline import InOrder, Plan

DATA = Made(10, lambda index: (torch.full((2,), index), index))
BATCHES = BatchSampler(SequentialSampler(DATA), 3, drop_last=False)
FOUR = dict(batch_size=4, sampler=InOrder())


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (dict(batch_size=4), FOUR),
        (dict(batch_size=4, drop_last=True), dict(FOUR, drop_last=True)),
        (dict(batch_size=4, collate_fn=tuple), dict(FOUR, collate=tuple)),
        (dict(batch_size=2, sampler=[5, 1, 3]), dict(batch_size=2, sampler=[5, 1, 3])),
        (dict(batch_sampler=BATCHES), dict(sampler=BATCHES)),
        (dict(batch_size=None), dict(FOUR, batch_size=1, collate=lambda one: list(one[0]))),
    ],
)
def test_an_argument_has_its_counterpart(theirs, ours):
    loader, plan = DataLoader(DATA, **theirs), Plan(DATA, **ours)
    assert len(loader) == plan.steps_in_epoch(0) and same(list(loader), list(plan.loader()))


def test_a_distributed_sampler_is_refused():
    with pytest.raises(ValueError, match="leave it out"):
        Plan(DATA, batch_size=2, sampler=DistributedSampler(DATA, num_replicas=2, rank=0))


def test_an_iterable_dataset_that_splits_itself_by_worker_gives_every_sample_once():
    class Split(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            return iter(range(info.id, 10, info.num_workers) if info else range(10))

    assert torch.cat(list(Plan(Split(), batch_size=4).loader(workers=2))).tolist() == [*range(10)]
