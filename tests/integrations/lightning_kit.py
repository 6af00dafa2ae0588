"""A small model that notes what Lightning does with it."""

import os
import random
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from paceline import InOrder, Plan
from paceline.integrations.lightning import PlanDataModule


class Model(lightning.LightningModule):
    """Its samples are their own indices. `events` holds every batch and epoch end, in order."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([0.5, -0.5], dtype=torch.float64))
        self.events = []

    def training_step(self, batch, batch_idx):
        self.events.append(["train", self.current_epoch, batch_idx, batch.tolist()])
        x = batch.double()
        loss = (self.weight[0] * x.sin() + self.weight[1] - x.cos()).square().mean()
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("mean", batch.double().mean(), sync_dist=True)
        self.validated += batch.tolist()

    def test_step(self, batch):
        self.log("mean", batch.double().mean(), sync_dist=True)

    def predict_step(self, batch):
        return batch

    def on_validation_start(self):
        self.validated = []

    def on_validation_epoch_end(self):
        self.events.append(["validate", self.current_epoch, self.validated])

    def on_train_epoch_end(self):
        self.events.append(["end", self.current_epoch])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        by_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        by_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_epoch]

    def seen(self, kind):
        return [event[-1] for event in self.events if event[0] == kind]


class Noisy(Model):
    """It draws from all three global generators, in each step and in the hooks around it."""

    def __init__(self):
        super().__init__()
        self.draws = []

    def draw(self):
        return torch.rand(()).item() + np.random.rand() + random.random()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch + self.draw()

    def training_step(self, batch, batch_idx):
        self.draws.append(self.draw())
        return super().training_step(batch, batch_idx) * self.draws[-1]

    def on_train_epoch_end(self):
        self.events.append(["end", self.draw()])


class Writer(BasePredictionWriter):
    """Notes each batch's predictions, and the indices that it is given for them."""

    def __init__(self):
        super().__init__()
        self.written = []

    def write_on_batch_end(self, trainer, model, prediction, indices, *_):
        self.written.append((prediction.tolist(), indices))


class Steps(Logger):
    """Notes the step at which each name is logged."""

    name = version = "steps"

    def __init__(self):
        super().__init__()
        self.logged = []

    def log_metrics(self, metrics, step=None):
        self.logged += [(name, step) for name in metrics if name != "epoch"]

    def log_hyperparams(self, params):
        pass


class SaveEverywhere(lightning.Callback):
    """Saves in each of these hooks. `saved` holds each path, and how many events came before."""

    def __init__(self, folder, *hooks):
        self.folder, self.saved = Path(folder), []
        for hook in hooks:
            setattr(self, hook, partial(self.save, hook))

    def save(self, hook, trainer, model, *_):
        path = self.folder / f"{len(self.saved)}.ckpt"
        trainer.save_checkpoint(path, weights_only=False)
        # The model's own epoch-end hook follows this one, and belongs to the same moment.
        self.saved.append((path, len(model.events) + (hook == "on_train_epoch_end")))


def trainer_with(*callbacks, **flags):
    quiet = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return lightning.Trainer(callbacks=list(callbacks), **quiet | flags)


def fit(data, *callbacks, resume=None, kind=Model, **flags):
    model = kind()
    trainer_with(*callbacks, **flags).fit(model, data, ckpt_path=resume, weights_only=True)
    return model


def assert_goes_on(whole, done, resumed):
    assert resumed.events == whole.events[done:]
    assert torch.equal(resumed.weight, whole.weight)


def uneven_data(**options):
    """On two ranks, its batches are uneven, even, and in the end too short."""
    plan = Plan(torch.arange(9), batch_size=[3, 4], epochs=2)
    return PlanDataModule(plan, Plan(torch.arange(5), batch_size=4, sampler=InOrder()), **options)


def jobs_of_one_rank(folder, resume, rank):
    """A whole job, one resumed from `resume`, and one from each of the first's checkpoints."""
    os.environ["LOCAL_RANK"] = str(rank)  # tells Lightning that the ranks are started already

    def ranks():
        return {"strategy": DDPStrategy(cluster_environment=LightningEnvironment()), "devices": 2}

    def noisy():
        data, saver = (
            uneven_data(seed_steps=True),
            SaveEverywhere(folder / "noisy", "on_train_batch_end"),
        )
        draws = fit(data, saver, kind=Noisy, **ranks()).draws
        resumed = fit(data, kind=Noisy, resume=saver.saved[1][0], **ranks())
        return SimpleNamespace(draws=draws, resumed_draws=resumed.draws)

    def written():
        data = uneven_data(predict=Plan(torch.arange(5), batch_size=4))
        trainer_with(writer := Writer(), **ranks()).predict(Model(), data)
        return writer.written

    def job(*callbacks, resume=None):
        model = fit(uneven_data(), *callbacks, resume=resume, **ranks())
        return SimpleNamespace(
            events=model.events,
            batches=model.seen("train"),
            validated=model.seen("validate"),
            weight=model.weight.tolist(),
            mean=float(model.trainer.callback_metrics.get("mean", torch.nan)),
        )

    saver = SaveEverywhere(folder, "on_train_batch_end", "on_train_epoch_end")
    return SimpleNamespace(
        whole=job(saver),
        from_one_rank=job(resume=resume),
        resumed=[(path, done, job(resume=path)) for path, done in saver.saved],
        noisy=noisy(),
        written=written(),
    )
