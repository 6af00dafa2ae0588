import pytest
import torch
from support import same
from support.datasets import Made

from paceline import Episodes, Plan

IDS, LABELS = torch.arange(60), torch.arange(60) % 10


@pytest.mark.parametrize("data", [(IDS, LABELS), Made(60, lambda i: (IDS[i], LABELS[i]))])
@pytest.mark.parametrize("replay", [0, 7])
def test_an_episode_is_disjoint_and_goes_class_by_class(data, replay):
    episodes = Episodes(data, LABELS, ways=3, shots=2, queries=4, replay=replay, length=20)
    assert len(list(episodes)) == 20
    for episode in episodes:
        (support, taught), (query, asked), (extra, others) = episode.values()
        classes = taught[::2]
        assert len(set(classes.tolist())) == 3
        assert torch.equal(taught, classes.repeat_interleave(2))
        assert torch.equal(asked, classes.repeat_interleave(4))
        assert len(torch.cat([support, query, extra]).unique()) == 18 + replay
        assert not torch.isin(others, classes).any()


def test_batches_count_episodes_which_are_new_each_epoch_and_the_same_in_workers():
    episodes = Episodes((IDS, LABELS), LABELS, 3, 2, 1, length=5)
    plan = Plan(episodes, batch_size=2, epochs=2)
    batches = list(plan.loader())
    assert batches[0]["support"][0].shape == (2, 6)
    assert len({tuple(row.tolist()) for b in batches for row in b["support"][0]}) == 10
    assert same(batches, list(plan.loader(workers=2)))


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ((11, 1, 1), "only 10 classes"),
        ((2, 4, 3), "has 6 samples"),
        ((10, 3, 3, 1), "leaves only 0"),
    ],
)
def test_an_impossible_episode_is_refused(counts, message):
    with pytest.raises(ValueError, match=message):
        Episodes(IDS, LABELS, *counts)
