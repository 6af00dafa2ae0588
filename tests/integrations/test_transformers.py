import inspect
import json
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
import trl
from support import processes, until
from support.reruns import Forked
from support.trainers import logs, make, weights
from torch.utils.data import DataLoader, IterableDataset
from transformers import EarlyStoppingCallback, TrainerCallback

from paceline import Control, Packed, Plan, Run
from paceline.integrations.transformers import private, train
from paceline.rerun.verify.check import verify
from paceline.run import reruns
from paceline.run.between_steps import _POLL
from paceline.store.commands import SentCommand

assert trl.SFTTrainer and trl.DPOTrainer  # which imports them, once for all forks


@pytest.fixture(autouse=True)
def forked(monkeypatch):
    """Children come from this process, which has spent seconds on importing the trainers."""
    monkeypatch.setattr(processes, "_CONTEXT", multiprocessing.get_context("fork"))
    reruns.current.cache_clear()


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
        if ours.args.world_size > 1:  # these are means over microbatches, which are dealt otherwise
            own, other = (
                {k: row.get(k) for k in ("step", "epoch", "loss")} for row in (own, other)
            )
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
    "stream": ("Trainer", dict(data=lambda rows: rows.to_iterable_dataset(), max_steps=5)),
    "schedule-free": ("Trainer", dict(optim="schedule_free_adamw", **EVALUATED)),
    "own seed": ("Trainer", dict(data_seed=1, dataloader_num_workers=1)),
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
        for case in ("evaluated", "packed", "peft", "preferences"):
            kind, options = CASES[case]
            assert_alike(kind, tmp_path / case, **options | dict(per_device_train_batch_size=2))
        trainer = make("DPO", tmp_path / "out", per_device_train_batch_size=2)
        plan = Plan(
            trainer.train_dataset, batch_size=[5, 1], steps=7, collate=trainer.data_collator
        )
        assert (
            trainer.args.world_size == 2 and train(trainer, tmp_path / "odd", plan).next_step == 7
        )
        return weights(trainer).tolist()

    first, second = processes.on_ranks(2, on_rank)
    assert first == second


class Draws(TrainerCallback):
    def on_epoch_begin(self, *_, **__):
        torch.rand(1)


def killed_at(step, trainer, path):
    def kill():
        until((path / f"checkpoints/step-{step // 2 * 2:06}").exists)
        os.kill(os.getpid(), signal.SIGKILL)

    trainer.add_callback(At(step, kill))
    process = multiprocessing.get_context("fork").Process(target=train, args=(trainer, path))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Trainer", dict(train_sampling_strategy="group_by_length", data_seed=1, lora=True)),
        ("Trainer", dict(data=lambda rows: rows.to_iterable_dataset(), max_steps=6)),
        ("Trainer", dict(optim="schedule_free_adamw", dataloader_drop_last=True, **EVALUATED)),
        ("SFT", dict(neftune_noise_alpha=5)),
        ("DPO", dict(sync_ref_model=True, ref_model_sync_steps=2, disable_dropout=False)),
    ],
)
def test_a_kill_in_mid_epoch_resumes_bit_for_bit_on_other_workers(kind, options, tmp_path):
    options = options | dict(dropout=0.3, save_strategy="steps", save_steps=2, logging_steps=3)
    whole = make(kind, tmp_path / "a", callbacks=[Draws()], **options)
    history = train(whole, tmp_path / "whole").history()
    killed_at(5, make(kind, tmp_path / "b", callbacks=[Draws()], **options), tmp_path / "run")
    options |= dict(dataloader_num_workers=1, callbacks=[Draws(), Events()])
    resumed = make(kind, tmp_path / "b", **options)
    run = train(resumed, tmp_path / "run")
    assert resumed.pop_callback(Events).seen[1:3] == [("on_train_begin", 4), ("on_epoch_begin", 4)]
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
    for is_gone in (False, True):  # the second time, it has stopped already
        if is_gone:
            shutil.rmtree(tmp_path / "b")
        run = train(resumed := trainer("b"), tmp_path / "run")
        assert (run.status, run.next_step, resumed.state.global_step) == ("stopped", 6, 6)
        assert torch.equal(weights(resumed), best[0])
    assert [row["eval_error"] for row in run.history()] == [5, 1, 2, 3, 4, 6]


def steered(trainer, path, commands, **options):
    """Commands come from outside, each in the step after which so many are done."""

    def send(given):
        token = json.loads((path / "lock").read_text())["token"]
        for command, arguments in given:
            SentCommand(path / "commands", token, command, arguments, 60)
        time.sleep(_POLL)  # or a quick step would end before the run looks for commands

    for step, given in commands.items():
        trainer.add_callback(At(step, lambda given=given: send(given)))
    return train(trainer, path, **options)


