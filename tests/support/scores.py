"""torchmetrics in `evaluate`, against scikit-learn, on however many ranks there are."""

import pytest
import torch
import torchmetrics
from sklearn import metrics as sklearn

from paceline import InOrder, Plan, Run
from paceline.run import whole_set


def sorted_by_class():
    """100 logits with their classes, of which the last is alone in its batch and below 1."""
    y = (torch.arange(100) >= 60).long()
    logits = 2 * y - 1 + 2 * torch.randn(100, generator=torch.Generator().manual_seed(0))
    return logits.index_fill(0, torch.tensor(99), 0.3), y


def _scores(room):
    plan = Plan(sorted_by_class(), batch_size=33, sampler=InOrder())
    auroc, pearson, r2 = (
        torchmetrics.AUROC("binary"),
        torchmetrics.PearsonCorrCoef(),
        torchmetrics.R2Score(),
    )
    several = torchmetrics.MetricCollection({"f1": torchmetrics.F1Score("binary")})
    by_class = torchmetrics.ClasswiseWrapper(
        torchmetrics.Recall("multiclass", num_classes=2, average=None)
    )
    auroc.update(torch.tensor([0.9, 0.1]), torch.tensor([0, 1]))  # as from training

    def score(batch):
        logits, y = batch
        given = logits if room else logits.sigmoid()
        values = dict(auroc=auroc(given, y), pearson=pearson(logits, y.float()), r2=r2(logits, y))
        return values | several(given, y) | by_class((logits > 0).long(), y)

    with pytest.MonkeyPatch.context() as patch, Run(None, plan, {}) as run:
        patch.setattr(whole_set, "_MOST_FOR_METRIC", room or 100)
        return run.evaluate(score, plan)


def _updated_by_hand():
    plan = Plan(sorted_by_class(), batch_size=33, sampler=InOrder())
    auroc = torchmetrics.AUROC("binary")
    several = torchmetrics.MetricCollection(
        {"f1": torchmetrics.F1Score("binary"), "recall": torchmetrics.Recall("binary")}
    )

    def score(batch):
        auroc.update(batch[0].sigmoid(), batch[1])
        several.update(batch[0].sigmoid(), batch[1])
        return {}

    with Run(None, plan, {}) as run:
        run.evaluate(score, plan)
    return {name: float(v) for name, v in {"auroc": auroc.compute(), **several.compute()}.items()}


def assert_scores_are_of_the_whole_set():
    """Both where the batches are kept and joined, and where the ranks' totals are."""
    logits, y = sorted_by_class()
    expected = {
        "auroc": sklearn.roc_auc_score(y, logits),
        "pearson": torch.corrcoef(torch.stack([logits, y]))[0, 1].item(),
        "r2": sklearn.r2_score(y, logits),
        "f1": sklearn.f1_score(y, logits > 0),
        "multiclassrecall_0": sklearn.recall_score(y, logits > 0, pos_label=0),
        "multiclassrecall_1": sklearn.recall_score(y, logits > 0),
    }
    assert [_scores(10**6), _scores(0)] == [pytest.approx(expected, 1e-5)] * 2
    own = dict(auroc=expected["auroc"], f1=expected["f1"], recall=expected["multiclassrecall_1"])
    assert _updated_by_hand() == pytest.approx(own, 1e-5)
