from functools import partial

import pytest
import torch
from support import same
from torch.optim import SGD, lr_scheduler

from paceline import EarlyStopping, InOrder, Plan, Run, fit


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
    ],
)
def test_senseless_options_are_refused_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        fitted(ones(), **options)
