"""Lightning's own callbacks, tuner and limits, under a plan."""

import lightning
import pytest
import torch
from integrations.lightning_kit import Model, SaveEverywhere, assert_goes_on, fit, trainer_with
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    LearningRateFinder,
    StochasticWeightAveraging,
)
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from paceline import InOrder, NotExact, Plan, Stream
from paceline.integrations.lightning import PlanDataModule, follower

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step` but have no")

NINE = torch.arange(9)


def growing():
    """Epochs of 5, 3 and 1 steps."""
    return PlanDataModule(Plan(NINE, batch_size=[2, 4, 9], epochs=3), Plan(NINE, batch_size=9))


class Normalized(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.events = []
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.BatchNorm1d(2))

    def training_step(self, batch):
        x = batch[:, None].float()
        return (self.layers(x) - x.sin()).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("flags", [{}, {"max_epochs": 2}], ids=str)
def test_weight_averaging_has_its_batch_norm_epoch_as_under_a_dataloader(flags):
    def averaged(data, *callbacks, **flags):
        swa = StochasticWeightAveraging(0.05, swa_epoch_start=1)
        return fit(data, swa, *callbacks, kind=Normalized, **flags).state_dict()

    data = PlanDataModule(Plan(NINE, batch_size=3, epochs=3, sampler=InOrder()))
    expected = averaged(DataLoader(NINE, batch_size=3), **{"max_epochs": 3} | flags)
    assert expected["layers.1.num_batches_tracked"] == 3
    torch.testing.assert_close(averaged(data, **flags), expected, rtol=0, atol=0)


def test_weight_averaging_resumes_in_mid_epoch_and_reads_a_full_epoch_at_the_end(tmp_path):
    def averaged(*callbacks, **flags):
        swa = StochasticWeightAveraging(0.05, swa_epoch_start=1, annealing_epochs=3)
        data = PlanDataModule(Plan(NINE, batch_size=3, steps=13))
        # Or Lightning ends the batch norm epoch with a step on the last gradient, if it has one.
        clearing = LambdaCallback(on_train_epoch_end=lambda _, model: model.zero_grad())
        trainer_with(swa, clearing, *callbacks).fit(model := Normalized(), data, **flags)
        return model.state_dict()

    expected = averaged(saver := SaveEverywhere(tmp_path, "on_train_batch_end"))
    assert expected["layers.1.num_batches_tracked"] == 3  # the last epoch has one step
    for step in (3, 12, 14):
        resumed = averaged(ckpt_path=saver.saved[step][0], weights_only=False)
        torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


@pytest.mark.parametrize("source", [NINE, Stream(lambda _: range(9))], ids=["indexed", "stream"])
def test_the_learning_rate_finder_outlasts_the_plan_and_uses_none_of_it(source, tmp_path):
    def data():
        return PlanDataModule(Plan(source, batch_size=[4, 5], epochs=2), Plan(NINE, batch_size=9))

    module, model, trainer = data(), Model(), trainer_with(default_root_dir=tmp_path)
    options = {"num_training": 14, "early_stop_threshold": None, "update_attr": False}
    found = Tuner(trainer).lr_find(model, datamodule=module, **options)
    expected = fit(data())
    assert len(found.results["loss"]) == 14 and found.suggestion()
    assert model.seen("train") == (expected.seen("train") * 3)[:14]
    model.events.clear()
    trainer.fit(model, module)
    assert_goes_on(expected, 0, model)


def test_the_learning_rate_finder_works_as_a_callback(tmp_path):
    finder = LearningRateFinder(num_training_steps=12, early_stop_threshold=None, update_attr=False)
    model, expected = fit(growing(), finder, default_root_dir=tmp_path), fit(growing())
    assert model.seen("train")[12:] == expected.seen("train")
    assert torch.equal(model.weight, expected.weight)


def test_the_batch_size_finder_is_refused():
    model = Model()
    model.batch_size = 2
    with pytest.raises(ValueError, match="cannot change a plan's batch size"):
        Tuner(trainer_with()).scale_batch_size(model, datamodule=growing())


@pytest.mark.parametrize(
    ("source", "bound", "flags", "message"),
    [
        (NINE, {}, {"max_epochs": 5}, "max_epochs=5, .* after 1 epoch;"),
        (NINE, {}, {"min_epochs": 2}, "min_epochs=2"),
        (NINE, {}, {"max_steps": 3, "accumulate_grad_batches": 2}, "after 2 optimizer steps"),
        (Stream(lambda _: range(9)), {}, {"max_steps": 4}, "after 3 optimizer steps"),
        (Stream(lambda _: range(9)), {"steps": 4}, {"max_epochs": 3}, "after 2 epochs"),
    ],
)
def test_a_trainer_that_asks_for_more_than_the_plan_is_told_once(source, bound, flags, message):
    with pytest.warns(NotExact, match=message) as caught:
        fit(PlanDataModule(Plan(source, batch_size=3, **bound)), **flags)
    assert [warning.category for warning in caught].count(NotExact) == 1


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ({"max_epochs": 3}, 9),
        ({"max_epochs": 99, "max_steps": 2}, 2),
        ({"max_epochs": 1, "max_steps": 99}, 5),
        ({"max_time": "01:00:00:00"}, 9),
        ({"fast_dev_run": 20}, 5),
    ],
    ids=str,
)
def test_limits_that_the_plan_meets_give_no_warning(flags, steps):
    assert fit(growing(), **flags).global_step == steps


def test_an_epoch_shorter_than_the_validation_interval_is_validated_at_its_end(tmp_path):
    saver = SaveEverywhere(tmp_path, "on_train_batch_end")
    whole = fit(growing(), saver, val_check_interval=4)
    assert "".join(event[0][0] for event in whole.events) == "ttttvte" + "tttve" + "tve"
    assert whole.trainer.val_check_interval == 4
    path, done = saver.saved[5]
    assert_goes_on(whole, done, fit(growing(), resume=path, val_check_interval=4))
    with pytest.raises(ValueError, match="must be less than or equal"):
        fit(growing(), val_check_interval=6)


def test_a_fraction_of_a_short_epoch_is_one_batch():
    trainer = fit(growing(), limit_train_batches=0.4).trainer
    assert trainer.global_step == trainer.estimated_stepping_batches == 2 + 1 + 1
    assert trainer.limit_train_batches == 0.4


def test_overfitting_repeats_the_same_batches():
    model = fit(growing(), overfit_batches=4)
    assert model.seen("train") == model.seen("train")[:4] * 3
    assert model.trainer.estimated_stepping_batches == 12


def test_a_schedule_of_gradient_accumulation_is_counted_and_resumes_in_mid_epoch(tmp_path):
    schedule = GradientAccumulationScheduler({0: 2, 1: 1})
    whole = fit(growing(), schedule, saver := SaveEverywhere(tmp_path, "on_train_batch_end"))
    assert whole.global_step == whole.trainer.estimated_stepping_batches == 3 + 3 + 1
    path, done = saver.saved[1]
    assert_goes_on(whole, done, fit(growing(), schedule, resume=path))


def test_a_hook_can_read_the_training_batches_without_moving_the_trainer():
    def read(trainer, *_):
        lengths.append(len(list(trainer.datamodule.train_dataloader())))

    lengths, hooks = [], ("on_train_batch_start", "on_train_epoch_end", "on_train_end")
    model = fit(growing(), LambdaCallback(**dict.fromkeys(hooks, read)))
    assert lengths == [5] * 6 + [3] * 4 + [1] * 3
    assert_goes_on(fit(growing()), 0, model)


def test_a_model_can_skip_the_rest_of_an_epoch():
    class Skipping(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 1 else None

    batches = fit(growing()).seen("train")
    assert fit(growing(), kind=Skipping).seen("train") == [batches[at] for at in (0, 5, 8)]


def test_after_a_fit_the_training_batches_are_those_of_the_last_epoch():
    model = fit(data := growing())
    assert [batch.tolist() for batch in data.train_dataloader()] == model.seen("train")[-1:]


def test_a_lightning_whose_counters_cannot_be_set_is_noticed(tmp_path, monkeypatch):
    def stop(trainer, *_):
        trainer.save_checkpoint(tmp_path / "a.ckpt")
        raise KeyError

    with pytest.raises(KeyError):
        fit(growing(), LambdaCallback(on_train_batch_end=stop), accumulate_grad_batches=2)
    monkeypatch.setattr(follower, "seek", lambda *_: None)
    with pytest.raises(RuntimeError, match=r"batch 0 of epoch 0, but Lightning .* as batch 1"):
        fit(growing(), resume=tmp_path / "a.ckpt", accumulate_grad_batches=2)
