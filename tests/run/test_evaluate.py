import math
from copy import deepcopy

import pytest
import torch
import torchmetrics
from sklearn import metrics as sklearn
from support import same
from support.processes import on_ranks
from support.scores import assert_scores_are_of_the_whole_set, sorted_by_class
from torch.ao.quantization import FakeQuantize, PerChannelMinMaxObserver

from paceline import InOrder, Plan, Run, fit
from paceline.run import whole_set
from paceline.run.whole_set import WholeSet

VALUES = [1.0, 2.0, 3.0, -1.0, -1.0, -1.0, 10.0, -1.0, -1.0]


def readable(samples):
    left = [sample for sample in samples if sample >= 0]
    return torch.tensor(left) if left else None


def left_in(batch):
    return 0 if batch is None else len(batch)


def mean_of(values, collate=readable, **options):
    plan = Plan(values, batch_size=3, sampler=InOrder(), collate=collate)
    with Run(None, plan, {}) as run:
        return run.evaluate(lambda batch: {"mean": batch.mean()}, plan, **options)["mean"]


def test_with_weigh_the_mean_is_of_the_samples_that_collate_has_left():
    assert mean_of(VALUES, weigh=left_in) == 4
    assert on_ranks(2, lambda rank: mean_of(VALUES, weigh=left_in)) == [4, 4]
    assert math.isnan(mean_of([-1.0], weigh=left_in))


def test_without_weigh_a_batch_counts_by_the_samples_that_collate_has_left():
    assert mean_of(VALUES[6:] + VALUES[:6]) == 4


def test_the_runs_weigh_is_inherited():
    plan = Plan(torch.tensor([1.0, 3.0]), batch_size=1)
    with Run(None, plan, {}, weigh=torch.sum) as run:
        assert run.evaluate(lambda x: {"x": x.mean()}, plan) == {"x": 2.5}
        assert run.evaluate(lambda x: {"x": x.mean()}, plan, weigh=len) == {"x": 2}


def test_a_collate_that_packs_lists_or_transposes_counts_its_planned_samples():
    assert mean_of([2.0] * 7, lambda samples: torch.tensor([samples])) == 2
    images = Plan([torch.ones(3, 2, 2)] * 7, batch_size=4, collate=list)
    with Run(None, images, {}) as run:
        assert run.evaluate(lambda batch: {"one": batch[0].mean()}, images) == {"one": 1}
    steps = [3, 3, 3, 2, 2, 2]
    assert mean_of(steps, lambda samples: torch.ones(samples[0], len(samples))) == 1


def test_torchmetrics_are_computed_over_the_whole_set(recwarn):
    assert_scores_are_of_the_whole_set()  # tests/config/test_scores.py calls it on three ranks
    assert not recwarn.list and "__call__" not in vars(torchmetrics.Metric)


@pytest.mark.parametrize("compile", [False, True])
def test_fit_validates_a_torchmetrics_metric_over_the_whole_set(compile):
    logits, y = data = sorted_by_class()
    weight, auroc = torch.ones((), requires_grad=True), torchmetrics.AUROC("binary")

    def loss(batch):
        return {"loss": weight * batch[0].mean(), "auroc": auroc(batch[0], batch[1])}

    state = {"optimizer": torch.optim.SGD([weight])}
    validation = Plan(data, batch_size=25, sampler=InOrder())
    eager = torch.compiler.set_stance(force_backend="eager")
    with Run(None, Plan(data, batch_size=100, epochs=2), state) as run, eager:
        fit(run, loss, validation=validation, compile=compile)
    expected = pytest.approx(sklearn.roc_auc_score(y, logits))
    assert [row["val_auroc"] for row in run.history()] == [expected] * 2


def test_a_value_that_may_be_a_metrics_mean_over_batches_is_refused():
    plan, f1 = Plan(sorted_by_class(), batch_size=50), torchmetrics.F1Score("binary")
    with Run(None, plan, {}) as run:
        with pytest.raises(ValueError, match="'f1' may come from BinaryF1Score"):
            run.evaluate(lambda batch: {"f1": f1(*batch).item()}, plan)
        with pytest.raises(TypeError, match="return its value"):
            run.evaluate(lambda batch: {"f1": f1}, plan)
        for name in ("loss", "val_loss"):
            assert run.evaluate(lambda batch, n=name: {n: 0 * f1(*batch)}, plan) == {name: 0}


def test_a_function_of_too_many_outputs_is_averaged_only_if_it_is_a_mean(monkeypatch):
    monkeypatch.setattr(whole_set, "_MOST_FOR_FUNCTION", 8)
    plan = Plan(torch.arange(10.0), batch_size=4, sampler=InOrder())
    with Run(None, plan, {}) as run:
        assert run.evaluate(lambda x: {"m": WholeSet(torch.mean, (x,))}, plan) == {"m": 4.5}
        with pytest.raises(ValueError, match="'m' is no mean over batches"):
            run.evaluate(lambda x: {"m": WholeSet(torch.max, (x,))}, plan)


def test_evaluate_and_predict_leave_buffers_as_they_were():
    model = torch.nn.Sequential(FakeQuantize(), PerChannelMinMaxObserver(ch_axis=1))
    plan, before = Plan(torch.randn(6, 3), batch_size=4), deepcopy(dict(model.state_dict()))
    with Run(None, plan, {"model": model}) as run:
        run.evaluate(lambda x: {"mean": model(x).mean()}, plan)
        run.predict(model, plan)
        assert same(dict(model.state_dict()), before)
        model(plan.batch(0))
        assert not same(dict(model.state_dict()), before)
