import ast
import inspect
from copy import deepcopy
from functools import partial

import pytest
import schedulefree
import torch
from support import same
from support.processes import on_ranks
from torch.nn.functional import mse_loss
from torch.optim import LBFGS, SGD, lr_scheduler
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import paceline
from paceline import Control, EarlyStopping, InOrder, KeepBest, Mean, Plan, Run, Sum, fit, load


def fitted(plan, scheduler=None, path=None, state=None, loss=None, **options):
    """Fit one weight whose gradient is the batch's mean. Return it, and the log by name."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    state = {"model": model, "optimizer": SGD(model.parameters(), lr=1), **(state or {})}
    if scheduler:
        state["scheduler"] = scheduler(state["optimizer"])
    with Run(path, plan, state, reopen=True) as run:
        fit(
            run,
            partial(loss, model) if loss else lambda x: model(x[:, None]).mean(),
            **options,
        )
    rows = run.history()
    return model.weight.item(), {
        name: [r[name] for r in rows if name in r] for r in rows for name in r
    }


def ones(size=4, **options):
    return Plan(torch.ones(size), **{"batch_size": 1, **options})


def test_one_cycle_ends_at_its_final_rate_under_a_growing_batch_size():
    plan = ones(1797, batch_size=[16, 32, 64, 128], epochs=4)
    _, log = fitted(plan, lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=plan.total_steps))
    assert len(log["lr"]) == 214 and log["lr"][-1] == pytest.approx(4e-7)


def test_a_scheduler_can_step_by_epoch():
    plan = ones(batch_size=[2, 4], epochs=3)
    _, log = fitted(plan, lambda o: lr_scheduler.ExponentialLR(o, 0.5), schedule="epoch")
    assert log["lr"] == [1, 1, 0.5, 0.25]


def test_a_plateau_scheduler_steps_on_each_validation():
    def plateau(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)

    _, log = fitted(ones(2, epochs=3), plateau, validation=ones(), score=lambda batch: 1.0)
    assert log["lr"] == [1, 1, 1, 1, 0.5, 0.5]
    with pytest.raises(ValueError, match="monitor is 'val_loss', but there are only"):
        fitted(ones(), plateau)


class WarmUp:
    """Wraps a plateau scheduler, and notes what it is stepped with."""

    def __init__(self, optimizer):
        self.after, self.seen = lr_scheduler.ReduceLROnPlateau(optimizer), []

    def step(self, epoch=None, metrics=None):
        self.seen.append(metrics)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class PositionalWarmUp(WarmUp):
    def step(self, value):
        self.seen.append(value)


@pytest.mark.parametrize(
    ("kind", "schedule", "seen"),
    [
        (WarmUp, None, [-2, -4]),
        (PositionalWarmUp, None, [-2, -4]),
        (WarmUp, "step", [None, -2, None, -4]),
    ],
)
def test_a_warm_up_that_wraps_a_plateau_scheduler_gets_the_metric(kind, schedule, seen):
    made = []
    fitted(
        ones(2, epochs=2),
        lambda o: made.append(kind(o)) or made[0],
        validation=ones(),
        schedule=schedule,
    )
    assert made[0].seen == seen


def test_a_training_metric_reaches_the_scheduler_as_it_is_logged_over_the_ranks():
    def train(kind):
        weight = torch.zeros((), requires_grad=True)
        state = {"optimizer": (optimizer := SGD([weight])), "scheduler": WarmUp(optimizer)}
        with Run(None, Plan(torch.arange(1.0, 6), batch_size=5), state) as run:
            fit(run, lambda x: {"loss": weight * 1, "m": kind(x)}, monitor="m")
        return *state["scheduler"].seen, run.history()[0]["m"]

    kinds = torch.mean, lambda x: Sum(x.sum()), lambda x: Mean(x.max(), x.sum())
    for found in on_ranks(2, lambda rank: list(map(train, kinds))):
        assert [seen for seen, _ in found] == pytest.approx([logged for _, logged in found])
        assert [seen for seen, _ in found[:2]] == pytest.approx([3, 15])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_plateau_on_a_float_works_in_a_group_for_cuda_alone():
    def train(rank):
        weight = torch.zeros((), device="cuda", requires_grad=True)
        optimizer = SGD([weight], lr=1)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        with Run(None, ones(), {"optimizer": optimizer, "scheduler": plateau}) as run:
            fit(run, lambda x: {"loss": weight * 1, "flat": 1.0}, monitor="flat")
        return [row["lr"] for row in run.history()]

    assert on_ranks(1, train, backend="nccl") == [[1, 1, 0.5, 0.25]]


def test_the_ema_is_that_of_a_loop_by_hand_is_validated_and_resumes(tmp_path):
    def train(path, stop=None):
        torch.manual_seed(0)
        model = torch.nn.Linear(1, 1)
        ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.75))
        state = {"model": model, "optimizer": SGD(model.parameters(), lr=1), "ema": ema}
        with Run(path, ones(epochs=2), state, reopen=True) as run:
            fit(
                run,
                lambda x: model(x).square().mean() / 3,
                validation=ones(1),
                validate="step",
                score=lambda x: {"bias": ema.module.bias, "raw": model.bias},
                callback=lambda run, step, stats: step.index == stop and run.stop(),
            )
        return deepcopy(dict(ema.state_dict())), run.history()

    _, rows = expected = train(None)
    by_hand = [rows[0]["val_raw"]]
    for row in rows[1:]:
        by_hand.append(0.75 * by_hand[-1] + 0.25 * row["val_raw"])
    assert [row["val_bias"] for row in rows] == pytest.approx(by_hand)
    train(tmp_path, stop=2)
    assert same(train(tmp_path), expected)


def test_weights_that_are_not_finite_stop_it_and_a_rewind_lets_it_go_on(tmp_path):
    def train():
        plan = Plan(torch.ones(40).index_fill(0, torch.tensor(10), torch.nan), **in_order)
        model = torch.nn.Linear(1, 1)
        state = {"model": model, "optimizer": SGD(model.parameters())}
        with Run(tmp_path, plan, state, checkpoint="4 steps") as run:
            fit(run, lambda x: model(x).mean())
        return Control(tmp_path).status()

    in_order = dict(batch_size=1, sampler=InOrder())
    stopped = train()
    assert (stopped.status, stopped.next_step) == ("stopped", 12)
    assert stopped.reason == "the weights are not finite since step 10"
    assert Control(tmp_path).rewind(10) == 8
    Control(tmp_path).skip(samples=[10])
    assert (train().status, train().not_finite_since) == ("finished", None)


def test_the_loop_is_short_enough_to_copy():
    (function,) = ast.parse(inspect.getsource(fit)).body
    assert function.end_lineno - function.body[0].end_lineno <= 65  # all after the docstring


def test_fit_uses_only_public_names():
    nodes = list(ast.walk(ast.parse(inspect.getsource(inspect.getmodule(fit)))))
    imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and "paceline" in n.module]
    assert {node.module for node in imports} == {"paceline"}
    assert {alias.name for node in imports for alias in node.names} <= set(paceline.__all__)
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assert {name for name in attributes if name.startswith("_")} <= {"__name__"}


@pytest.mark.parametrize(
    ("clip", "weight"), [({}, -8), ({"clip_norm": 2}, -2), ({"clip_value": 3}, -3)]
)
def test_gradients_are_clipped_by_norm_or_value(clip, weight):
    assert fitted(Plan(torch.tensor([8.0]), batch_size=1), **clip)[0] == pytest.approx(weight)


def test_several_validations_each_have_their_prefix_and_interval():
    quick = Plan(torch.ones(9), batch_size=2, max_steps_per_epoch=1, epochs=2)
    _, log = fitted(
        ones(epochs=2), validation={"quick": (quick, "3 steps"), "val": (ones(), "epoch")}
    )
    assert (log["quick_loss"], log["val_loss"]) == ([-3, -6], [-4, -8])


def test_the_callback_sees_the_statistics_and_may_steer():
    def callback(run, step, stats):
        if stats["loss"] <= -1:
            run.set(lr=0.25)

    assert fitted(ones(), callback=callback)[1]["lr"] == [1, 1, 0.25, 0.25]


def test_rules_stop_it():
    rules = [EarlyStopping("val_loss", patience=2, mode="max")]
    assert fitted(ones(epochs=9), validation=ones(), rules=rules)[1]["step"][-1] == 11


def test_overflows_are_logged_the_schedule_ends_on_time_and_the_scaler_is_saved(tmp_path, recwarn):
    def train(path, stop=None):
        def log_scale_and_stop(run, step, stats):
            run.log(scale=run.state["scaler"].get_scale())
            if step.index == stop:
                run.stop()

        values = torch.tensor([6e4, 1, 1, 1, 6e4, 1, 1, 1, 1, 1])
        return fitted(
            Plan(values, batch_size=1, sampler=InOrder()),
            lambda o: lr_scheduler.OneCycleLR(o, 1e-3, total_steps=10),
            path,
            {"scaler": torch.amp.GradScaler("cpu", init_scale=8)},
            precision="fp16",
            callback=log_scale_and_stop,
        )

    _, log = expected = train(None)
    assert log["skipped"] == [1, 0, 0, 0, 1, 0, 0, 0, 0, 0]
    assert log["lr"][9] == pytest.approx(4e-9) and not recwarn.list
    train(tmp_path, stop=5)
    assert same(train(tmp_path), expected)


def test_batches_that_collate_has_emptied_are_skipped(recwarn):
    def readable(samples):
        return torch.tensor(left) if (left := [s for s in samples if s > 0]) else None

    def train(weigh):
        plan = Plan([0.0, 0.0, 0.0, 3.0], batch_size=2, sampler=InOrder(), collate=readable)
        weight = torch.zeros((), requires_grad=True)
        optimizer = SGD([weight], lr=1)
        state = {"optimizer": optimizer, "scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5)}
        with Run(None, plan, state, weigh=weigh) as run:
            fit(run, lambda x: (weight * x).mean(), validation=plan, weigh=weigh)
        return [(row.get("loss"), row.get("val_loss")) for row in run.history()]

    assert train(lambda batch: 0 if batch is None else len(batch)) == [(None, None), (0, -4.5)]
    assert not recwarn.list
    with pytest.raises(ValueError, match=r"collate gave None; .* weigh="):
        train(None)


def line(path, optimizer, stop=None, wrap=lambda model: model, microbatch_size=None, **options):
    """Fit y = 3x + 1. Return the weights, and the rows."""
    x = torch.linspace(-1, 2, 15).double().unsqueeze(1)
    torch.manual_seed(0)
    model = wrap(torch.nn.Linear(1, 1).double())
    plan = Plan((x, 3 * x + 1), batch_size=5, epochs=3)
    state = {"model": model, "optimizer": optimizer(model.parameters())}
    with Run(path, plan, state, reopen=True, microbatch_size=microbatch_size) as run:
        fit(
            run,
            lambda batch: mse_loss(model(batch[0]), batch[1]),
            validation=Plan((x, 3 * x + 1), batch_size=15),
            callback=lambda run, step, stats: step.index == stop and run.stop(),
            **options,
        )
    return [parameter.item() for parameter in model.parameters()], run.history()


def test_lbfgs_gets_a_closure_over_all_microbatches_and_ranks(tmp_path):
    lbfgs = partial(LBFGS, max_iter=2, line_search_fn="strong_wolfe")
    weights, rows = expected = line(None, lbfgs)
    assert weights == pytest.approx([3, 1], abs=0.01)
    line(tmp_path, lbfgs, stop=0)
    assert line(tmp_path, lbfgs) == expected
    options = dict(wrap=torch.nn.parallel.DistributedDataParallel, microbatch_size=2)
    for _, theirs in on_ranks(2, lambda rank: line(None, lbfgs, **options)):
        assert theirs[:2] == [pytest.approx(row) for row in rows[:2]]


SCHEDULE_FREE = {
    "AdamW": partial(schedulefree.AdamWScheduleFree, lr=0.5),
    "closure": partial(schedulefree.SGDScheduleFreeClosure, lr=0.1),
    "wrapper": lambda parameters: schedulefree.ScheduleFreeWrapper(SGD(parameters, lr=0.1)),
}


@pytest.mark.parametrize("optimizer", SCHEDULE_FREE.values(), ids=SCHEDULE_FREE)
def test_schedule_free_weights_resume_and_the_best_are_those_validated(tmp_path, optimizer):
    rules = [KeepBest("val_loss")]
    line(tmp_path, optimizer, stop=3, rules=rules)
    weights, rows = line(tmp_path, optimizer, rules=rules)
    assert (weights, rows) == line(None, optimizer)
    assert weights == line(None, optimizer, validate="step")[0]
    model, x = torch.nn.Linear(1, 1).double(), torch.linspace(-1, 2, 15).double().unsqueeze(1)
    best = rows[load(tmp_path, {"model": model}, at="best") - 1]["val_loss"]
    assert mse_loss(model(x), 3 * x + 1).item() == pytest.approx(best)


def test_a_schedule_free_optimizer_leaves_the_average_of_its_iterates():
    weight = torch.zeros((), requires_grad=True)
    with Run(None, ones(), {"optimizer": schedulefree.SGDScheduleFree([weight], lr=1)}) as run:
        fit(run, lambda x: (weight * x).mean(), validation=ones())
    assert run.history()[-1]["val_loss"] == pytest.approx(-(1 + 2 + 3 + 4) / 4)


def test_bf16_and_compile_reach_the_loss():
    def loss(model, x):
        out = model(x[:, None])
        return {
            "loss": out.mean(),
            "half": out.dtype == torch.bfloat16,
            "compiled": torch.compiler.is_compiling(),
        }

    with torch.compiler.set_stance(force_backend="eager"):
        weight, log = fitted(ones(2), loss=loss, precision="bf16", compile=True)
    assert (weight, log["half"], log["compiled"]) == (-2, [1, 1], [1, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "fp16"}, "GradScaler"),
        ({"precision": "fp8"}, "bf16"),
        ({"clip_norm": 0}, "above 0"),
        ({"clip_norm": float("nan")}, "clip_norm is nan"),
        ({"clip_value": "1"}, "clip_value is '1'"),
        ({"clip_value": True}, "clip_value is True"),
        ({"compile": "false"}, "compile is 'false'"),
        ({"precision": []}, "precision is"),
        ({"validation": [ones()]}, "validation is a list"),
        ({"validation": {"val": ones()}}, r"validation\['val'\] is a Plan"),
        ({"validate": "often"}, "validate: "),
        ({"schedule": "often"}, "schedule: "),
        ({"score": 1}, "score is 1"),
        ({"weigh": "tokens"}, "weigh is 'tokens'"),
        ({"callback": []}, "callback is a list"),
        ({"monitor": None}, "monitor is None"),
        ({"rules": KeepBest("loss")}, "rules is a KeepBest"),
    ],
)
def test_senseless_options_are_refused_before_training(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fitted(ones(), **options)
