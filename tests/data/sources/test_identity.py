"""What tells one plan's data from another's."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from paceline import InOrder, Mix, Plan, PlanChanged, Run, Shards, Shuffle, Zip, holdout
from paceline.data.plan.plan import feed_of
from paceline.timeline.fingerprint import difference


class Wrapper:
    def __init__(self, base, **others):
        vars(self).update(others, base=base)

    def __len__(self):
        return len(self.base)

    def __getitem__(self, index):
        return self.base[index]


def shards(folder, first):
    (path := folder / "rows.jsonl").write_text(
        "".join(json.dumps({"n": n}) + "\n" for n in range(first, first + 8))
    )
    return Shards(path, cache=folder / "cache")


WAYS = {
    "a sampler": lambda data: dict(data=data, sampler=InOrder()),
    "a holdout": lambda data: dict(data=data, sampler=Shuffle(holdout(8, 0.25)[0])),
    "a Subset": lambda data: dict(data=Subset(data, range(6))),
    "a ConcatDataset": lambda data: dict(data=ConcatDataset([data, data])),
    "a wrapper": lambda data: dict(data=Wrapper(Subset(data, range(6)))),
    "a Mix": lambda data: dict(data=Mix({"a": Subset(data, range(6))})),
    "a Zip": lambda data: dict(data=Zip({"a": range(8), "b": Wrapper(data)})),
    "a function": lambda data: dict(data=lambda epoch: data, sampler=InOrder()),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_resume_refuses_files_that_were_rewritten_with_as_many_samples(tmp_path, way):
    def train(first):
        plan = Plan(**way(shards(tmp_path, first)), batch_size=2)
        with Run(tmp_path / "run", plan, {}, reopen=True) as run:
            return [step.index for step in run.take(1)]

    assert train(0) + train(0) == [0, 1]
    with pytest.raises(PlanChanged, match=r"files .*have other contents"):
        train(1)


def test_a_fingerprint_that_a_release_has_stored_knows_no_files_and_still_fits(tmp_path):
    new = feed_of(Plan(shards(tmp_path, 0), batch_size=2, sampler=InOrder())).fingerprint()
    old = json.loads(json.dumps(new))
    del old["by_epoch"][0]["files"]
    assert difference(old, new) is None


def test_checksums_name_the_one_column_that_has_changed():
    x, y, targets = torch.rand(6, 2), np.arange(6), [0, 1, 0]
    subset, frame = Subset(TensorDataset(x), [1, 2]), pd.DataFrame({"age": [1, 2, 3]})
    data = Zip({"a": {"x": x, "y": y}, "b": subset, "c": Wrapper(targets, frame=frame)})
    feed = feed_of(Plan(data, batch_size=2))
    assert feed.checksums()["a.x"].startswith("float32[6, 2] ")
    for edit, paths in [
        (lambda: y.__setitem__([0, 1], [1, 0]), {"a.y"}),
        (lambda: x[5].neg_(), {"a.x", "b.column 0"}),
        (subset.indices.reverse, {"b.indices"}),
        (lambda: targets.__setitem__(0, 1), {"c.base"}),
        (lambda: frame.replace(1, 4, inplace=True), {"c.frame.age"}),
    ]:
        before = feed.checksums()
        edit()
        assert {path for path, _ in feed.checksums().items() - before.items()} == paths
