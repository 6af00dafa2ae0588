"""What a resume needs beyond the same batches: random draws, schedulers, and another plan."""

import random

import numpy as np
import pytest
import torch
from integrations.lightning_kit import (
    Model,
    Noisy,
    SaveEverywhere,
    assert_goes_on,
    fit,
)
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.optim import lr_scheduler

from paceline import Mix, NotExact, Plan, PlanChanged, Run, Stream, by_step
from paceline.integrations.lightning import PlanDataModule

pytestmark = pytest.mark.filterwarnings("ignore:You defined a `validation_step` but have no")

NINE = torch.arange(9)
STREAM = Stream(lambda epoch: range(10 * epoch, 10 * epoch + 9))


def data(source=NINE, batch_size=4, seed_steps=False, **bounds):
    plan = Plan(source, batch_size=batch_size, **bounds or {"epochs": 2})
    return PlanDataModule(plan, Plan(NINE, batch_size=9), seed_steps=seed_steps)


def saved_at_the_end(model, folder):
    model.trainer.save_checkpoint(path := folder / "end.ckpt")
    return path


@pytest.mark.parametrize("source", [NINE, STREAM], ids=["indexed", "stream"])
def test_with_seeded_steps_a_model_that_draws_resumes_exactly(source, tmp_path):
    saver = SaveEverywhere(tmp_path, "on_train_batch_end", "on_train_epoch_end")
    whole = fit(data(source, seed_steps=True), saver, kind=Noisy)
    assert len(set(whole.draws)) == 6
    for path, done in saver.saved[:-2]:
        assert_goes_on(whole, done, fit(data(source, seed_steps=True), resume=path, kind=Noisy))


def test_seeded_steps_draw_what_a_run_draws():
    plan = Plan(NINE, batch_size=4, epochs=2, seed=7)
    model = fit(PlanDataModule(plan, seed_steps=True), kind=Noisy)
    with Run(None, plan, {}, progress=False) as run:
        assert model.draws == [model.draw() for _ in run]


def drawing(draw):
    class Drawing(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch + draw(self)

    return Drawing


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("torch", lambda _: torch.rand(())),
        ("np.random", lambda _: np.random.beta(1, 1)),
        ("random", lambda _: random.random()),
    ],
)
def test_a_resume_that_draws_without_seeded_steps_gives_a_warning(name, draw, tmp_path):
    path = saved_at_the_end(fit(data(), kind=drawing(draw), max_epochs=1), tmp_path)
    draw(None)
    with pytest.warns(NotExact, match=f"draws from {name}, .*seed_steps=True"):
        fit(data(), resume=path, kind=drawing(draw))


class Restoring(drawing(lambda _: torch.rand(()))):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["rng"] = torch.get_rng_state()

    def on_load_checkpoint(self, checkpoint):
        torch.set_rng_state(checkpoint["rng"])


def seeded_draw(model):
    torch.manual_seed(model.global_step)
    return torch.rand(())


@pytest.mark.parametrize("kind", [Restoring, drawing(seeded_draw)])
def test_a_model_that_restores_or_seeds_its_generator_resumes_with_no_warning(kind, tmp_path):
    whole = fit(data(), saver := SaveEverywhere(tmp_path, "on_train_batch_end"), kind=kind)
    path, done = saver.saved[3]
    assert_goes_on(whole, done, fit(data(), resume=path, kind=kind))


class Plateau(Model):
    """The validation mean never improves, so the rate halves in each epoch but the first."""

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        return [optimizer], [{"scheduler": scheduler, "monitor": "mean"}]


def test_a_plateau_scheduler_and_early_stopping_miss_no_epoch(tmp_path):
    def job(*callbacks, **flags):
        stopping = EarlyStopping("mean", patience=9)
        return fit(data(batch_size=5, epochs=4), stopping, *callbacks, kind=Plateau, **flags)

    hooks = "on_train_epoch_start", "on_train_batch_end", "on_validation_end", "on_train_end"
    saver, stock = (
        SaveEverywhere(tmp_path, *hooks),
        ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
    )
    whole = job(saver, stock, enable_checkpointing=True)
    assert whole.optimizers().param_groups[0]["lr"] == 0.1 / 8
    for path in [tmp_path / "epoch=1.ckpt", *(path for path, _ in saver.saved[4:9])]:
        resumed = job(resume=path)
        assert resumed.optimizers().param_groups[0]["lr"] == 0.1 / 8
        assert torch.equal(resumed.weight, whole.weight)


