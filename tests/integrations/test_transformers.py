import inspect
import multiprocessing
import os
import re
import shutil
import signal
import time
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import transformers
from support.processes import on_ranks
from support.trainers import logs, make, weights
from transformers import EarlyStoppingCallback, TrainerCallback

from paceline import InOrder, Packed, Plan, Trainable
from paceline.integrations.transformers import private, train


class Events(TrainerCallback):
    def __init__(self):
        self.seen = []

    def __getattribute__(self, name):
        if not name.startswith("on_"):
            return super().__getattribute__(name)
        return lambda args, state, control, **_: self.seen.append((name, state.global_step))


class At(TrainerCallback):
    """Calls a function when so many steps are done, the first time."""

    def __init__(self, step, function):
        self.step, self.function = step, function

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            self.step = None
            self.function()


def assert_alike(kind, folder, **options):
    options = {"train_sampling_strategy": "sequential"} | options
    theirs, ours = (make(kind, folder / n, callbacks=[Events()], **options) for n in "ab")
    first = weights(ours)
    theirs.train()
    run = train(ours, folder / "run")
    assert (weights(ours) - first).abs().max() > 5e-3
    torch.testing.assert_close(weights(ours), weights(theirs), atol=2e-5, rtol=0)
    assert run.status == "finished" and run.next_step == ours.state.global_step
    assert ours.pop_callback(Events).seen == theirs.pop_callback(Events).seen
    for own, other in zip(logs(ours), logs(theirs), strict=True):
        assert own.pop("epoch") == pytest.approx(other.pop("epoch"), abs=0.15)
        if ours.args.world_size > 1:  # these are means over microbatches, which are dealt otherwise
            own, other = ({k: row.get(k) for k in ("step", "loss")} for row in (own, other))
        assert own == pytest.approx(other, abs=1e-4)


EVALUATED = dict(eval_strategy="steps", eval_steps=2, save_strategy="steps", save_steps=2)
CASES = {
    "evaluated": ("Trainer", dict(
        eval_on_start=True, include_num_input_tokens_seen="all", **EVALUATED
    )),
    "by epoch": ("Trainer", dict(
        eval_strategy="epoch", save_strategy="epoch", num_train_epochs=1.5
    )),
    "drop_last": ("Trainer", dict(dataloader_drop_last=True, label_smoothing_factor=0.1)),
    "plateau": ("Trainer", dict(
        lr_scheduler_type="reduce_lr_on_plateau", lr_scheduler_kwargs={"patience": 0},
        metric_for_best_model="loss", max_grad_norm=0, **EVALUATED,
    )),
    "stream": ("Trainer", dict(data=lambda rows: rows.to_iterable_dataset(), max_steps=2)),
    "bf16": ("Trainer", dict(bf16=True, activation_checkpointing=True)),
    "completions": ("SFT", {}),
    "packed": ("SFT", dict(packing=True, max_length=16, per_device_train_batch_size=2)),
    "peft": ("SFT", dict(lora=True)),
    "preferences": ("DPO", {}),
    "preferences with peft": ("DPO", dict(lora=True)),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_weights_logs_and_callbacks_are_those_of_the_trainers_own_train(case, tmp_path):
    kind, options = CASES[case]
    assert_alike(kind, tmp_path, **options)


def test_on_two_ranks_the_weights_are_the_trainers_and_an_odd_batch_trains(tmp_path):
    def on_rank(rank):
        os.environ.update(
            RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2"
        )
        for kind, lora in [("Trainer", False), ("SFT", True), ("DPO", False)]:
            assert_alike(kind, tmp_path / kind, lora=lora, per_device_train_batch_size=2)
        trainer = make("DPO", tmp_path / "out", per_device_train_batch_size=2)
        plan = Plan(
            trainer.train_dataset, batch_size=[5, 1], steps=7, collate=trainer.data_collator
        )
        assert (
            trainer.args.world_size == 2 and train(trainer, tmp_path / "odd", plan).next_step == 7
        )
        return weights(trainer).tolist()

    first, second = on_ranks(2, on_rank)
    assert first == second


def killed_at(step, trainer, path):
    class Saved(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            while (
                state.global_step == step
                and not (path / f"checkpoints/step-{step // 2 * 2:06}").exists()
            ):
                time.sleep(0.01)
            if state.global_step == step:
                os.kill(os.getpid(), signal.SIGKILL)

    trainer.add_callback(Saved())
    process = multiprocessing.get_context("fork").Process(target=train, args=(trainer, path))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SFT", dict(neftune_noise_alpha=5)),
        ("DPO", dict(sync_ref_model=True, ref_model_sync_steps=2, disable_dropout=False)),
    ],
)
def test_a_kill_in_mid_epoch_resumes_bit_for_bit_on_other_workers(kind, options, tmp_path):
    options |= dict(dropout=0.3, save_strategy="steps", save_steps=2, logging_steps=3)
    whole = make(kind, tmp_path / "a", **options)
    history = train(whole, tmp_path / "whole").history()
    killed_at(5, make(kind, tmp_path / "b", **options), tmp_path / "run")
    resumed = make(kind, tmp_path / "b", dataloader_num_workers=1, callbacks=[Events()], **options)
    run = train(resumed, tmp_path / "run")
    assert ("on_train_begin", 4) in resumed.pop_callback(Events).seen
    assert torch.equal(weights(resumed), weights(whole))
    assert logs(resumed)[:-1] == logs(whole)[:-1]
    assert logs(resumed)[-1] == pytest.approx(logs(whole)[-1])
    assert [row["loss"] for row in run.history()] == [row["loss"] for row in history]


