"""The run does the right thing with its data, or says why it cannot."""

import random

import numpy as np
import pytest
import torch
from support import same
from support.datasets import Made, noisy
from support.processes import on_ranks
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler

from paceline import NotExact, Plan, Run, Shuffle, Stream, Weighted


def batches(path, plan, steps=99, state=None, **options):
    with Run(path, plan, state or {}, **options) as run:
        return [step.batch for step in run.take(steps)]


UNSEEDED = random.SystemRandom()
CHANGES = {
    "data": lambda after: Plan(torch.arange(12.0) + after, batch_size=2),
    "transform": lambda after: Plan(range(12), batch_size=2, transform=lambda x: x * (1 + after)),
    "randomness": lambda after: Plan(Made(12, lambda _: UNSEEDED.random()), batch_size=2),
    "stream": lambda after: Plan(Stream(lambda epoch: range(after, 12 + after)), batch_size=2),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cause", CHANGES)
def test_a_resume_whose_first_batch_differs_warns_once(tmp_path, cause, workers):
    batches(tmp_path, CHANGES[cause](0), 3, workers=workers)
    with pytest.warns(NotExact, match=r"the batch of step 3 is not the one.*verify") as caught:
        batches(tmp_path, CHANGES[cause](1), checkpoint="step")
    assert len(caught) == 1


def test_the_first_batch_is_compared_after_a_crash_too(tmp_path):
    with (
        pytest.raises(ZeroDivisionError),
        Run(tmp_path, CHANGES["data"](0), {}, checkpoint="2 steps") as run,
    ):
        for step in run:
            run.log(value=1 / (3 - step.index))
    with pytest.warns(NotExact, match=r"the batch of step 2"):
        batches(tmp_path, CHANGES["data"](1))


def test_other_microbatches_or_a_loop_that_edits_its_batch_raise_no_alarm(tmp_path):
    for size in (None, None, 1, 2, 2):
        plan = Plan(Made(40, noisy), batch_size=4)
        with Run(tmp_path, plan, {}, checkpoint="step", microbatch_size=size) as run:
            for step in run.take(2):
                step.batch[1].add_(random.SystemRandom().random())
    assert run.status == "finished"


def focus(weights):
    weights[8:] = 0


def with_weights(make, kind=torch.ones):
    weights = kind(96)
    sampler = make(weights)
    return dict(batch_size=32, sampler=sampler), lambda: focus(getattr(sampler, "weights", weights))


def with_size(name, **others):
    size = [32]
    return {name: lambda epoch: size[0]} | others, lambda: size.insert(0, 2)


OUTDATED = {
    "a tensor": lambda: with_weights(Weighted),
    "an array": lambda: with_weights(Weighted, np.ones),
    "torch's sampler": lambda: with_weights(lambda weights: WeightedRandomSampler(weights, 96)),
    "a function": lambda: with_weights(lambda weights: lambda epoch: Weighted(weights)),
    "batch_size": lambda: with_size("batch_size"),
    "max_steps_per_epoch": lambda: with_size("max_steps_per_epoch", batch_size=32),
}


@pytest.mark.parametrize("name", OUTDATED)
def test_a_setting_that_the_loop_changes_is_not_ignored_in_silence(name):
    options, change = OUTDATED[name]()
    with (
        pytest.warns(NotExact, match=r"at step 3, .* for epoch 1 .*run\.replan") as caught,
        Run(None, Plan(range(96), epochs=4, **options), {}) as run,
    ):
        for step in run:
            if step.ends_epoch:
                change()
    assert len(caught) == 1


def test_samplers_that_only_have_state_of_their_own_raise_no_alarm():
    own, losses = np.random.default_rng(0), torch.ones(12)
    distributed = DistributedSampler(range(12), 1, 0)
    for sampler in (
        RandomSampler(range(12), generator=torch.Generator()),
        lambda epoch: Shuffle(own.choice(12, 8, replace=False)),
        lambda epoch: iter(range(12)),
        distributed,
        Weighted(losses),
    ):
        with Run(None, Plan(range(12), batch_size=4, epochs=3, sampler=sampler), {}) as run:
            for step in run:
                distributed.set_epoch(step.epoch + 7)
                if isinstance(sampler, Weighted):
                    losses[step.indices] += 1
                    run.replan(sampler=Weighted(losses))
        assert run.status == "finished"


def hugging_face_stream():
    import datasets

    return datasets.Dataset.from_dict({"n": list(range(40))}).to_iterable_dataset(4)


def web_dataset(folder, **options):
    import webdataset

    for shard in range(2):
        if not (path := folder / f"{shard}.tar").exists():
            with webdataset.TarWriter(str(path)) as tar:
                for n in range(20 * shard, 20 * shard + 20):
                    tar.write({"__key__": str(n), "cls": n})
    return webdataset.WebDataset(f"{folder}/{{0..1}}.tar", shardshuffle=False, **options).decode()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("library", ["datasets", "webdataset"])
def test_a_librarys_stream_resumes_exactly(tmp_path, library, workers):
    def plan():
        data = (
            hugging_face_stream().shuffle(seed=0)
            if library == "datasets"
            else web_dataset(tmp_path)
        )
        return Plan(
            data, batch_size=4, epochs=2, transform=lambda row: noisy(row.get("n", row.get("cls")))
        )

    parts = [batches(tmp_path / "run", plan(), steps, workers=workers) for steps in (3, 9, 99)]
    assert same([batch for part in parts for batch in part], batches(None, plan()))
    assert sorted(torch.cat([batch[0] for batch in batches(None, plan(), 10)]).tolist()) == list(
        range(40)
    )


def test_a_stream_that_shuffles_by_the_clock_is_noticed_at_a_resume(tmp_path):
    batches(tmp_path / "run", Plan(web_dataset(tmp_path).shuffle(40), batch_size=8), 2)
    with pytest.warns(NotExact, match="shuffles by the clock"):
        batches(tmp_path / "run", Plan(web_dataset(tmp_path).shuffle(40), batch_size=8))


def test_a_stream_that_is_in_the_state_too_is_refused(tmp_path):
    stream = hugging_face_stream()
    for data in (stream, Stream(lambda epoch: stream)):
        with pytest.raises(ValueError, match=r"state\['data'\] is the plan's own stream"):
            batches(tmp_path / "run", Plan(data, batch_size=4), state={"data": stream})
    assert not (tmp_path / "run").exists()


def test_a_stream_that_is_split_by_rank_already_is_refused_before_the_first_update(tmp_path):
    def refused(rank):
        import webdataset
        from datasets.distributed import split_dataset_by_node

        split = split_dataset_by_node(hugging_face_stream(), rank, 2)
        for data in (split, web_dataset(tmp_path, nodesplitter=webdataset.split_by_node)):
            with pytest.raises(ValueError, match="the ranks get different samples"):
                batches(None, Plan(data, batch_size=4), 1, workers=1)
        whole = batches(None, Plan(web_dataset(tmp_path, nodesplitter=None), batch_size=4))
        return torch.cat([batch["cls"] for batch in whole]).tolist()

    web_dataset(tmp_path)
    first, second = on_ranks(2, refused)
    assert sorted(first + second) == list(range(40))


def test_a_loop_that_passes_its_weights_on_raises_no_alarm_at_a_resume(tmp_path):
    for _ in range(5):
        losses = torch.ones(12)
        plan = Plan(range(12), batch_size=4, epochs=3, sampler=Weighted(losses))
        with Run(tmp_path, plan, {"mine": {"losses": losses}}) as run:
            for step in run.take(2):
                losses[step.indices] += 1
                if step.ends_epoch:
                    run.replan(sampler=Weighted(losses))
    assert run.status == "finished"
