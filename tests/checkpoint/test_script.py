import pytest
from support.training import make_plan, make_state, train
from torch import optim
from torch.optim import lr_scheduler

from paceline import NotExact


def test_an_edited_rate_is_never_ignored_in_silence(tmp_path, recwarn):
    for _ in range(2):
        train(tmp_path, steps=3, state=make_state(make_plan(), lr=1e-4))
    assert not recwarn.list
    with pytest.warns(
        UserWarning, match=r"checkpoint's value is used; `paceline set .* optimizer.lr=0.001`"
    ):
        train(tmp_path, state=make_state(make_plan(), lr=1e-3))


def state_with(optimizer=optim.SGD, scheduler=lr_scheduler.StepLR, schedule=None, **options):
    model = make_state(make_plan())["model"]
    made = optimizer(model.parameters(), **options)
    return dict(
        model=model, optimizer=made, scheduler=scheduler(made, **schedule or {"step_size": 2})
    )


CYCLE = dict(max_lr=0.1, total_steps=12)


@pytest.mark.parametrize(
    ("first", "edit", "message"),
    [
        (dict(momentum=0.9), dict(momentum=0.5), "optimizer.momentum=0.5, but .* with 0.9"),
        (dict(momentum=0.9), dict(nesterov=True), "optimizer.nesterov=True"),
        (dict(optimizer=optim.Adam), dict(betas=(0.5, 0.9)), r"optimizer.betas=\[0.5, 0.9\]"),
        ({}, dict(schedule=dict(step_size=2, gamma=0.5)), "scheduler.gamma=0.5"),
        (
            dict(scheduler=lr_scheduler.OneCycleLR, schedule=CYCLE),
            dict(schedule=CYCLE | {"pct_start": 0.5}),
            "scheduler.pct_start=0.5",
        ),
        (
            dict(optimizer=optim.Adam, weight_decay=0.01),
            dict(optimizer=optim.AdamW),
            "was Adam and is now AdamW|decoupled_weight_decay=True",
        ),
        (
            {},
            dict(scheduler=lr_scheduler.ExponentialLR, schedule={"gamma": 0.1}),
            "was StepLR and is now ExponentialLR",
        ),
    ],
)
def test_any_edited_hyperparameter_or_class_is_named(tmp_path, first, edit, message):
    for _ in range(2):
        train(tmp_path, steps=2, state=state_with(**first))
    with pytest.warns(NotExact, match=message):
        train(tmp_path, state=state_with(**first | edit))


def test_an_optimizer_that_cannot_use_the_saved_state_is_refused_by_name(tmp_path):
    train(tmp_path, steps=2, state=state_with(momentum=0.9))
    with pytest.raises(ValueError, match=r"was SGD and is now AdamW, .* has no 'betas'"):
        train(tmp_path, state=state_with(optim.AdamW))