def test_early_stopping_and_the_best_model_survive_a_resume(tmp_path):
    def trainer(name):
        options = EVALUATED | dict(eval_steps=1, load_best_model_at_end=True, save_total_limit=1)
        scores = [5, 1, 2, 3, 4, 6, 7, 8, 9]
        callbacks = [EarlyStoppingCallback(4)]
        made = make(
            "Trainer",
            tmp_path / name,
            dropout=0.3,
            callbacks=callbacks,
            num_train_epochs=3,
            metric_for_best_model="error",
            greater_is_better=False,
            **options,
        )
        made.compute_metrics = lambda _: {"error": scores[made.state.global_step - 1]}
        return made

    whole, best = trainer("a"), []
    whole.add_callback(At(2, lambda: best.append(weights(whole))))
    train(whole, tmp_path / "whole")
    killed_at(5, trainer("b"), tmp_path / "run")
    for _ in range(2):  # the second time, it has stopped already
        run = train(resumed := trainer("b"), tmp_path / "run")
        assert (run.status, run.next_step, resumed.state.global_step) == ("stopped", 6, 6)
        assert torch.equal(weights(resumed), best[0])
    assert [row["eval_error"] for row in run.history()] == [5, 1, 2, 3, 4, 6]
    shutil.rmtree(tmp_path / "b/checkpoint-2")
    with pytest.raises(FileNotFoundError, match="checkpoint-2, which is gone"):
        train(trainer("b"), tmp_path / "run")


def steered(trainer, path, commands, **options):
    """Each command is given to the run, as the loop could, when so many steps are done."""

    def give(command):
        frames = (frame.frame.f_locals for frame in inspect.stack(0))
        command(next(names["run"] for names in frames if "progress" in names and "run" in names))

    for step, command in commands.items():
        trainer.add_callback(At(step, lambda command=command: give(command)))
    return train(trainer, path, **options)


def test_the_trainers_logs_show_the_rate_that_was_set_and_the_steps_of_a_new_plan(tmp_path):
    trainer, used = make("Trainer", tmp_path / "out", logging_steps=1), []
    trainer.add_callback(At(2, lambda: used.append(weights(trainer))))
    trainer.add_callback(At(3, lambda: used.append(weights(trainer))))
    commands = {
        2: lambda run: run.set(lr=0.0),
        3: lambda run: (run.set(lr=None), run.replan(batch_size=5, epochs=3)),
    }
    run = steered(trainer, tmp_path / "run", commands)
    rows = logs(trainer)[:-1]
    assert torch.equal(*used) and rows[2]["learning_rate"] == 0
    assert [row["step"] for row in rows] == list(range(1, 14)) and trainer.state.max_steps == 13
    assert rows[-1]["learning_rate"] == pytest.approx(0.002) and rows[-1]["epoch"] == 3
    assert [row["loss"] for row in run.history()] == pytest.approx([row["loss"] for row in rows])


