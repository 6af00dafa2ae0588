import pytest
from support import same
from support.resuming import assert_resumes
from support.training import make_plan, make_state, train, update

from paceline import NotExact, Run


def accelerated(plan, lr=0.05):
    from accelerate import Accelerator

    state = make_state(plan, lr=lr)
    return dict(zip(state, Accelerator(cpu=True).prepare(*state.values()), strict=True))


def in_fabric(plan, lr=0.05):
    from lightning.fabric import Fabric

    state = make_state(plan, lr=lr)
    wrapped = Fabric(accelerator="cpu").setup(state["model"], state["optimizer"])
    return state | dict(zip(("model", "optimizer"), wrapped, strict=True))


def steered(run, step):
    update(run, step)
    if step.index == 1:
        run.set(lr_scale=0.5)
        run.state["model"].eval()


@pytest.mark.parametrize("make", [accelerated, in_fabric])
@pytest.mark.parametrize("workers", [0, 2])
def test_wrapped_objects_are_steered_and_resume_like_bare_ones(tmp_path, make, workers):
    wrapped = assert_resumes(tmp_path / "wrapped", make, steered, workers=workers)
    bare = assert_resumes(tmp_path / "bare", make_state, steered, stops=())
    assert same(dict(wrapped["model"].state_dict()), dict(bare["model"].state_dict()))
    with Run(tmp_path / "wrapped", make_plan(), state := make_state(make_plan())):
        assert not state["model"][1].training


@pytest.mark.parametrize("make", [accelerated, in_fabric])
def test_an_edit_or_a_longer_schedule_is_seen_through_the_wrapper(tmp_path, make):
    train(tmp_path, steps=2, state=make(make_plan()))
    with pytest.warns(NotExact, match="optimizer.lr=0.5"):
        train(tmp_path, steps=1, state=make(make_plan(), lr=0.5))
    longer = make_plan(epochs=5)
    assert len(train(tmp_path, plan=longer, state=make(longer), reopen=True)[1]) == 18
