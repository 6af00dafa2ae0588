import multiprocessing
import pickle
from functools import partial

import lightning
import pytest
import torch
from integrations.lightning_kit import (
    Model,
    SaveEverywhere,
    Steps,
    assert_goes_on,
    fit,
    jobs_of_one_rank,
    trainer_with,
    uneven_data,
)
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from support.processes import on_ranks

from paceline import InOrder, Plan, PlanChanged, Stream
from paceline.data.plan.plan import feed_of
from paceline.integrations.lightning import PlanDataModule

pytestmark = [
    pytest.mark.filterwarnings("ignore:You defined a `validation_step` but have no"),
    pytest.mark.filterwarnings("error:.*(max_epochs|not resumable)"),
]

NINE = torch.arange(9)
HOOKS = (
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
    "on_train_end",
)


def stream(length=None):
    return Stream(lambda epoch: range(10 * epoch, 10 * epoch + 5 + epoch), length)


PLANS = {
    "growing batches": lambda: Plan(NINE, batch_size=[2, 4, 9], epochs=3),
    "shrinking batches": lambda: Plan(NINE, batch_size=[5, 2], epochs=2),
    "bounded by steps": lambda: Plan(NINE, batch_size=4, steps=5),
    "spanning epochs": lambda: Plan(NINE, batch_size=4, epochs=2, span_epochs=True),
    "counted stream": lambda: Plan(stream("count"), batch_size=2, epochs=2),
    "unknown stream": lambda: Plan(stream(), batch_size=2, epochs=2),
    "unknown stream bounded by steps": lambda: Plan(stream(), batch_size=2, steps=5),
    "unknown stream that ends with its steps": lambda: Plan(stream(), batch_size=3, steps=4),
}


def data_for(name="growing batches", validate=True, **options):
    validation = Plan(torch.arange(3), batch_size=2, sampler=InOrder()) if validate else None
    return PlanDataModule(PLANS[name](), validation, **options)


@pytest.mark.parametrize("name", PLANS)
def test_the_trainer_follows_the_plan_and_ends_with_it(name):
    plan, expected = PLANS[name](), []
    batches = [batch.tolist() for batch in plan.loader()]
    timeline = feed_of(plan).timeline
    for number, epoch in enumerate(map(timeline.epoch, range(timeline.epochs))):
        own = batches[epoch.first_step :][: epoch.steps]
        expected += [["train", number, index, batch] for index, batch in enumerate(own)]
        expected += [["validate", number, [0, 1, 2]], ["end", number]]
    assert fit(data_for(name)).events == expected


@pytest.mark.parametrize("name", PLANS)
def test_a_checkpoint_from_any_hook_resumes_exactly(name, tmp_path):
    saver = SaveEverywhere(tmp_path, *HOOKS)
    whole = fit(data_for(name), saver)
    for path, done in saver.saved:
        assert_goes_on(whole, done, fit(data_for(name), resume=path))


@pytest.mark.parametrize(
    "flags",
    [
        {"limit_val_batches": 0},
        {"limit_val_batches": 0, "limit_train_batches": 2},
        {"max_steps": 100, "max_epochs": 3},
        {"val_check_interval": 0.5},
        {"val_check_interval": 2, "check_val_every_n_epoch": None},
        {"check_val_every_n_epoch": 2},
    ],
    ids=str,
)
def test_resuming_is_exact_under_the_trainers_own_flags(flags, tmp_path):
    saver = SaveEverywhere(tmp_path, "on_train_batch_end", "on_validation_end")
    whole = fit(data_for(), saver, **flags)
    for path, done in saver.saved:
        assert_goes_on(whole, done, fit(data_for(), resume=path, **flags))