def test_a_rewind_and_a_skip_give_the_run_that_skipped_in_time(tmp_path):
    early, late = (make("SFT", tmp_path / name, dropout=0.3) for name in "ab")
    plain = make("SFT", tmp_path / "c", dropout=0.3)
    train(plain, None)
    steered(early, tmp_path / "early", {1: lambda run: run.skip(steps=[3])})
    commands = {5: lambda run: (run.skip(steps=[3]), run.rewind(3))}
    steered(late, tmp_path / "late", commands, checkpoint="3 steps")
    assert torch.equal(weights(late), weights(early)) and logs(late) == logs(early)
    assert not torch.equal(weights(late), weights(plain))


def test_a_step_that_microbatches_do_not_divide_has_the_gradient_of_its_whole_batch(tmp_path):
    trainers = [make("DPO", tmp_path, per_device_train_batch_size=size) for size in (4, 5)]
    for trainer in trainers:
        data = trainer.train_dataset.select(range(20))
        plan = Plan(data, batch_size=5, sampler=InOrder(), collate=trainer.data_collator)
        trainer.add_callback(At(3, lambda own=trainer: setattr(own, "third", weights(own))))
        train(trainer, None, plan)
    torch.testing.assert_close(*(trainer.third for trainer in trainers), atol=2e-5, rtol=0)


def test_packed_documents_train_in_the_folder_of_the_output_and_save_only_the_adapter(tmp_path):
    trainer = make(
        "Trainer", tmp_path / "run", lora=True, data=lambda rows: Packed(rows, 16), **EVALUATED
    )
    trainer.data_collator, trainer.args.eval_strategy = transformers.default_data_collator, "no"
    run = train(trainer, tmp_path / "run", state={"model": Trainable(trainer.model)})
    saved = torch.load(next(run.path.glob("checkpoints/step-000002/state.pt")))["model"]
    assert run.status == "finished" and all("lora" in name for name in saved if "weight" in name)


@pytest.mark.parametrize(
    "changed",
    [
        {"deepspeed": "zero.json"},
        {"fsdp": True},
        {"auto_find_batch_size": True},
        {"ignore_data_skip": True},
        {"resume_from_checkpoint": "out/checkpoint-1"},
        {"enable_jit_checkpoint": True},
        {"dataloader_in_order": False},
        {"dataloader_prefetch_factor": 4},
        {"train_sampling_strategy": "batch_rebalance"},
        {"optim": transformers.training_args.OptimizerNames.LOMO},
    ],
    ids=lambda changed: next(iter(changed)),
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(changed, tmp_path):
    trainer = make("Trainer", tmp_path)
    vars(trainer.args).update(changed)
    with pytest.raises(ValueError, match=f"^{next(iter(changed))}.* cannot be used in a run"):
        train(trainer, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_arguments_that_only_the_replaced_loop_reads_are_all_accounted_for():
    """A new one in a later transformers would be ignored, and fails here."""
    replaced = ["_inner_training_loop", "_run_epoch", "_get_dataloader", "_clip_grad_norm"]
    source = "".join(inspect.getsource(getattr(transformers.Trainer, name)) for name in replaced)
    names = {field.name for field in fields(transformers.TrainingArguments)}
    ours = "".join(path.read_text() for path in Path(private.__file__).parent.glob("*.py"))
    unread = {name for name in names & set(re.findall(r"args\.(\w+)", source)) if name not in ours}
    assert unread == {"dataloader_persistent_workers", "fp16"}  # always so; only for SageMaker


@pytest.mark.parametrize("name", [*private.METHODS, *private.TOTALS, "_tr_loss", "_metrics"])
def test_each_private_name_is_still_the_trainers(name):
    import trl

    source = inspect.getsource(transformers.trainer) + inspect.getsource(trl.trainer.sft_trainer)
    assert f"self.{name}" in source