def test_the_trainers_logs_show_the_rate_that_was_set_and_the_steps_of_a_new_plan(tmp_path):
    trainer, used = make("Trainer", tmp_path / "run/out", logging_steps=1), []
    trainer.add_callback(At(2, lambda: used.append(weights(trainer))))
    trainer.add_callback(At(3, lambda: used.append(weights(trainer))))
    commands = {
        2: [("set", {"lr": 0.0})],
        3: [("set", {"lr": None}), ("replan", {"batch_size": 5, "epochs": 3})],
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
    skip = "skip", {"steps": [[3, 4]]}
    steered(early, tmp_path / "early", {1: [skip]})
    commands = {5: [skip, ("rewind", {"step": 3})]}
    steered(late, tmp_path / "late", commands, checkpoint="3 steps")
    assert torch.equal(weights(late), weights(early)) and logs(late) == logs(early)
    assert not torch.equal(weights(late), weights(plain))


def test_a_step_that_microbatches_do_not_divide_has_the_gradient_of_its_whole_batch(tmp_path):
    trainers = [make("DPO", tmp_path, per_device_train_batch_size=size) for size in (4, 5)]
    for trainer in trainers:
        data = trainer.train_dataset.select(range(10))
        train(trainer, None, Plan(data, batch_size=5, collate=trainer.data_collator))
    torch.testing.assert_close(*map(weights, trainers), atol=2e-5, rtol=0)


def test_seed_decides_the_dropout_and_data_seed_the_order(tmp_path):
    def losses(**options):
        run = train(make("Trainer", tmp_path, max_steps=1, **options), None)
        return run.history()[0]["loss"]

    assert losses(seed=1, data_seed=5) == losses(seed=2, data_seed=5) != losses(seed=1)
    assert losses(seed=1, data_seed=5, dropout=0.3) != losses(seed=2, data_seed=5, dropout=0.3)


def test_a_resume_under_another_hyperparameter_says_so(tmp_path):
    steered(make("DPO", tmp_path / "out"), tmp_path / "run", {1: [("stop", {})]})
    with pytest.raises(Warning, match="beta"):
        train(make("DPO", tmp_path / "out", beta=0.5), tmp_path / "run")


def test_packed_documents_train_as_separate_ones_and_only_the_adapter_is_saved(tmp_path):
    options = dict(lora=True, per_device_train_batch_size=21, num_train_epochs=2)
    apart = make("Trainer", tmp_path / "apart", **options)
    packed = make("Trainer", tmp_path / "run", data=lambda r: Packed(r, 16, split=False), **options)
    with pytest.raises(ValueError, match=r"on Packed sequences .* attend to each other"):
        train(packed, tmp_path / "run")
    packed.data_collator = transformers.default_data_collator
    apart.train()
    train(packed, tmp_path / "run")  # which is its output_dir too
    torch.testing.assert_close(weights(packed), weights(apart), atol=2e-5, rtol=0)
    saved = torch.load(Control(tmp_path / "run").checkpoints()[0].path / "state.pt")["model"]
    assert {"lora" in name for name, value in saved.items() if torch.is_tensor(value)} == {True}


def test_a_model_that_lets_packed_documents_see_each_other_is_refused(tmp_path):
    config = transformers.BloomConfig(vocab_size=32, hidden_size=16, n_layer=1, n_head=2)
    arguments = transformers.TrainingArguments(tmp_path / "out", use_cpu=True)
    data = transformers.default_data_collator, Packed([[5, 6, 7], [8, 9]], 8)
    trainer = transformers.Trainer(transformers.BloomForCausalLM(config), arguments, *data)
    with pytest.raises(ValueError, match=r"BloomForCausalLM on Packed .* ignores position_ids"):
        train(trainer, tmp_path / "run")


SCRIPT = """
import os
import torch
if torch.distributed.is_initialized():
    rank = str(torch.distributed.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
from support.trainers import make
from paceline.integrations.transformers import train

trainer = make({kind!r}, "out", dropout=0.3, save_strategy="steps", save_steps=2, **{options})
{edit}
train(trainer, "run")
"""
POISON = """
collate = trainer.data_collator

def poisoned(samples):
    batch = collate(samples)
    if any(sample["input_ids"] == trainer.train_dataset[20]["input_ids"] for sample in samples):
        batch["labels"][0, -1] = 99
    return batch

trainer.data_collator = poisoned
"""


def test_verify_finds_a_trainer_exact_and_leaves_its_output_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT.format(kind="SFT", options={}, edit=""))
    assert verify(Forked(), 5), capsys.readouterr().out
    assert not list(Path("out").iterdir()) and not Path("run").exists()


