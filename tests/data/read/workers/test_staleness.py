"""Workers get changed data by the next epoch, as a DataLoader's do."""

import logging
import multiprocessing
import os
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from support.datasets import batches
from torch.utils.data import Subset

from paceline import InOrder, NotExact, Plan, Run
from paceline.data.plan.plan import feed_of
from paceline.data.read.workers import staleness
from paceline.data.read.workers.pool import Pool
from paceline.data.read.workers.staleness import Summary


class Curriculum:
    stage = 0

    def __init__(self):
        self.level, self.sizes, self.options = 0, [8, 16], {"crop": SimpleNamespace(p=0.5)}
        self.paths, self.folder = ["a.png"] * 10_000, Path("images")
        self.labels, self.pixels = torch.zeros(10_000), np.zeros((100, 100))
        self.frame = pd.DataFrame({"x": [1.0, 2.0], "name": ["a", "b"]})
        self.shared, self.value = torch.zeros(2).share_memory_(), multiprocessing.Value("i")
        self.rng, self.log = random.Random(), logging.getLogger("curriculum")
        self.cache, self.reads = {}, 0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.reads += 1
        return self.cache.setdefault(index, 0) + self.level + self.stage


NAMED = {
    "dataset.dataset.level": lambda data: setattr(data, "level", 1),
    "dataset.dataset.stage": lambda data: setattr(data, "stage", 1),
    "dataset.dataset.sizes": lambda data: data.sizes.append(32),
    "dataset.dataset.paths": lambda data: data.paths.__setitem__(777, "b.png"),
    "dataset.dataset.labels": lambda data: data.labels.data.__setitem__(777, 1),
    "dataset.dataset.pixels": lambda data: data.pixels.__setitem__((77, 7), 1),
    "dataset.dataset.frame": lambda data: data.frame.replace("b", "c", inplace=True),
}
UNNAMED = [
    lambda data: setattr(data.options["crop"], "p", 0.9),
    lambda data: delattr(data, "folder"),
    lambda data: data.shared.add_(1),
    lambda data: setattr(data.value, "value", 1),
    lambda data: data.cache.update({1: 1}),
]


def test_every_change_is_noticed_and_one_to_the_datasets_own_attributes_is_named():
    for path, change in [*NAMED.items(), *((None, change) for change in UNNAMED)]:
        subset = Subset(Curriculum(), [0, 1])
        before = Summary(dataset=subset)
        change(subset.dataset)
        now = Summary(dataset=subset)
        assert not now.is_same_as(before) and now.changed_since(before, depth=1) == path


def test_equal_values_and_draws_are_no_change():
    data = Curriculum()
    before = Summary(dataset=data)
    data.sizes, data.level, data.rng, data.labels = [8, 16], 0, random.Random(), data.labels + 0
    data.log.debug("%s", (data.frame.groupby("name").mean(), str(data.folder)))
    assert Summary(dataset=data).is_same_as(before)


def test_labels_that_are_overwritten_reach_the_workers_by_the_next_epoch():
    y, seen = torch.zeros(8), []
    plan = Plan((torch.rand(8), y), batch_size=4, epochs=3, transform=lambda sample: sample)
    with (
        pytest.warns(NotExact, match=r"dataset\[1\] was changed before step 2.*reload_data"),
        Run(None, plan, {}, workers=1) as run,
    ):
        for step in run:
            seen += set(step.batch[1].tolist())
            if step.starts_epoch:
                plan.batch(0)
                y.numpy()[:] = step.epoch + 1
    assert seen == [0, 0, 1, 1, 2, 2]


LABELS = torch.zeros(300)


def label_of(index):
    return next(LABELS[index].item() for _ in "1")


@pytest.mark.parametrize("holder", ["global", "list of dicts", "list of tuples", "dict of objects"])
def test_one_label_that_is_corrected_reaches_the_workers_wherever_it_is_held(holder):
    dicts, objects = [{"y": 0} for _ in LABELS], {n: SimpleNamespace(y=0) for n in range(300)}
    data, transform = {
        "global": (range(300), lambda index: label_of(index)),
        "list of dicts": (dicts, lambda sample: sample["y"]),
        "list of tuples": (list(enumerate(LABELS.zero_())), lambda sample: sample[1]),
        "dict of objects": (objects, lambda sample: sample.y),
    }[holder]
    sums = []
    for batch in Plan(data, batch_size=300, epochs=2, transform=transform).loader(workers=1):
        sums.append(batch.sum().item())
        LABELS[297] = dicts[297]["y"] = objects[297].y = 1
    assert sums == [0, 1]


@pytest.mark.parametrize("workers", [0, 1])
def test_after_reload_data_the_next_batch_has_the_change_and_reading_is_no_alarm(workers):
    data, seen = Curriculum(), []
    with Run(None, Plan(data, batch_size=4, epochs=2), {}, workers=workers) as run:
        for step in run:
            seen += set(step.batch.tolist())
            if step.starts_epoch:
                data.level += 1
                run.reload_data()
                run.plan.batch(0)
    assert seen == [0, 1, 1, 2]


def test_each_pass_over_a_plan_has_the_data_as_it_is_and_unchanged_data_keeps_its_workers(
    monkeypatch,
):
    y = torch.zeros(2)
    plan = Plan(y, batch_size=2, transform=lambda value: (value.item(), os.getpid()))
    with Pool(1, 60) as pool:

        def read():
            ((values, processes),) = batches(pool, plan)
            return values[0].item(), processes[0].item()

        first = read()
        assert read() == first
        y += 1
        assert read()[0] == 1
        monkeypatch.setattr(staleness, "_MOST_BYTES", 4)  # too large to compare
        for value in (2, 3):
            y += 1
            assert read()[0] == value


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