class Steady(Model):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.parametrize(
    ("source", "before", "after"),
    [
        (NINE, {"epochs": 3}, {"epochs": 5}),
        (NINE, {"steps": 4}, {"steps": 7}),
        (NINE, {"epochs": 1}, {"epochs": 2, "batch_size": [4, 2]}),
        (Mix({"a": NINE, "b": -NINE}, {"a": 2, "b": 1}), {"samples": 8}, {"samples": 21}),
        (STREAM, {"epochs": 2}, {"epochs": 3}),
        (STREAM, {"steps": 4}, {"steps": 7}),
    ],
)
def test_a_finished_plan_can_be_extended(source, before, after, tmp_path):
    saver = SaveEverywhere(tmp_path, "on_train_batch_end", "on_train_epoch_end")
    first = fit(data(source, **before), saver, kind=Steady)
    whole = fit(data(source, **after), kind=Steady)
    for path, _ in saver.saved[-2:]:
        rest = fit(data(source, **after), resume=path, kind=Steady)
        assert first.seen("train") + rest.seen("train") == whole.seen("train")
        assert torch.equal(rest.weight, whole.weight)


@pytest.mark.parametrize(
    "after", [{"steps": 4}, {"steps": 5}, {"batch_size": by_step({0: 4, 4: 1})}]
)
def test_any_plan_takes_over_whose_finished_steps_are_the_same(after, tmp_path):
    first = fit(data(epochs=2), max_steps=4, kind=Steady)
    after = after | {"epochs": 2}
    rest = fit(data(**after), resume=saved_at_the_end(first, tmp_path), kind=Steady)
    assert first.seen("train") + rest.seen("train") == fit(data(**after)).seen("train")


def test_the_same_trainer_goes_on_under_a_longer_plan(tmp_path):
    model = fit(data(epochs=1))
    model.trainer.fit(model, data(epochs=2), ckpt_path=saved_at_the_end(model, tmp_path))
    assert model.events == fit(data(epochs=2)).events


@pytest.mark.parametrize(
    ("before", "after", "step"),
    [({"samples": 6}, {"samples": 9}, 1), ({"epochs": 2}, {"epochs": 1}, 3)],
)
def test_a_plan_that_would_change_a_finished_step_is_refused(before, after, step, tmp_path):
    path = saved_at_the_end(fit(data(**before)), tmp_path)
    with pytest.raises(PlanChanged, match=f"step {step} is finished but would change"):
        fit(data(**after), resume=path)


@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer, n: lr_scheduler.CosineAnnealingLR(optimizer, n),
        lambda optimizer, n: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=n),
        lambda optimizer, n: lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / n),
    ],
    ids=["cosine", "one cycle", "linear"],
)
def test_under_a_longer_plan_the_rates_are_those_of_its_schedule(schedule, interval, tmp_path):
    class Scheduled(Model):
        def configure_optimizers(self):
            optimizer, trainer = torch.optim.SGD(self.parameters(), lr=0.1), self.trainer
            length = {"step": trainer.estimated_stepping_batches, "epoch": trainer.max_epochs}
            self.rates, scheduler = [], schedule(optimizer, length[interval])
            return [optimizer], [{"scheduler": scheduler, "interval": interval}]

        def on_before_optimizer_step(self, optimizer):
            self.rates.append(optimizer.param_groups[0]["lr"])

    path = saved_at_the_end(fit(data(epochs=2), kind=Scheduled), tmp_path)
    resumed = fit(data(epochs=4), resume=path, kind=Scheduled)
    assert resumed.rates == fit(data(epochs=4), kind=Scheduled).rates[6:]


@pytest.mark.parametrize(("source", "epochs"), [(NINE, 1), (STREAM, 2)])
def test_a_checkpoint_with_only_the_position_and_the_plan_still_resumes(source, epochs, tmp_path):
    path = saved_at_the_end(fit(data(source), max_epochs=epochs), tmp_path)
    checkpoint = torch.load(path)
    state = checkpoint["PlanDataModule"]
    del state["finished"], state["metrics"], state["generators"], state["position"]["closing"]
    state["lengths"] = []
    torch.save(checkpoint, path)
    assert_goes_on(fit(data(source)), 5 * epochs, resumed := fit(data(source), resume=path))
    assert torch.load(saved_at_the_end(resumed, tmp_path))["global_step"] == 6
