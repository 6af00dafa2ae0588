"""One job, written for paceline and for three peers, each to survive preemption as its docs advise.

Each function trains the model in a folder, resumes from what it finds there, and returns only when
the job is done. All save on SIGTERM and every few steps, and keep their workers between epochs.
"""

import shutil
import signal
import sys
from typing import NamedTuple

import lightning
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Trainer, TrainingArguments
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from paceline import InOrder, Plan, Run


class Work(NamedTuple):
    """`model(**batch)` gives a dict with the loss."""

    train: Dataset
    validation: Dataset
    batch_size: int
    epochs: int
    save_every: int
    workers: int

    @property
    def steps(self):
        return self.epochs * len(self.train) // self.batch_size

    def loader(self, kind):
        options = dict(num_workers=self.workers, persistent_workers=True)
        return kind(self.train, self.batch_size, shuffle=True, **options)


def with_paceline(work, folder, model, optimizer):
    plan = Plan(work.train, batch_size=work.batch_size, epochs=work.epochs)
    validation = Plan(work.validation, batch_size=work.batch_size, sampler=InOrder())
    state, every = dict(model=model, optimizer=optimizer), f"{work.save_every} steps"
    with Run(folder, plan, state, checkpoint=every, workers=work.workers, progress=False) as run:
        for step in run:
            loss = model(**step.batch)["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            run.log(loss=loss)
            if step.ends_epoch:
                run.log(val_loss=run.evaluate(lambda batch: model(**batch), validation)["loss"])


def with_lightning(work, folder, model, optimizer):
    """It resumes within an epoch only with a loader that has a state."""

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            self.log("loss", loss := model(**batch)["loss"])
            return loss

        def validation_step(self, batch):
            self.log("val_loss", model(**batch)["loss"])

        def configure_optimizers(self):
            return optimizer

    saver = ModelCheckpoint(
        folder, every_n_train_steps=work.save_every, save_on_exception=True, save_last="link"
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=work.epochs,
        callbacks=saver,
        logger=CSVLogger(folder),
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loaders = work.loader(StatefulDataLoader), DataLoader(work.validation, work.batch_size)
    trainer.fit(Module(), *loaders, ckpt_path="last")


def with_trainer(work, folder, model, optimizer):
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=work.batch_size,
        per_device_eval_batch_size=work.batch_size,
        num_train_epochs=work.epochs,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        eval_strategy="epoch",
        save_steps=work.save_every,
        save_total_limit=3,
        enable_jit_checkpoint=True,
        dataloader_num_workers=work.workers,
        dataloader_persistent_workers=True,
        disable_tqdm=True,
        use_cpu=True,
    )
    datasets = dict(train_dataset=work.train, eval_dataset=work.validation)
    trainer = Trainer(model, arguments, optimizers=(optimizer, None), **datasets)
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, JITCheckpointCallback):
            callback.jit_manager.kill_wait = 0  # or it trains on for 3 s, as no other may
    # Its own choice may be a checkpoint that a kill has cut short. This file is written last.
    whole = (file.parent for file in folder.glob("*/trainer_state.json") if file.stat().st_size)
    newest = max(whole, key=lambda path: int(path.name.removeprefix("checkpoint-")), default=None)
    trainer.train(newest and str(newest))
    if trainer.state.global_step < work.steps:
        sys.exit()


def with_accelerate(work, folder, model, optimizer):
    """It leaves the signal, the step's number and whole checkpoints to the script."""
    options = DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=True)
    accelerator = Accelerator(cpu=True, dataloader_config=options)
    model, optimizer, loader = accelerator.prepare(model, optimizer, work.loader(DataLoader))
    signal.signal(signal.SIGTERM, lambda *_: accelerator.set_trigger())
    if step := max((int(path.name) for path in folder.glob("[0-9]*")), default=0):
        accelerator.load_state(folder / str(step))
    while step < work.steps:
        loader.set_epoch(step // len(loader))
        for batch in loader:
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            if step % len(loader) == 0:
                model.eval()
                with torch.no_grad():
                    batches = DataLoader(work.validation, work.batch_size)
                    print(sum(model(**batch)["loss"] for batch in batches) / len(batches))
                model.train()
            if (is_preempted := accelerator.check_trigger()) or step % work.save_every == 0:
                shutil.move(accelerator.save_state(folder / "draft"), folder / str(step))
            if is_preempted:
                sys.exit()
            if step == work.steps:
                return


TRAINERS = {
    "paceline": with_paceline,
    "Lightning": with_lightning,
    "Trainer": with_trainer,
    "Accelerate": with_accelerate,
}
