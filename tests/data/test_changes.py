import logging
import multiprocessing
import random
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.datasets import batches
from torch.utils.data import Subset, TensorDataset

from paceline import InOrder, Plan
from paceline.data.plan.plan import feed_of
from paceline.data.read.changes import Snapshot
from paceline.data.read.workers.pool import Pool


class Curriculum:
    stage = 0

    def __init__(self):
        self.level, self.sizes, self.options = 0, [8, 16], {"crop": SimpleNamespace(p=0.5)}
        self.paths, self.folder = ["a.png"] * 100_000, Path("images")
        self.labels, self.pixels = torch.zeros(100_000), np.zeros((1000, 1000))
        self.shared, self.value = torch.zeros(2).share_memory_(), multiprocessing.Value("i")
        self.view, self.raw = self.shared.numpy(), multiprocessing.RawArray("i", 2)
        self.rng, self.log = random.Random(), logging.getLogger("curriculum")
        self.seen, self.counts, self.epoch = {}, np.zeros(8), None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self._note(index)
        return self.level + self.stage

    def _note(self, index):
        self.seen[index] = self.last = index
        self.counts[index] += 1

    def set_epoch(self, epoch):
        self.epoch = epoch

    @cached_property
    def classes(self):
        return ["cat"]


CHANGES = {
    "dataset.level": lambda data: setattr(data, "level", 1),
    "dataset.stage": lambda data: setattr(data, "stage", 1),
    "dataset.sizes": lambda data: data.sizes.append(32),
    "dataset.sizes[1]": lambda data: data.sizes.__setitem__(1, 32),
    "dataset.options['crop'].p": lambda data: setattr(data.options["crop"], "p", 0.9),
    "dataset.paths[0]": lambda data: data.paths.__setitem__(slice(None), ["b.png"] * 100_000),
    "dataset.labels": lambda data: data.labels.__setitem__(777, 1),
    "dataset.pixels": lambda data: data.pixels[500:].fill(1),
    "dataset.folder": lambda data: delattr(data, "folder"),
}


@pytest.mark.parametrize("path", CHANGES)
def test_a_change_by_the_loop_is_named_though_this_process_reads_too(path):
    data = Curriculum()
    plan = Plan(data, batch_size=2, epochs=2)
    snapshot = Snapshot(**feed_of(plan).reader.parts)
    plan.batch(0)
    CHANGES[path](data)
    plan.batch(5)
    assert snapshot.changed() == path


def test_what_workers_see_anyway_or_reading_changes_is_no_alarm():
    data = Curriculum()
    plan = Plan(data, batch_size=2, epochs=3)
    snapshot = Snapshot(**feed_of(plan).reader.parts)
    list(plan.loader())
    Plan(data, batch_size=8).batch(0)
    data.set_epoch(7)
    data.shared += 0 * data.rng.random() + 1
    data.value.value = data.raw[0] = 1
    data.sizes, data.level, data.rng = [8, 16], 0, random.Random()
    data.log.debug("%s", (data.classes, str(data.folder)))
    assert snapshot.changed() is None


def test_a_transform_is_watched_through_closures_modules_and_only_what_a_method_uses():
    class Trainer:
        def augment(self, sample):
            return self._scaled(sample)

        def _scaled(self, sample):
            return sample * self.scale

    trainer, layer, size = Trainer(), torch.nn.Linear(1, 1), 1
    trainer.scale = trainer.steps = 1
    parts = trainer.augment, layer, lambda sample: sample[:size]
    snapshots = [Snapshot(transform=part) for part in parts]
    trainer.steps, trainer.loss = 2, 0.5
    assert not any(snapshot.changed() for snapshot in snapshots)
    trainer.scale = size = 2
    layer.eval()
    names = [snapshot.changed() for snapshot in snapshots]
    assert names == ["transform.scale", "transform.training", "transform.size"]


@pytest.mark.parametrize("workers", [0, 2])
def test_after_a_reload_every_batch_is_made_from_the_data_as_it_is(workers):
    data = Curriculum()
    plan = Plan(data, batch_size=2, epochs=3)
    reader, levels = feed_of(plan).reader, []
    with Pool(workers, 60) as pool:
        assert pool.stale(reader) is None
        for step, batch in enumerate(batches(pool, plan)):
            levels.append(int(batch[0]))
            if step % 4 == 3:
                data.level += 1
                assert pool.stale(reader) == ("dataset.level" if workers else None)
                pool.reload(reader)
                assert pool.stale(reader) is None
    assert levels == [0] * 4 + [1] * 4 + [2] * 4


def test_a_reload_finds_rebound_tensors_and_indices_and_refuses_another_length():
    subset = Subset(TensorDataset(torch.arange(6)), [0, 1])
    plan = Plan(subset, batch_size=2, sampler=InOrder())
    subset.dataset.tensors, subset.indices = (torch.arange(6) * 10,), [4, 5]
    feed_of(plan).reader.reload()
    assert plan.batch(0)[0].tolist() == [40, 50]
    subset.indices = [1, 2, 3]
    with pytest.raises(ValueError, match="has 3 samples, but had 2"):
        feed_of(plan).reader.reload()
    assert plan.batch(0)[0].tolist() == [40, 50]


def test_a_reload_makes_the_data_of_an_epoch_again():
    rows = [1, 2]
    plan = Plan(lambda epoch: list(rows), batch_size=2, epochs=2, sampler=InOrder())
    plan.batch(1)
    rows[0] = 7
    feed_of(plan).reader.reload()
    assert plan.batch(1).tolist() == [7, 2]
    rows.pop()
    with pytest.raises(ValueError, match="epoch 1 has 1 samples, but had 2"):
        feed_of(plan).reader.reload()
