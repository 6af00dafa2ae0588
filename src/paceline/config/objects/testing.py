"""Scoring trained runs on their configs' test or validation data."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from paceline.checkpoint.loading import load
from paceline.config import datasets, schema
from paceline.config.calls import build
from paceline.config.errors import first_clause, is_refusal
from paceline.config.files import Source
from paceline.config.mistakes import Mistakes
from paceline.config.objects import models, objective, plans, predictions, sampling
from paceline.config.objects.parallel import Launch
from paceline.config.objects.sampling import SplitIndices
from paceline.config.schema import OMITTED, Config, Validation
from paceline.data.plan.plan import Plan
from paceline.run.provenance import warn_of_changes
from paceline.run.run import Run
from paceline.store.control import Control
from paceline.store.folder import Folder
from paceline.timeline.samplers import InOrder, Shuffle

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Tested(NamedTuple):
    step: int  # that was loaded
    scores: dict[str, float]
    predictions: predictions.Columns


class Tester:
    """Scores one run after another, in one process group.

    Args:
        on: "test" or "validation".
        predicts: Whether to keep each sample's output.
    """

    def __init__(self, stack: ExitStack, on: str, predicts: bool, rendezvous: str | None) -> None:
        self._stack, self._on, self._predicts = stack, on, predicts
        self._has_group = False
        self.launch = Launch.from_environment(rendezvous)

    def test(self, source: Source, folder: Path, at: int | str | None) -> Tested:
        with _own_modules(source):
            config, mistakes = schema.read(source), source.mistakes
            _check(config, self._on, mistakes)
            with mistakes.noted("run.device"):
                device = self.launch.device(config.run.device)
            mistakes.report()
            if self._predicts and config.objective:
                raise ValueError(
                    "--predictions needs a config with `loss`: an objective does not show what the "
                    "model gives; in a script, call paceline.load and run.predict"
                )
            if not self._has_group:
                self._stack.enter_context(self.launch.process_group(device))
                self._has_group = True
            return self._tested(config, mistakes, folder, at, device)

    def _tested(
        self, config: Config, mistakes: Mistakes, folder: Path, at: Any, device: torch.device
    ) -> Tested:
        ranks, is_test = self.launch.size, self._on == "test"
        with mistakes.noted("model"):
            _, state = models.make(config, self.launch, device)
        mistakes.report()
        try:
            step = load(folder, state, at)
        except (KeyError, RuntimeError, ValueError) as error:
            if is_refusal(error):
                raise
            cause = first_clause(error)
            raise ValueError(f"the model is not the one that was trained: {cause}") from None
        if self.launch.rank == 0:
            warn_of_changes(Folder.at(folder), state, step)
        model = models.scored(state)
        with mistakes.noted("data.test" if is_test else "data"):
            data, side = _test_data(config) if is_test else _validation_data(config, folder)
            plan = _plan(config, data, side, _batch_size(config, folder, ranks), is_test=is_test)
        with mistakes.noted("objective" if config.objective else "loss"):
            aim = objective.make(config, model, model, device)
        mistakes.report()

        def cast(function: Callable[[Any], Any], batch: Any) -> Any:
            dtype = _DTYPES.get(config.precision)
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                values = function(batch)
            return {"loss": values} if torch.is_tensor(values) else values

        workers, timeout, columns = config.run.workers, config.run.worker_timeout, {}
        with Run(
            None,
            plan,
            state,
            device=device,
            progress=False,
            workers=workers,
            worker_timeout=timeout,
        ) as run:
            scores = run.evaluate(partial(cast, aim.score), plan, weigh=aim.weigh_score)
            if self._predicts:
                rows = run.predict(partial(cast, partial(predictions.of, model)), plan)
                columns = predictions.named(rows, data, side.indices[0], config)
        prefix = "test" if is_test else "val"
        return Tested(step, {f"{prefix}_{name}": value for name, value in scores.items()}, columns)


@contextmanager
def _own_modules(source: Source) -> Iterator[None]:
    """The next run may come from a copy of the project, whose modules have the same names."""
    path, before, folders = list(sys.path), set(sys.modules), list(map(str, source.folders))
    try:
        yield
    finally:
        sys.path[:] = path
        added = sys.modules.keys() - before
        own = {name for name in added if "." not in name and _is_in(name, folders)}
        for name in added:
            if name.partition(".")[0] in own:
                del sys.modules[name]


def _is_in(name: str, folders: list[str]) -> bool:
    spec = PathFinder.find_spec(name, folders)
    return spec is not None and spec.origin == getattr(sys.modules[name], "__file__", None)


def _check(config: Config, on: str, mistakes: Mistakes) -> None:
    data = config.data
    if on == "test" and not (data.test or mistakes.any_at("data.test")):
        hint = ", or give --on validation" * bool(config.validations)
        example = "'data.test={_target_: my_code.load}'"
        mistakes.add("data.test", f"is missing; add it here, as {example}{hint}")
    if on == "validation" and not mistakes.any_at("data"):
        if not (data.validation or data.holdout or data.folds):
            mistakes.add("data", "has no validation, holdout or folds to score")
        elif data.epochs_per_fold:
            mistakes.add("data.epochs_per_fold", "the model has trained on every fold")
    if config.plan.transform and config.test.transform is OMITTED and not config.validations:
        mistakes.add(
            "test.transform",
            "is missing; repeat plan.transform here if it prepares the data, or give "
            "test.transform=null if it only augments",
        )


def _test_data(config: Config) -> tuple[Any, SplitIndices]:
    assert config.data.test is not None
    return plans.seeded(config.data.test, config.plan.seed), SplitIndices()


def _validation_data(config: Config, folder: Path) -> tuple[Any, SplitIndices]:
    if config.data.validation:
        return plans.seeded(config.data.validation, config.plan.seed), SplitIndices()
    data = plans.seeded(config.data.train, config.plan.seed)
    training, held = sampling.split(config.data, data)
    sampler, _ = sampling.sampler(config.plan.sampler, data, training, Shuffle)
    stored = Folder.at(folder).read_manifest()["plan"]["by_epoch"][0]
    if str(sampler(0)) != stored["sampler"]:
        raise ValueError(
            f"the split has changed, so the model may have trained on these samples: it trained "
            f"on {stored['sampler']}, and the training side is now {sampler(0)}"
        )
    return data, SplitIndices([np.sort(np.asarray(held.indices[0]))])


def _plan(config: Config, data: Any, side: SplitIndices, batch_size: int, *, is_test: bool) -> Plan:
    """All the data in order, prepared as for the first validation unless `test` differs."""
    datasets.size_of(data)  # refuses what no plan could read
    usual = next(iter(config.validations.values()), Validation())
    keys = config.test if is_test or not config.validations else usual
    transform = usual.transform if keys.transform is OMITTED else keys.transform
    return Plan(
        data,
        batch_size=keys.batch_size or usual.batch_size or batch_size,
        epochs=1,
        seed=config.plan.seed,
        sampler=sampling.sampler(None, data, side, InOrder)[0],
        transform=None if transform is OMITTED else build(transform),
        collate=build(keys.collate or usual.collate or config.plan.collate),
    )


def _batch_size(config: Config, folder: Path, ranks: int) -> int:
    """As many samples as training held in memory at once. Its data need not be loaded for that."""
    sizes = [e["batch_size"] or -(-e["samples"] // e["steps"]) for e in Control(folder).epochs()]
    given = config.plan.batch_size  # a stream of unknown length has no epochs to go by
    largest = max(sizes, default=given if isinstance(given, int) else 1)
    return int(min(largest, (config.run.microbatch_size or largest) * ranks))
