import pytest
import torch
from support import same
from support.resuming import assert_resumes
from support.training import make_plan, make_state
from torch import nn
from torch.nn.functional import cross_entropy

from paceline import Run


def saved_gradients(path):
    return list(torch.load(max(path.glob("checkpoints/*/state.pt"))).get("__gradients__", ()))


@pytest.mark.parametrize("set_to_none", [False, True])
def test_gradients_left_at_a_save_resume_exactly_with_no_warning(tmp_path, set_to_none):
    def body(run, step):
        model, (x, y) = run.state["model"], step.batch
        run.state["optimizer"].zero_grad(set_to_none)
        used = model[:4] if step.index % 3 == 0 else model  # AdamW moves it on a zero gradient
        cross_entropy(used(x), y).backward()
        run.state["optimizer"].step()

    assert_resumes(tmp_path, make_state, body)
    assert saved_gradients(tmp_path) == []


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_loop_that_updates_every_fourth_step_resumes_in_between(tmp_path, set_to_none):
    def body(run, step):
        x, y = step.batch
        cross_entropy(run.state["model"](x), y).backward()
        if step.index % 4 == 3:
            run.state["optimizer"].step()
            run.state["optimizer"].zero_grad(set_to_none)

    assert_resumes(tmp_path, make_state, body, stops=(1, 0, 1, 2, 3))


def test_only_the_gradients_that_still_wait_are_saved_sparse_ones_too(tmp_path):
    def stretch(path, steps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(9, 2, sparse=True), nn.Linear(2, 1))
        slow, quick = (torch.optim.SGD(layer.parameters(), 0.1) for layer in model)
        with Run(path, make_plan(), dict(model=model, slow=slow, quick=quick)) as run:
            for step in run.take(steps):
                quick.zero_grad()
                model(step.batch[1]).square().mean().backward()
                quick.step()
                if step.index % 3 == 2:
                    slow.step(), slow.zero_grad()
        return dict(model.state_dict())

    stretch(tmp_path, 2)
    assert saved_gradients(tmp_path) == ["model.0.weight"]
    assert same(stretch(tmp_path, 4), stretch(None, 6))


def test_a_compiled_update_counts_and_is_not_compiled_again_and_again(tmp_path):
    graphs, model = [], nn.Linear(6, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    update = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(1) or graph)
    with Run(tmp_path, make_plan(), dict(model=model, optimizer=optimizer)) as run:
        for step in run.take(5):
            model(step.batch[0]).sum().backward()
            update()
    assert len(graphs) == 1 and saved_gradients(tmp_path) == []
