import tracemalloc
from copy import deepcopy
from functools import partial

import pytest
import torch
from support import same
from support.processes import on_ranks
from support.resuming import assert_resumes
from support.training import make_plan, make_state, train, update
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import paceline
from paceline import Control, Run, Trainable
from paceline.checkpoint import trainable


def make(plan, wrap=lambda model: model):
    def frozen(model):
        model[0].requires_grad_(False)
        return Trainable(wrap(model))

    return make_state(plan, frozen)


def saved_in(path):
    return torch.load(Control(path).checkpoints()[0].path / "state.pt")["model"]


def test_frozen_weights_are_left_out_and_the_rest_loads_into_the_bare_model(tmp_path):
    trained = assert_resumes(tmp_path, make)["model"].module
    assert {"0.weight", "1.running_mean", "4.weight"} - saved_in(tmp_path).keys() == {"0.weight"}
    model = make_state(make_plan())["model"]
    paceline.load(tmp_path, {"model": model})
    assert same(dict(model.state_dict()), dict(trained.state_dict()))


def test_a_checkpoint_of_the_whole_model_loads_into_it(tmp_path):
    weights, _ = train(tmp_path, steps=2)
    train(tmp_path, steps=0, state=make(make_plan()))
    assert same(saved_in(tmp_path)["0.weight"], weights["0.weight"])


def test_the_digest_is_the_same_in_every_release():
    layer = nn.Linear(2, 2, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.eye(2))
    assert Trainable(layer).state_dict()["_frozen_digests"] == {"weight": 1634315809}


@pytest.mark.parametrize("stops", [(1, 2, 3), (7,)])
def test_weights_that_are_trained_for_a_while_resume_exactly(tmp_path, stops):
    def body(run, step):
        model = run.state["model"].module
        if step.index in (2, 5):
            model[0].requires_grad_(step.index == 2)
            model[4].requires_grad_(step.index == 5)
        update(run, step)

    assert_resumes(tmp_path, make, body, stops)


def test_a_weight_that_the_loop_froze_is_still_saved_after_a_resume(tmp_path):
    def body(run, step):
        run.state["model"].module[0].requires_grad_(step.index < 2)
        update(run, step)

    assert_resumes(tmp_path, lambda plan: make_state(plan, Trainable), body)


@pytest.mark.parametrize("view", [torch.Tensor.detach, lambda weight: weight.data])
def test_frozen_weights_that_the_loop_writes_to_are_saved_from_then_on(tmp_path, view):
    def body(run, step):
        if step.index == 4:
            view(run.state["model"].module[0].weight)[2, 3] += 1
        update(run, step)

    assert_resumes(tmp_path, make, body)
    assert "0.weight" in saved_in(tmp_path) and "0.bias" not in saved_in(tmp_path)


def test_a_few_rows_that_are_changed_through_data_are_saved(tmp_path):
    def stretch():
        torch.manual_seed(0)
        table = nn.Embedding(5000, 16).requires_grad_(False)
        with Run(tmp_path, make_plan(), {"model": Trainable(table)}) as run:
            for _ in run.take(1):
                table.weight.data[-4:, 3] += 1
        return table.weight

    assert same(stretch()[-4:, 3] + 1, stretch()[-4:, 3])


def test_tied_weights_are_left_out_under_both_names():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
    model[1].weight = model[0].weight.requires_grad_(False)
    saved = Trainable(model).state_dict()
    assert [key for key, value in saved.items() if torch.is_tensor(value)] == ["1.bias"]
    Trainable(model).load_state_dict(saved)


def test_other_frozen_weights_are_refused_before_anything_is_loaded(tmp_path):
    train(tmp_path, steps=2, state=make(make_plan()))
    model = (state := make(make_plan()))["model"].module
    model[0].weight[0, 0] += 1e-6
    before = deepcopy(dict(model.state_dict()))
    with pytest.raises(ValueError, match=r"frozen weights differ .* '0.weight' \(1 of 2 "):
        train(tmp_path, state=state)
    assert same(dict(model.state_dict()), before)


def test_going_back_to_before_a_weight_was_first_trained_is_refused(tmp_path):
    with Run(tmp_path, make_plan(), state := make(make_plan())) as run:
        run.snapshot()
        state["model"].requires_grad_()
        for step in run.take(1):
            update(run, step)
        with pytest.raises(ValueError, match="start it again"):
            run.rewind(0)


def test_large_frozen_weights_are_digested_once_and_never_copied(tmp_path, monkeypatch):
    sizes, digest = [], trainable.digest
    monkeypatch.setattr(trainable, "digest", lambda t: sizes.append(t.numel()) or digest(t))
    for _ in range(2):
        torch.manual_seed(0)
        state = {"model": Trainable(nn.Linear(2048, 1024).requires_grad_(False))}
        tracemalloc.start()
        with Run(tmp_path, make_plan(), state, checkpoint="step", progress=False) as run:
            list(run.take(3))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**23
    assert sizes.count(2**21) == 2


def test_it_counts_as_the_model_in_evaluate():
    model = (state := make(make_plan()))["model"].module
    with Run(None, make_plan(), state) as run:
        assert run.evaluate(lambda _: {"on": model[3].training}, make_plan(epochs=1)) == {"on": 0}
    assert model[3].training


def test_inside_another_module_it_is_refused(tmp_path):
    with pytest.raises(TypeError, match="outermost"):
        Run(tmp_path, make_plan(), {"model": nn.Sequential(Trainable(nn.Tanh()))}).__enter__()


def test_it_resumes_on_two_ranks_and_loads_on_one(tmp_path):
    def shard(model):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))

    def resume(rank):
        for wrap in (DistributedDataParallel, shard):

            def without_batch_norm(model, wrap=wrap):
                model[1] = nn.Identity()
                return wrap(model)

            made = partial(make, wrap=without_batch_norm)
            assert_resumes(tmp_path / wrap.__name__, made, stops=(3,), microbatch_size=2)

        for added in (0, 1):  # only rank 1's shard is changed, and both ranks must notice
            layer = shard(nn.Linear(2, 2).requires_grad_(False))
            nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)
            with Run(tmp_path.with_suffix(".edit"), make_plan(), {"m": Trainable(layer)}):
                assert layer.weight.full_tensor().tolist() == [[0, 0], [added, added]]
                layer.weight.data.to_local().add_(rank)

    on_ranks(2, resume)
    for path in tmp_path.iterdir():
        model = make_state(make_plan())["model"]
        model[1] = nn.Identity()
        assert paceline.load(path, {"model": model}) == 12 and "0.weight" not in saved_in(path)