def test_debug_names_the_sample_with_a_label_out_of_range(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = dict(train_sampling_strategy="sequential")
    Path("train.py").write_text(SCRIPT.format(kind="Trainer", options=options, edit=POISON))
    assert Forked().train() == 1
    before = {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}
    report = Forked().debug()
    assert (report["step"], report["samples"], report["origin"]["phase"]) == (2, [20], "forward")
    assert before and before == {path: path.stat().st_mtime_ns for path in Path("out").rglob("*")}


NAN = """
compute, last = trainer.compute_loss, trainer.train_dataset[20]["input_ids"]

def spoilt(model, batch, **options):
    has_last = any(row[row > 0].tolist() == last for row in batch["input_ids"])
    return compute(model, batch, **options) * (float("nan") if has_last else 1)

trainer.compute_loss = spoilt
"""


def test_on_two_ranks_debug_names_a_sample_of_a_batch_that_is_filled_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = dict(train_sampling_strategy="sequential", per_device_train_batch_size=2)
    Path("train.py").write_text(SCRIPT.format(kind="Trainer", options=options, edit=NAN))
    assert Forked(ranks=2).train() == 0
    report = Forked(ranks=2).debug()
    assert (report["step"], report["samples"], report["repeats"]) == (2, [20], True)


class Steps(IterableDataset):
    def __init__(self, run):
        self.run = run

    def __iter__(self):
        return ({"input_ids": step.batch[0].tolist()} for step in self.run)


@pytest.mark.parametrize("wrap", [lambda run: run, Steps], ids=["itself", "in a dataset"])
def test_a_run_is_refused_as_the_dataset_of_a_trainer_or_a_loader(wrap, tmp_path):
    with Run(None, Plan(torch.full((40, 3), 2), batch_size=1), {}) as run:
        trainer = make("Trainer", tmp_path, data=lambda _: wrap(run), max_steps=2)
        with pytest.raises(TypeError, match="a Run is not a dataset"):
            trainer.train()
        with pytest.raises(TypeError, match="a Run is not a dataset"):
            next(iter(trainer.accelerator.prepare(DataLoader(wrap(run)))))
    assert run.next_step == 0


@pytest.mark.parametrize("name", [*private.REPLACED, "get_train_dataloader"])
def test_a_method_of_a_subclass_that_would_not_be_called_is_refused(name, tmp_path):
    def method(self): ...

    trainer, method.__qualname__ = make("Trainer", tmp_path), name
    trainer.__class__ = type("Own", (transformers.Trainer,), {name: method})
    with pytest.raises(ValueError, match=f"^{name} cannot be used in a run"):
        train(trainer, None)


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


def test_data_parallel_split_batches_and_an_epoch_cut_short_are_refused(tmp_path):
    parallel, split, cut = (make("Trainer", tmp_path) for _ in range(3))
    parallel.args._n_gpu, split.args.accelerator_config.split_batches = 2, True
    cut.add_callback(At(1, lambda: setattr(cut.control, "should_epoch_stop", True)))
    for trainer, name in [(parallel, "DataParallel"), (split, "split_"), (cut, "should_epoch_")]:
        with pytest.raises(ValueError, match=f"{name}.* cannot be used in a run"):
            train(trainer, None)


def test_the_arguments_that_only_the_replaced_loop_reads_are_all_accounted_for():
    """A new one in a later transformers would be ignored, and fails here."""
    replaced = [*private.REPLACED, "_get_dataloader"]
    source = "".join(inspect.getsource(getattr(transformers.Trainer, name)) for name in replaced)
    names = {field.name for field in fields(transformers.TrainingArguments)}
    ours = "".join(path.read_text() for path in Path(private.__file__).parent.glob("*.py"))
    unread = {name for name in names & set(re.findall(r"args\.(\w+)", source)) if name not in ours}
    assert unread == {"dataloader_persistent_workers"}  # a run's workers always are


SOURCE = inspect.getsource(transformers.trainer) + inspect.getsource(trl.trainer.sft_trainer)
USED = set(re.findall(r'(?:trainer\.|")(_[a-z_]+)', inspect.getsource(private)))


@pytest.mark.parametrize("name", sorted(USED - {"_trainer"}))
def test_each_private_name_is_still_the_trainers(name):
    assert re.search(rf"self\.{name}\b", SOURCE)


def test_no_other_file_uses_a_private_name_of_the_trainers():
    for path in set(Path(private.__file__).parent.glob("*.py")) - {Path(private.__file__)}:
        assert not re.findall(r"(?:trainer|args|accelerator|state)\._\w+", path.read_text())
