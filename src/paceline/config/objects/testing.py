"""Scoring a trained run on its config's test data."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from paceline.checkpoint.loading import load
from paceline.config import datasets, schema
from paceline.config.calls import build
from paceline.config.files import Source
from paceline.config.objects import objective, plans, predictions, sampling, training
from paceline.config.objects.parallel import Launch
from paceline.config.schema import Config, Validation
from paceline.data.plan.plan import Plan
from paceline.run.run import Run
from paceline.store.control import Control
from paceline.timeline.samplers import InOrder

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def test(
    source: Source,
    folder: Path,
    at: int | str | None,
    output: Path | None,
    rendezvous: str | None,
    say: Callable[[str], None],
) -> tuple[int, dict[str, float]] | None:
    """The step that was loaded and its scores, on rank 0. `output` gets the predictions."""
    config, mistakes = schema.read(source), source.mistakes
    launch = Launch.from_environment(rendezvous)
    if not (config.data.test or mistakes.any_at("data.test")):
        mistakes.add(
            "data.test", "is missing; add it here, as 'data.test={_target_: my_code.load}'"
        )
    with mistakes.noted("run.device"):
        device = launch.device(config.run.device)
    mistakes.report()
    if output is not None:
        predictions.check(output, config)

    with launch.process_group(device):
        with mistakes.noted("model"):
            made = training.make_model(config)
            state = {"model": (model := launch.parallelize(made, config.parallel, device))}
        mistakes.report()
        try:
            step = load(folder, state, at)
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise ValueError(f"the model is not the one that was trained: {cause}") from None
        with mistakes.noted("data.test"):
            plan = _plan(config, _batch_size(config, folder, launch.size), say)
        with mistakes.noted("objective" if config.objective else "loss"):
            measure = objective.make(config, model, device)
        mistakes.report()

        def cast(function: Callable[[Any], Any], batch: Any) -> Any:
            dtype = _DTYPES.get(config.precision)
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                values = function(batch)
            return {"loss": values} if torch.is_tensor(values) else values

        keys = ("workers", "worker_timeout", "weigh")
        options = build({key: getattr(config.run, key) for key in keys})
        with Run(None, plan, state, device=device, progress=False, **options) as run:
            scores = run.evaluate(partial(cast, measure), plan, weigh=options["weigh"])
            if output is not None:
                rows = run.predict(partial(cast, partial(predictions.of, model)), plan)
    if launch.rank:
        return None
    if output is not None:
        predictions.write(rows, output, with_class=objective.is_classifier(config))
    return step, {f"test_{name}": value for name, value in scores.items()}


def _plan(config: Config, batch_size: int, say: Callable[[str], None]) -> Plan:
    """All the test data in order, prepared as for the first validation unless `test` differs."""
    assert config.data.test is not None
    data = plans.seeded(config.data.test, config.plan.seed)
    datasets.size_of(data)
    keys, usual = config.test, next(iter(config.validations.values()), Validation())
    if config.plan.transform and not (keys.transform or config.validations):
        say("plan.transform is taken for augmentation; if the test needs it, give test.transform")
    return Plan(
        data,
        batch_size=keys.batch_size or usual.batch_size or batch_size,
        epochs=1,
        seed=config.plan.seed,
        sampler=sampling.sampler(None, data, sampling.SplitIndices(), InOrder)[0],
        transform=build(keys.transform or usual.transform),
        collate=build(keys.collate or usual.collate or config.plan.collate),
    )


def _batch_size(config: Config, folder: Path, ranks: int) -> int:
    """As many samples as training held in memory at once. Its data need not be loaded for that."""
    sizes = [e["batch_size"] or -(-e["samples"] // e["steps"]) for e in Control(folder).epochs()]
    given = config.plan.batch_size  # a stream of unknown length has no epochs to go by
    largest = max(sizes, default=given if isinstance(given, int) else 1)
    return int(min(largest, (config.run.microbatch_size or largest) * ranks))
