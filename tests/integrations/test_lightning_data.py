"""Each kind of data through `PlanDataModule`: for training, validation, testing and prediction."""

import pytest
import torch
from integrations.lightning_kit import (
    Model,
    SaveEverywhere,
    Writer,
    assert_goes_on,
    fit,
    trainer_with,
)
from lightning.pytorch.callbacks import LambdaCallback
from support.shards import write

from paceline import InOrder, Mix, NotExact, Packed, Plan, Shards, Stream, Zip, by_step
from paceline.integrations.lightning import PlanDataModule

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step` but have no")

NINE = torch.arange(9)
TWO = {"a": NINE, "b": torch.arange(100, 104)}


def flat(batch):
    """The numbers of a batch of any of these plans."""
    if torch.is_tensor(batch):
        return batch
    return torch.cat([part.flatten() for part in batch.values()])


class Flat(Model):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return flat(batch)


@pytest.fixture
def shards(tmp_path):
    paths = write(tmp_path / "files", "parquet", files=4, each=40)
    return lambda: Shards(paths, cache=tmp_path / "cache", window=2)


def number(sample):
    return int(sample["n"])


PLANS = {
    "Mix": lambda _: Plan(
        Mix(TWO, by_step({0: {"a": 3, "b": 1}, 2: {"a": 1, "b": 3}})), batch_size=5, epochs=2
    ),
    "Zip": lambda _: Plan(Zip(TWO, {"b": 2}), batch_size=4, epochs=2),
    "Packed": lambda _: Plan(Packed([[n] * n for n in range(8)], 4), batch_size=3, epochs=2),
    "Shards": lambda shards: Plan(shards(), batch_size=60, epochs=2, transform=number),
    "by_step": lambda _: Plan(NINE, batch_size=by_step({0: 2, 2: 4}), epochs=2),
    "samples": lambda _: Plan(NINE, batch_size=4, samples=15),
}


@pytest.mark.parametrize("name", PLANS)
def test_each_source_is_followed_and_resumes_exactly_in_mid_epoch(name, shards, tmp_path):
    plan, saver = PLANS[name](shards), SaveEverywhere(tmp_path, "on_train_batch_end")
    whole = fit(PlanDataModule(plan), saver, kind=Flat)
    assert whole.seen("train") == [flat(batch).tolist() for batch in plan.loader()]
    assert whole.trainer.estimated_stepping_batches == plan.total_steps
    for workers, step in enumerate([0, plan.steps_in_epoch(0)]):
        (path, done), data = saver.saved[step], PlanDataModule(PLANS[name](shards), workers=workers)
        assert_goes_on(whole, done, fit(data, resume=path, kind=Flat))


def test_shards_are_prefetched(shards):
    fit(PlanDataModule(Plan(data := shards(), batch_size=4, transform=number)), max_steps=4)
    assert len(data._blocks._opened) == 2 < len(data._blocks._fetches)


class Levels:
    level = 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.level


def test_workers_see_what_a_hook_has_changed_in_the_dataset():
    data = Levels()
    hook = LambdaCallback(on_train_epoch_start=lambda t, _: setattr(data, "level", t.current_epoch))
    model = fit(PlanDataModule(Plan(data, batch_size=2, epochs=3), workers=1), hook)
    assert model.seen("train") == [[0, 0], [1, 1], [2, 2]]


def test_a_batch_size_that_a_hook_has_changed_too_late_gives_a_warning():
    sizes = [9]
    hook = LambdaCallback(on_train_epoch_end=lambda *_: sizes.append(3))
    with pytest.warns(NotExact, match="batch_size for epoch 1 is not what it was"):
        fit(PlanDataModule(Plan(NINE, batch_size=lambda _: sizes[-1], epochs=2)), hook)


class Several(Model):
    def validation_step(self, batch, batch_idx, dataloader_idx):
        super().validation_step(batch)

    def test_step(self, batch, batch_idx, dataloader_idx):
        super().test_step(batch)

    def predict_step(self, batch, batch_idx, dataloader_idx):
        return batch.tolist()


@pytest.mark.parametrize("several", [list, lambda plans: dict(zip("xy", plans, strict=True))])
def test_several_plans_are_validated_tested_and_predicted_on(several, tmp_path):
    plans = several([Plan(source, batch_size=5) for source in TWO.values()])
    data = PlanDataModule(Plan(NINE, batch_size=5, epochs=2), plans, plans)
    saver = SaveEverywhere(tmp_path, "on_train_batch_end")
    whole = fit(data, saver, kind=Several, num_sanity_val_steps=1)
    assert sorted(whole.seen("validate")[-1]) == [*range(9), *range(100, 104)]
    means = [{"mean/dataloader_idx_0": 4}, {"mean/dataloader_idx_1": 101.5}]
    assert whole.trainer.test(whole, data, verbose=False) == list(map(pytest.approx, means))
    predicted = whole.trainer.predict(whole, data)
    assert predicted == [[[0, 1, 2, 3, 4], [5, 6, 7, 8]], [[100, 101, 102, 103]]]
    path, done = saver.saved[1]
    assert_goes_on(whole, done, fit(data, kind=Several, resume=path))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"predict": Plan(NINE, batch_size=4), "test": Plan(-NINE, batch_size=4)}, range(9)),
        ({"test": Plan(NINE, batch_size=4), "validation": Plan(-NINE, batch_size=4)}, range(9)),
        ({"validation": Plan(NINE, batch_size=9)}, range(9)),
        ({"predict": Plan(NINE, batch_size=2, sampler=InOrder([5, 1, 3]))}, [5, 1, 3]),
        ({"predict": Plan(Mix(TWO), batch_size=4)}, [*range(9), *range(100, 104)]),
    ],
)
def test_predictions_come_unshuffled_and_with_their_indices(given, expected):
    data = PlanDataModule(Plan(NINE, batch_size=2), **given)
    predicted = trainer_with(writer := Writer()).predict(Model(), datamodule=data)
    assert torch.cat(predicted).tolist() == list(expected)
    samples = torch.cat(list(TWO.values()))
    assert [samples[at].tolist() for _, at in writer.written] == [b.tolist() for b in predicted]


@pytest.mark.parametrize(
    "plan",
    [Plan(NINE, batch_size=4, drop_last=True), Plan(Mix(TWO, {"a": 1, "b": 9}), batch_size=4)],
)
def test_predictions_that_would_stand_beside_the_wrong_samples_are_refused(plan):
    with pytest.raises(ValueError, match="do not line up with the dataset"):
        trainer_with().predict(Model(), PlanDataModule(plan, predict=plan))


def test_predictions_that_lack_only_the_last_samples_give_a_warning():
    plan = Plan(NINE, batch_size=4, drop_last=True, sampler=InOrder())
    with pytest.warns(NotExact, match="only 8 of 9 samples"):
        predicted = trainer_with().predict(Model(), PlanDataModule(plan, predict=plan))
    assert torch.cat(predicted).tolist() == list(range(8))


def test_shards_and_streams_are_predicted_on_in_their_order(shards):
    for plan in (
        Plan(shards(), batch_size=50, transform=number),
        Plan(Stream(lambda _: range(160)), batch_size=50),
    ):
        predicted = trainer_with().predict(Model(), PlanDataModule(plan, predict=plan))
        assert torch.cat(predicted).tolist() == list(range(160))


def test_predicting_with_no_plan_for_it_names_the_argument():
    with pytest.raises(ValueError, match="predict=Plan"):
        trainer_with().predict(Model(), PlanDataModule(Plan(NINE, batch_size=2)))
