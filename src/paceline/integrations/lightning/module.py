"""The data module: what Lightning asks of its data, answered from a plan."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder

from paceline.data.plan.feed import Feed
from paceline.data.plan.plan import Plan, feed_of
from paceline.data.read.workers.pool import TIMEOUT, Pool
from paceline.integrations.lightning import saving
from paceline.integrations.lightning.batches import (
    Batches,
    EvaluationBatches,
    Readers,
    TrainingBatches,
)
from paceline.integrations.lightning.estimate import count_exactly
from paceline.integrations.lightning.follower import Follower
from paceline.integrations.lightning.limits import Limits
from paceline.integrations.lightning.means import ExactMeans
from paceline.integrations.lightning.position import Position, needs_batches
from paceline.integrations.lightning.prediction import PredictionBatches
from paceline.integrations.lightning.schedulers import Schedulers
from paceline.integrations.lightning.seeds import Seeds
from paceline.timeline.checks import flag, integer
from paceline.timeline.fingerprint import difference

Plans = Plan | Sequence[Plan] | Mapping[str, Plan] | None


class PlanDataModule(LightningDataModule):
    """Makes a `Trainer` follow a plan, end with it, and resume with no batch lost or repeated.

    Args:
        plan: The plan to train on.
        validation, test: A plan to evaluate on, or a list or dict of them. One of several epochs
            follows the training epochs, and its last epoch stays in force.
        predict: The same for `trainer.predict`, which undoes a shuffle. By default, `test` or,
            without that, `validation`.
        workers: The number of processes that prefetch batches, for each rank.
        seed_steps: Seed the global random generators for each step, as a `Run` does, so that
            dropout is the same after a resume. The plan's seed then decides it.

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
        validation: Plans = None,
        test: Plans = None,
        *,
        predict: Plans = None,
        workers: int = 0,
        seed_steps: bool = False,
    ) -> None:
        self._trainer: Trainer | None = None
        super().__init__()
        self._plan, self._follower = plan, Follower(feed_of(plan))
        self._limits, self._schedulers = Limits(self._follower), Schedulers(self._follower)
        self._seeds = Seeds(self._follower, flag("seed_steps", seed_steps))
        self._workers = integer("workers", workers, least=0)
        self._pool: Pool | None = None  # made at first use, for ddp_spawn pickles the module
        self._fitted: Trainer | None = None
        self._validation, self._test = _feeds("validation", validation), _feeds("test", test)
        self._predict = _feeds("predict", predict) or self._test or self._validation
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
            self._join(trainer)

    def train_dataloader(self) -> Batches:
        """This rank's batches of the current epoch. The trainer gets those that remain."""
        trainer, follower, place = self.trainer, self._follower, self._place()
        if trainer is None or not follower.is_fitting or not needs_batches(trainer):
            return TrainingBatches(follower.feed, follower.epoch, place)  # the user's own call
        # The learning rate finder takes all callbacks away, and undoes its steps afterwards.
        if is_lr_finder := follower not in trainer.callbacks:  # type: ignore[attr-defined]
            epochs = follower.feed.last_epoch(trainer.current_epoch) + 1
            batches = TrainingBatches(follower.feed, trainer.current_epoch % epochs, place)
        else:
            batches = follower.batches(trainer, place)
            batches.on_fetch = self._seeds.on_fetch
        self._limits.before_epoch(trainer, batches, is_lr_finder=is_lr_finder)
        return batches

    def predict_dataloader(self) -> Any:
        """This rank's batches to predict on."""
        if self._predict is None:
            raise ValueError(
                "there is no plan to predict on; pass PlanDataModule(..., predict=Plan(...))"
            )
        return self._evaluation_batches(self._predict, PredictionBatches)

    def state_dict(self) -> dict[str, Any]:
        """The position in the plan, and the plan's fingerprint, as plain values."""
        state = saving.saved(self._follower.feed, self._follower.position)
        if self.trainer is not None:
            state["metrics"] = self._schedulers.metrics(self.trainer)
            state["generators"] = self._seeds.digests()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a checkpoint. It raises `PlanChanged` if a finished step would change."""
        follower = self._follower
        if self.trainer is not None and self.trainer.state.fn != "fit":
            follower.position = Position(**state_dict["position"])
            return
        follower.feed, follower.position = saving.restored(follower.feed, state_dict)
        is_changed = difference(state_dict["plan"], follower.feed.fingerprint()) is not None
        self._schedulers.resume(state_dict.get("metrics", {}), plan_changed=is_changed)
        self._seeds.resume(state_dict.get("generators", {}))

    def teardown(self, stage: str) -> None:
        """End the workers, and leave the trainer."""
        self._leave()

    def on_exception(self, exception: BaseException) -> None:
        """End the workers, and leave the trainer."""
        self._leave()

    def _join(self, trainer: Any) -> None:
        """Set a trainer up for one `fit`. A new trainer starts the plan afresh."""
        if any(isinstance(callback, BatchSizeFinder) for callback in trainer.callbacks):
            raise ValueError(
                "the batch size finder cannot change a plan's batch size; run it on a DataLoader, "
                "and give its result to Plan(batch_size=...)"
            )
        if trainer is not self._fitted:
            self._fitted, self._follower.position = trainer, Position()
        self._follower.is_fitting = True
        # They come first, so that all is current in whichever hook saves a checkpoint.
        ours = self._schedulers, self._follower, self._limits, self._seeds
        trainer.callbacks = [*ours, *_others(trainer)]
        trainer.reload_dataloaders_every_n_epochs = 1
        self._limits.join(trainer)
        count_exactly(trainer, self._plan)

    def _leave(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool, self._follower.is_fitting = None, False
        self._limits.put_back()
        if (trainer := self.trainer) is not None:
            trainer.callbacks = _others(trainer)  # type: ignore[attr-defined]

    def _shared_pool(self) -> Pool:
        """The workers of all epochs and plans. Where they cannot be forked, a start is slow."""
        if self._pool is None:
            self._pool = Pool(self._workers, TIMEOUT)
        return self._pool

    def _validation_batches(self) -> Any:
        return self._evaluation_batches(self._validation)

    def _test_batches(self) -> Any:
        return self._evaluation_batches(self._test)

    def _evaluation_batches(self, feeds: Any, kind: type[Batches] = EvaluationBatches) -> Any:
        position = self._follower.position
        epoch = position.epoch
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        if epoch and not position.step and not fitting:
            epoch -= 1  # the model is that of the epoch which has just ended
        batches = partial(kind, epoch=epoch, place=self._place())
        if isinstance(feeds, dict):
            return {name: batches(feed) for name, feed in feeds.items()}
        return list(map(batches, feeds)) if isinstance(feeds, list) else batches(feeds)

    def _place(self) -> Readers:
        # Not trainer.world_size: the ranks of a tensor-parallel group share their data.
        given = (self.trainer and self.trainer.distributed_sampler_kwargs) or {}
        return Readers(self._shared_pool, given.get("rank", 0), given.get("num_replicas", 1))


def _feeds(name: str, plans: Plans) -> Feed | list[Feed] | dict[str, Feed] | None:
    if plans is None:
        return None
    if not isinstance(plans, Mapping | Sequence):
        return feed_of(plans, name)
    if not plans:
        raise ValueError(f"{name} is empty; give it at least one plan, or leave it out")
    if isinstance(plans, Mapping):
        return {key: feed_of(plan, f"{name}[{key!r}]") for key, plan in plans.items()}
    return [feed_of(plan, f"{name}[{place}]") for place, plan in enumerate(plans)]


def _others(trainer: Any) -> list[Any]:
    ours = Schedulers, Follower, Limits, Seeds
    return [callback for callback in trainer.callbacks if not isinstance(callback, ours)]
