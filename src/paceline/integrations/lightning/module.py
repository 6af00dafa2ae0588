"""The data module: what Lightning asks of its data, answered from a plan."""

from dataclasses import asdict
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer

from paceline.data.plan import Plan, feed_of
from paceline.data.workers.pool import TIMEOUT, Pool
from paceline.integrations.lightning.batches import Batches, EvaluationBatches, TrainingBatches
from paceline.integrations.lightning.estimate import count_exactly
from paceline.integrations.lightning.follower import Follower
from paceline.integrations.lightning.means import ExactMeans
from paceline.integrations.lightning.position import Position, seek
from paceline.timeline.checks import integer
from paceline.timeline.fingerprint import PlanChanged, difference


class PlanDataModule(LightningDataModule):
    """Makes a `Trainer` follow a plan, end with it, and resume with no batch lost or repeated.

    Args:
        plan: The plan to train on.
        validation, test: Plans to evaluate on. One of several epochs follows the training epochs,
            and its last epoch stays in force.
        workers: The number of processes that prefetch batches, for each rank.

    >>> import lightning
    >>> class Model(lightning.LightningModule):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.layer = torch.nn.Linear(3, 1)
    ...     def training_step(self, batch):
    ...         return self.layer(batch).square().mean()
    ...     def configure_optimizers(self):
    ...         return torch.optim.SGD(self.parameters(), lr=0.1)
    >>> plan = Plan(torch.randn(20, 3), batch_size=[2, 5, 10], epochs=3)
    >>> trainer = lightning.Trainer(accelerator="cpu", barebones=True)
    >>> trainer.fit(Model(), PlanDataModule(plan))
    >>> trainer.global_step, trainer.estimated_stepping_batches, plan.total_steps
    (16, 16, 16)
    """

    def __init__(
        self,
        plan: Plan,
        validation: Plan | None = None,
        test: Plan | None = None,
        *,
        workers: int = 0,
    ) -> None:
        self._trainer: Trainer | None = None
        super().__init__()
        self._plan, self._follower = plan, Follower(feed_of(plan))
        self._validation = None if validation is None else feed_of(validation, "validation")
        self._test = None if test is None else feed_of(test, "test")
        self._workers = integer("workers", workers, least=0)
        self._pool: Pool | None = None  # made at first use, for ddp_spawn pickles the module
        # Lightning tells that there is such data by whether the method is overridden.
        if validation is not None:
            self.val_dataloader = self._validation_batches  # type: ignore[method-assign]
        if test is not None:
            self.test_dataloader = self._test_batches  # type: ignore[method-assign]

    @property
    def trainer(self) -> Trainer | None:
        """The trainer that uses this module."""
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # No hook comes as early as this: by `setup`, Lightning has warned that max_epochs is
        # missing and has made it 1000.
        self._trainer = trainer
        if trainer is None:
            return
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, ExactMeans) for callback in callbacks):
            callbacks.insert(0, ExactMeans())
        if trainer.state.fn == "fit":
            self._follower.join(trainer)
            count_exactly(trainer, self._plan)

    def train_dataloader(self) -> Batches:
        """This rank's batches for the rest of the epoch."""
        position = self._follower.position
        batches = TrainingBatches(self._follower.feed, position, self._shared_pool, *self._place())
        if self.trainer is not None:
            seek(self.trainer, position)
            self._follower.stop_at_the_end(self.trainer)
        self._follower.weights = batches.weights
        return batches

    def state_dict(self) -> dict[str, Any]:
        """The position in the plan, and the plan's fingerprint, as plain values."""
        position, feed = self._follower.position, self._follower.feed
        begun = 0 if position.ends_plan else feed.timeline.epoch(position.epoch).first_step + 1
        return {
            "plan": feed.fingerprint(),
            "position": asdict(position),
            "lengths": feed.learned(begun),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint. It raises `PlanChanged` if that was made under another plan."""
        if self.trainer is None or self.trainer.state.fn == "fit":
            if change := difference(state_dict["plan"], self._follower.feed.fingerprint()):
                raise PlanChanged(
                    f"the plan is not the one that this checkpoint was made with: {change}; "
                    "restore the plan, or take only the weights with load_from_checkpoint"
                )
            self._follower.feed = self._follower.feed.knowing(state_dict["lengths"])
        self._follower.position = Position(**state_dict["position"])

    def teardown(self, stage: str) -> None:
        """End the workers."""
        self._end_workers()

    def on_exception(self, exception: BaseException) -> None:
        """End the workers."""
        self._end_workers()

    def _shared_pool(self) -> Pool:
        """The workers of all epochs and plans. Where they cannot be forked, a start is slow."""
        if self._pool is None:
            self._pool = Pool(self._workers, TIMEOUT)
        return self._pool

    def _end_workers(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None

    def _validation_batches(self) -> Batches:
        return self._evaluation_batches(self._validation)

    def _test_batches(self) -> Batches:
        return self._evaluation_batches(self._test)

    def _evaluation_batches(self, feed: Any) -> Batches:
        position = self._follower.position
        epoch = position.epoch
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        if epoch and not position.step and not fitting:
            epoch -= 1  # the model is that of the epoch which has just ended
        return EvaluationBatches(feed, epoch, self._shared_pool, *self._place())

    def _place(self) -> tuple[int, int]:
        """The rank and the number of ranks among which the data is divided."""
        # Not trainer.world_size: the ranks of a tensor-parallel group share their data.
        given = self.trainer and self.trainer.distributed_sampler_kwargs
        return (given["rank"], given["num_replicas"]) if given else (0, 1)
