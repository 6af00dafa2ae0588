import pytest
import torchmetrics
from support.processes import on_ranks
from support.resuming import assert_resumes
from support.training import make_plan, make_state, update

import paceline
from paceline import Run


def make(plan):
    state = make_state(plan)
    state["model"][4].seen = torchmetrics.CatMetric()
    classes = dict(task="multiclass", num_classes=3)
    kinds = (torchmetrics.Precision, torchmetrics.Recall, torchmetrics.AUROC)
    return state | {
        "mean": torchmetrics.MeanMetric(),
        "recent": torchmetrics.wrappers.Running(torchmetrics.SumMetric(), window=2),
        "scores": torchmetrics.MetricCollection([kind(**classes) for kind in kinds]),
    }


def body(run, step):
    state, (x, y) = run.state, step.batch
    update(run, step)
    state["scores"].update(x[:, :3], y)
    single = {"mean": state["mean"], "recent": state["recent"], "seen": state["model"][4].seen}
    for name, metric in single.items():
        metric.update(x[0, 0])
        run.log(**{name: metric.compute().sum()})
    run.log(**state["scores"].compute())


@pytest.mark.parametrize("workers", [0, 2])
def test_metrics_resume_alone_in_a_collection_and_inside_a_model(tmp_path, workers):
    assert_resumes(tmp_path, make, body, workers=workers)


def test_a_metric_that_goes_back_forgets_its_cached_value(tmp_path):
    mean = torchmetrics.MeanMetric()
    with Run(tmp_path, make_plan(), {"mean": mean}) as run:
        for step in run.take(10):
            mean.update(step.index)
            if step.index == 2:
                run.snapshot()
        assert mean.compute() == 4.5
        paceline.load(tmp_path, {"mean": mean}, at=3)
        assert mean.compute() == 1


def test_each_rank_gets_its_own_totals_back(tmp_path):
    def totals(rank):
        for _ in range(2):
            total = torchmetrics.SumMetric()
            with Run(tmp_path, make_plan(), {"total": total}) as run:
                for _ in run.take(3):
                    total.update(rank + 1)
        return total.sum_value.item()

    assert on_ranks(2, totals) == [6, 12]
