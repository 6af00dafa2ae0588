import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline import Plan, RotatingFolds, Tasks, holdout, kfold


def read(plan, epoch):
    return set(torch.cat(list(plan.loader(epoch))).tolist())


@given(st.integers(2, 60), st.integers(2, 60))
def test_folds_are_even_never_empty_and_validate_each_sample_once(a, b):
    n, k = max(a, b), min(a, b)
    splits = kfold(n, k)
    sizes = [len(validation) for _, validation in splits]
    assert len(splits) == k and min(sizes) >= max(max(sizes) - 1, 1)
    assert sorted(np.concatenate([validation for _, validation in splits])) == list(range(n))
    assert all(sorted([*train, *validation]) == list(range(n)) for train, validation in splits)


@pytest.mark.parametrize("weights", [None, np.arange(1, 26)])
def test_rotating_folds_never_have_an_index_on_both_sides(weights):
    folds = RotatingFolds(kfold(25, 3), epochs_per_fold=2, weights=weights)
    train = Plan(torch.arange(25), batch_size=8, epochs=7, sampler=folds.train)
    validation = Plan(torch.arange(25), batch_size=8, epochs=7, sampler=folds.validation)
    assert [train.steps_in_epoch(epoch) for epoch in range(7)] == [2, 2, 3, 3, 3, 3, 2]
    assert [validation.samples_in_epoch(epoch) for epoch in range(7)] == [9, 9, 8, 8, 8, 8, 9]
    for epoch in [*range(7), 3, 3, 0]:
        assert not read(train, epoch) & read(validation, epoch)


def test_tasks_train_their_own_classes_for_their_own_epochs():
    labels = torch.tensor([0, 1, 2, 3, 4, 4, 0])
    tasks = Tasks(labels, [[4], [0, 2]], epochs_per_task=[1, 2])
    plan = Plan(labels, batch_size=2, epochs=tasks.epochs, sampler=tasks.train)
    assert [read(plan, epoch) for epoch in range(plan.epochs)] == [{4}, {0, 2}, {0, 2}]
    assert Tasks(labels, 2).classes(2) == [4]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: kfold(3, 4), "a fold would be empty"),
        (lambda: holdout(10, 0.01), "holds out 0 of 10"),
        (lambda: holdout(3, [0, 1, 2]), "none to train on"),
        (lambda: holdout(3, [3]), "index 3"),
        (lambda: RotatingFolds([([0, 1], [1, 2])]), "index 1 on both sides"),
        (lambda: Tasks([0, 1], [[0], [5]]), "class 5, which no sample has"),
    ],
)
def test_a_bad_split_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