def test_batches_whose_gradients_had_no_update_yet_are_done_again(tmp_path):
    saver = SaveEverywhere(tmp_path, "on_train_batch_end")
    whole = fit(data_for(), saver, accumulate_grad_batches=2)
    finished = [0, 2, 2, 4, 5, 5, 7, 8, 9]  # epochs of 5, 3 and 1 batches
    for (path, _), done in zip(saver.saved, finished, strict=True):
        resumed = fit(data_for(), resume=path, accumulate_grad_batches=2)
        assert resumed.seen("train") == whole.seen("train")[done:]
        assert torch.equal(resumed.weight, whole.weight)


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("when", [{"every_n_train_steps": 1}, {}], ids=["steps", "epochs"])
def test_lightnings_own_checkpoints_resume_exactly(when, validate, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    whole = fit(data_for(validate=validate), saver, enable_checkpointing=True)
    for step in range(1, 10) if when else (5, 8, 9):
        resumed = fit(data_for(validate=validate), resume=tmp_path / f"step={step}.ckpt")
        assert resumed.seen("train") == whole.seen("train")[step:]
        assert torch.equal(resumed.weight, whole.weight)


@pytest.mark.parametrize("name", ["shrinking batches", "unknown stream bounded by steps"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_chain_of_jobs_that_each_make_one_update_equals_one_job(name, accumulate, tmp_path):
    whole = fit(data_for(name), accumulate_grad_batches=accumulate)
    seen, path = [], None
    for steps in range(1, whole.global_step + 1):
        part = fit(data_for(name), resume=path, max_steps=steps, accumulate_grad_batches=accumulate)
        part.trainer.save_checkpoint(path := tmp_path / f"{steps}.ckpt")
        seen += part.seen("train")
    assert seen == whole.seen("train")
    assert torch.equal(part.weight, whole.weight)


@pytest.mark.parametrize("hook", ["on_before_backward", "on_validation_batch_end"])
def test_the_work_that_an_exception_cut_short_is_done_again(hook, tmp_path):
    def fail(trainer, *_):
        if trainer.current_epoch == 1:
            raise KeyError

    failing = LambdaCallback(**{hook: fail})
    with pytest.warns(match="ckpt_path"), pytest.raises(KeyError):
        fit(data_for(), failing, OnExceptionCheckpoint(tmp_path), enable_checkpointing=True)
    done = 7 if hook == "on_before_backward" else 10
    assert_goes_on(fit(data_for()), done, fit(data_for(), resume=tmp_path / "on_exception.ckpt"))


def test_loggers_get_the_same_steps_after_a_resume(tmp_path):
    saver, whole = SaveEverywhere(tmp_path, *HOOKS[2:5]), Steps()
    fit(data_for(), saver, logger=whole, log_every_n_steps=1)
    for path, _ in saver.saved[:-3]:
        fit(data_for(), resume=path, logger=(resumed := Steps()), log_every_n_steps=1)
        assert resumed.logged == whole.logged[-len(resumed.logged) :]


def test_a_trainer_that_was_stopped_goes_on_in_a_second_fit():
    data, model, trainer = data_for(validate=False), Model(), trainer_with(max_steps=2)
    trainer.fit(model, data)
    trainer.fit_loop.epoch_loop.max_steps = -1
    trainer.fit(model, data)
    assert model.seen("train") == fit(data_for()).seen("train")


def test_a_stop_in_mid_epoch_is_not_taken_for_the_epochs_end(tmp_path):
    def stop(trainer, *_):
        trainer.should_stop = trainer.global_step == 7  # in the last epoch

    stopper = LambdaCallback(on_train_batch_end=stop)
    data = partial(PlanDataModule, Plan(NINE, batch_size=2, epochs=2))
    first = fit(data(), stopper)
    first.trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    second = fit(data(), resume=path)
    assert len(first.seen("train")) == 7
    assert first.seen("train") + second.seen("train") == fit(data()).seen("train")


def test_manual_optimization_with_two_updates_a_step_follows_and_resumes(tmp_path):
    class Twice(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            self.optimizers().step()
            self.zero_grad()

    saver = SaveEverywhere(tmp_path, "on_train_batch_end")
    trainer_with(saver).fit(whole := Twice(), data_for())
    assert whole.seen("train") == fit(data_for()).seen("train")
    path, done = saver.saved[6]
    trainer_with().fit(resumed := Twice(), data_for(), ckpt_path=path)
    assert_goes_on(whole, done, resumed)


def test_a_new_trainer_starts_the_plan_afresh():
    data = data_for()
    assert fit(data).events == fit(data).events != []


def test_a_trainer_with_every_default_follows_the_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Model()
    lightning.Trainer(accelerator="cpu").fit(model, data_for())
    assert model.events[1:] == fit(data_for()).events  # the first is the sanity check
    (path,) = tmp_path.rglob("*.ckpt")
    assert path.name == "epoch=2-step=9.ckpt"


def test_one_cycle_ends_on_the_last_step_of_epochs_that_shrink():
    class Scheduled(Model):
        def training_step(self, batch, batch_idx):
            self.rate = self.optimizers().param_groups[0]["lr"]
            return super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters())
            steps = self.trainer.estimated_stepping_batches
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    plan, model = Plan(torch.arange(1797), batch_size=[16, 32, 64, 128], epochs=4), Scheduled()
    trainer_with().fit(model, PlanDataModule(plan))
    assert (model.global_step, model.trainer.max_epochs) == (214, 4)
    assert model.rate == pytest.approx(4e-7)


@pytest.mark.parametrize(
    ("name", "flags", "updates"),
    [
        ("shrinking batches", {}, 7),
        ("shrinking batches", {"max_epochs": -1}, 7),
        ("growing batches", {"max_epochs": 2}, 8),
        ("growing batches", {"max_steps": 6}, 6),
        ("growing batches", {"accumulate_grad_batches": 2}, 6),
        ("growing batches", {"limit_train_batches": 2}, 5),
        ("shrinking batches", {"limit_train_batches": 0.5}, 3),
        ("growing batches", {"fast_dev_run": True}, 1),
        ("unknown stream bounded by steps", {}, 5),
    ],
    ids=str,
)
def test_the_estimate_is_the_number_of_updates_that_are_made(name, flags, updates):
    trainer = fit(data_for(name), **flags).trainer
    assert trainer.estimated_stepping_batches == trainer.global_step == updates


def test_an_estimate_that_a_stream_hides_is_refused():
    with pytest.raises(ValueError, match="give it a length"):
        _ = fit(data_for("unknown stream")).trainer.estimated_stepping_batches


def test_a_trainer_can_still_be_pickled():
    trainer = fit(data_for()).trainer
    assert type(pickle.loads(pickle.dumps(trainer))) is lightning.Trainer


def test_a_changed_plan_is_refused_for_training_but_not_for_testing(tmp_path):
    fit(data_for(), max_steps=2).trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    other = PlanDataModule(Plan(NINE, batch_size=3, epochs=3), test=Plan(NINE, batch_size=4))
    with pytest.raises(PlanChanged, match="batch_size for epoch 0 was 2 and is now 3"):
        fit(other, resume=path)
    assert trainer_with().test(Model(), other, ckpt_path=path) == [{"mean": pytest.approx(4)}]


def test_a_checkpoint_made_without_a_plan_is_refused(tmp_path):
    fit(iter([NINE, NINE]), max_epochs=1).trainer.save_checkpoint(path := tmp_path / "a.ckpt")
    with pytest.raises(ValueError, match="its place in the plan is unknown"):
        fit(data_for(), resume=path)


def test_a_validation_plan_keeps_step_with_training_and_its_last_epoch_stays(tmp_path):
    def data():
        folds = Plan(NINE, batch_size=2, epochs=2, sampler=[InOrder([0]), InOrder([1, 2, 3])])
        return PlanDataModule(PLANS["growing batches"](), folds)

    saver = SaveEverywhere(tmp_path, "on_train_epoch_end")
    assert fit(data(), saver).seen("validate") == [[0], [1, 2, 3], [1, 2, 3]]
    first = saver.saved[0][0]
    assert fit(data(), resume=first).seen("validate") == [[1, 2, 3], [1, 2, 3]]
    assert trainer_with().validate(Model(), data(), ckpt_path=first) == [{"mean": 0}]


@pytest.mark.parametrize("cap", [None, 2])
def test_a_resume_reads_none_of_a_streams_earlier_epochs(cap, tmp_path):
    def data(opened):
        def open_epoch(epoch):
            opened.append(epoch)
            return range(6)

        source = Stream(open_epoch)
        return PlanDataModule(Plan(source, batch_size=2, epochs=3, max_steps_per_epoch=cap))

    saver = SaveEverywhere(tmp_path, "on_train_epoch_end")
    whole = fit(data([]), saver)
    path, done = saver.saved[1]
    assert_goes_on(whole, done, fit(data(opened := []), resume=path))
    assert set(opened) == {2}


def workers_alive():
    return {p.pid for p in multiprocessing.active_children() if p.name == "paceline-worker"}


@pytest.mark.parametrize("source", [NINE, stream()], ids=["indexed", "stream"])
def test_the_same_workers_serve_every_epoch_with_the_same_batches_and_none_is_left(source):
    def data(workers):
        plan = Plan(source, batch_size=[2, 4], epochs=3, transform=lambda x: x + torch.rand(()))
        return PlanDataModule(plan, Plan(NINE, batch_size=1), workers=workers)

    before, seen = workers_alive(), set()
    watcher = LambdaCallback(on_train_batch_end=lambda *_: seen.update(workers_alive()))
    cut_short = {"num_sanity_val_steps": 2, "limit_val_batches": 3}  # both leave batches unread
    model = fit(data(2), watcher, **cut_short)
    assert len(seen - before) == 2
    assert workers_alive() <= before
    assert model.events == fit(data(0), **cut_short).events


def test_an_error_in_a_worker_reaches_the_caller_and_no_worker_is_left():
    before = workers_alive()
    data = PlanDataModule(Plan(NINE, batch_size=2, transform=lambda x: 1 // 0), workers=1)
    with pytest.raises(ZeroDivisionError):
        fit(data)
    assert workers_alive() <= before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"plan": None}, "plan is a NoneType"),
        ({"validation": [NINE]}, r"validation\[0\] is a Tensor"),
        ({"test": {}}, "test is empty"),
        ({"predict": NINE}, "predict is a Tensor"),
        ({"seed_steps": "no"}, "seed_steps is 'no'"),
        ({"workers": -1}, "workers is -1"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PlanDataModule(**{"plan": Plan(NINE, batch_size=2)} | arguments)


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """The model of one rank, and the reports of two real ranks on the same data."""
    folder = tmp_path_factory.mktemp("ranks")
    saver = SaveEverywhere(folder / "alone", "on_train_batch_end")
    alone = fit(uneven_data(), saver)
    return alone, on_ranks(2, partial(jobs_of_one_rank, folder, saver.saved[1][0]))


def test_two_ranks_divide_each_batch_and_both_get_a_lone_sample(two_ranks):
    alone, ranks = two_ranks
    *pairs, lone = zip(*(rank.whole.batches for rank in ranks), strict=True)
    assert [first + second for first, second in pairs] == alone.seen("train")[:-1]
    assert lone == (alone.seen("train")[-1],) * 2


def test_two_ranks_reach_the_weights_of_one_although_their_shares_are_uneven(two_ranks):
    alone, ranks = two_ranks
    for rank in ranks:
        assert rank.whole.weight == pytest.approx(alone.weight.tolist(), abs=1e-12)


def test_two_ranks_validate_on_every_sample_once_and_log_the_exact_mean(two_ranks):
    _, ranks = two_ranks
    assert [rank.whole.validated[0] for rank in ranks] == [[0, 1, 2], [3, 4]]
    assert [rank.whole.mean for rank in ranks] == pytest.approx([2, 2])


def test_two_ranks_resume_exactly_from_every_step_and_epoch_end(two_ranks):
    for rank in two_ranks[1]:
        assert len(rank.resumed) == 8
        for _, done, resumed in rank.resumed:
            assert resumed.events == rank.whole.events[done:]
            assert resumed.weight == rank.whole.weight


def test_a_checkpoint_resumes_on_another_number_of_ranks(two_ranks):
    alone, (rank, _) = two_ranks
    assert rank.from_one_rank.batches == rank.whole.batches[2:]
    assert rank.from_one_rank.weight == pytest.approx(alone.weight.tolist(), abs=1e-12)
    resumed = fit(uneven_data(), resume=rank.resumed[0][0])
    assert resumed.seen("train") == alone.seen("train")[1:]
    assert resumed.weight.tolist() == pytest.approx(alone.weight.tolist(), abs=1e-12)


def test_two_ranks_draw_differently_and_resume_exactly_with_seeded_steps(two_ranks):
    first, second = (rank.noisy for rank in two_ranks[1])
    assert len({*first.draws, *second.draws}) == 12
    for noisy in (first, second):
        assert noisy.resumed_draws == noisy.draws[2:]


def test_two_ranks_predict_each_sample_once_and_know_its_index(two_ranks):
    written = [rank.written for rank in two_ranks[1]]
    assert written == [[([0, 1, 2],) * 2], [([3, 4],) * 2]]
