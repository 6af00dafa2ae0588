"""Right epoch means from `self.log(..., sync_dist=True)` where ranks see unequal shares."""

from typing import Any

from lightning.pytorch import Callback, Trainer


class ExactMeans(Callback):
    """Lightning divides by the ranks' mean sample count, as an integer: 3 and 2 samples make 2.

    Its own sampler hides this by repeating samples until the counts are equal.
    """

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.world_size > 1 and trainer._results is not None:
            for metric in trainer._results.result_metrics:
                if metric.is_tensor and metric.meta.is_mean_reduction:
                    metric.cumulated_batch_size = metric.cumulated_batch_size.float()

    on_validation_batch_end = on_test_batch_end = on_train_batch_end
