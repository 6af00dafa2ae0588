import gc
import os
import pickle
import threading
import weakref
from itertools import count, islice

import numpy as np
import pytest
import torch
from support import same, until
from support.processes import on_ranks, started
from torch.utils.data import Subset, TensorDataset

from paceline import InOrder, Mix, Plan, Run, Zip
from paceline.data import gather_ahead
from paceline.data.plan.plan import feed_of
from paceline.data.sources import edits
from paceline.data.sources.arrays import Column

WIDE = 2**13  # floats in a row, so that two steps of four rows are worth a thread


def rows(count=64, width=WIDE):
    return torch.rand(count, width)


def helpers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("paceline-gather")]


def helpers_end():
    return until(lambda: not helpers(), 20)


def steps_take(seconds):
    """A clock for the module, which reads it before and after each step."""
    return count(step=seconds).__next__


@pytest.fixture(autouse=True)
def slow_steps(monkeypatch):
    monkeypatch.setattr(gather_ahead, "perf_counter", steps_take(1))
    yield
    gc.collect()  # a traceback may hold a loader
    helpers_end()


def one_by_one(plan):
    return [plan.batch(step) for step in range(plan.total_steps)]


def table(count=20):
    return {"x": rows(count), "y": torch.randint(9, (count,))}


DATA = {
    "a tensor": rows,
    "odd rows": lambda: (rows(width=WIDE + 1), torch.rand(64) > 0.5),
    "a view with gaps": lambda: rows(width=2 * WIDE)[:, ::2],
    "text and arrays beside": lambda: {"x": rows(), "y": np.arange(64), "z": np.array(["a"] * 64)},
    "a subset": lambda: Subset(TensorDataset(rows(), torch.arange(64)), range(60, 3, -1)),
    "a mix": lambda: Mix({"a": table(), "b": table(30), "c": table(7)}),
    "a mix by batch": lambda: Mix({"a": table(), "b": table(30)}, per_batch=True),
    "a zip": lambda: Zip({"a": table(), "b": Mix({"c": rows(9), "d": rows(7)})}, {"b": 3}),
}


@pytest.mark.parametrize("make", DATA.values(), ids=DATA)
def test_a_helper_thread_gives_the_same_batches_and_ends_with_them(make):
    plan = Plan(make(), batch_size=[5, 7], epochs=2).replan(3, batch_size=6)
    batches, expected = iter(plan.loader()), one_by_one(plan)
    assert same(list(islice(batches, 4)), expected[:4]) and helpers()
    assert same(list(batches), expected[4:]) and helpers_end()


def test_a_loop_with_no_work_to_overlap_gets_no_thread(monkeypatch):
    monkeypatch.setattr(gather_ahead, "perf_counter", steps_take(1e-5))
    assert not any(helpers() for _ in Plan(rows(), batch_size=4).loader())


def test_a_mix_read_as_one_table_has_the_rows_of_its_sources():
    x = rows(30, 3)
    sources = {"a": x[:10].numpy(), "b": Subset(x, range(10, 25)), "c": x[25:]}
    plan = Plan(Mix(sources), batch_size=4)
    assert same(list(plan.loader()), [x[plan.indices(step)] for step in range(8)])


def in_inference_mode(x):
    with torch.inference_mode():
        x.add_(1)


EDITS = {
    "in place": lambda x: x.add_(1),
    "a view": lambda x: x[:, -1].add_(1),
    "data": lambda x: x.data.add_(1),
    "numpy": lambda x: x.numpy().__iadd__(1),
    "dlpack": lambda x: torch.from_dlpack(x).add_(1),
    "inference": in_inference_mode,
    "and then a new plan": lambda x: Plan(x.data.add_(1), batch_size=1),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("options", [{}, {"microbatch_size": 3}])
def test_an_edit_is_seen_at_the_next_step(edit, options):
    with torch.inference_mode(edit is in_inference_mode):
        x = rows()
    plan = Plan((x, rows()), batch_size=4, epochs=2)
    with Run(None, plan, {}, **options) as run:
        for step in run:
            batch = torch.cat([part[0] for part, _ in step.microbatches])
            assert same(batch, x[step.indices])
            if step.index in (8, 9, 20):  # the first is while the thread copies the next chunk
                assert helpers()
                edit(x)


def from_numpy(_):
    return torch.from_numpy(array := np.zeros((64, WIDE))), array


def with_array(_):
    return (x := rows())[:60], x.numpy()


def exported(_):
    return (x := rows()), torch.from_dlpack(x)


def with_its_base_exported(_):
    return (x := rows())[:60], torch.from_dlpack(x)


def mapped(folder):
    x = torch.from_file(str(folder / "x"), shared=True, size=64 * WIDE).view(64, WIDE)
    return x, np.memmap(folder / "x", np.float32)


def shared(_):
    x = rows().share_memory_()
    return x, np.memmap(f"/proc/self/fd/{x.untyped_storage()._get_shared_fd()}", np.float32)


@pytest.mark.parametrize(
    "make", [from_numpy, with_array, exported, with_its_base_exported, mapped, shared]
)
def test_memory_that_others_can_write_to_is_gathered_at_its_step(make, tmp_path):
    if make is shared and not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc")
    x, alias = make(tmp_path)
    plan = Plan(x, batch_size=4)
    for step, batch in enumerate(plan.loader()):
        assert same(batch, x[plan.indices(step)]) and not helpers()
        alias += 1


@pytest.mark.parametrize("fault", ["a function is gone", "the mark stays on"])
def test_under_a_torch_that_cannot_notice_edits_nothing_is_gathered_ahead(fault, monkeypatch):
    monkeypatch.setattr(edits, "_passes_self_test", edits._passes_self_test.__wrapped__)
    if fault == "a function is gone":
        monkeypatch.delattr(torch, "_lazy_clone")
    else:
        monkeypatch.setattr(edits, "_has_mark", lambda _: True)
    plan = Plan(x := rows(), batch_size=4)
    for step, batch in enumerate(plan.loader()):
        assert same(batch, x[plan.indices(step)]) and not helpers()
        x += 1


def test_a_tensor_is_gathered_ahead_once_its_array_is_gone_and_by_several_plans():
    x = rows()
    x.numpy()
    plans = [Plan(x[:32], batch_size=4), Plan(x[32:], batch_size=4)]
    loaders = [iter(plan.loader()) for plan in plans]
    for batches in loaders:
        list(islice(batches, 4))
    assert len(helpers()) == 2
    del loaders, batches
    assert helpers_end()


def test_an_edit_of_a_subset_or_of_one_source_is_seen_at_the_next_step():
    x, chosen = rows(), np.arange(64)
    sources = {"a": x[:32].clone(), "b": x[32:].clone()}
    subset, mix = Plan(Subset(x, chosen), batch_size=4), Plan(Mix(sources), batch_size=4)
    for step, batches in enumerate(zip(subset.loader(), mix.loader(), strict=True)):
        assert same(batches[0], x[chosen[subset.indices(step)]])
        assert same(batches[1], torch.cat(list(sources.values()))[mix.indices(step)])
        if step == 8:
            np.random.shuffle(chosen)
            sources["b"].data.zero_()


def test_each_batch_is_a_tensor_by_itself():
    plan = Plan(rows(width=WIDE + 1), batch_size=3, epochs=2)
    batches = iter(plan.loader())
    with torch.inference_mode():
        list(islice(batches, 9))
    for step, batch in enumerate(batches, 9):
        assert same(batch, plan.batch(step)) and not (batch._version or batch.is_inference())
        assert len(pickle.dumps(batch)) < batch.nbytes + 1000 and batch.data_ptr() % 16 == 0
        batch.zero_()


def test_it_gathers_into_the_memory_that_is_offered_and_holds_two_chunks_at_most():
    offered = []

    def allocate(shape, dtype):
        assert threading.current_thread() is threading.main_thread()
        offered.append(torch.empty(shape, dtype=dtype))
        return offered[-1]

    plan = Plan(rows(), batch_size=16, epochs=32)
    feed, used = feed_of(plan), 0
    for spec, batch in feed.reader.read_each(feed.specs(), allocate):
        assert same(batch, plan.batch(spec.step))
        assert any(batch is memory or batch._base is memory for memory in offered[-2:])
        used += batch.nbytes
        assert sum(memory.nbytes for memory in offered) - used <= 2 * 2**23
    assert len(offered) < 16


@pytest.mark.parametrize("zipped", [False, True])
def test_an_error_comes_at_its_own_step(zipped):
    def failing(specs):
        yield from islice(specs, 11)
        raise OSError("no more")

    x = rows()
    feed = feed_of(Plan(Zip({"a": x, "b": rows(9)}, {"b": 9}) if zipped else x, batch_size=4))
    batches = feed.reader.read_each(failing(feed.specs()))
    assert len(list(islice(batches, 11))) == 11
    with pytest.raises(OSError, match="no more"):
        next(batches)

    data = Subset(x, [*range(44), 99, *range(19)])
    plan = Plan(Zip({"a": data, "b": x}) if zipped else data, batch_size=4, sampler=InOrder())
    batches = iter(plan.loader())
    assert len(list(islice(batches, 11))) == 11
    with pytest.raises(IndexError, match="99"):
        next(batches)


def test_a_forked_child_goes_on_without_the_thread():
    def forking():
        take, has_begun, has_forked = Column.take, threading.Event(), threading.Event()

        def held(*arguments):
            if threading.current_thread() in helpers() and len(arguments[1]) == 24:
                has_begun.set()
                has_forked.wait()
            return take(*arguments)

        Column.take, gather_ahead.perf_counter = held, steps_take(1)
        plan = Plan(rows(), batch_size=4)
        batches = iter(plan.loader())
        list(islice(batches, 4))
        has_begun.wait()
        if not (child := os.fork()):
            os._exit(0 if same(list(batches), one_by_one(plan)[4:]) else 1)
        has_forked.set()
        return os.waitpid(child, 0)[1], same(list(batches), one_by_one(plan)[4:])

    with started(forking) as child:
        assert child.result() == (0, True)


def test_a_run_drops_what_is_gathered_when_the_plan_the_step_or_the_data_changes(tmp_path):
    data, seen = {"x": rows()}, []

    def score(batch):
        return {"mean": batch.double().mean(), "threads": len(helpers())}

    with Run(tmp_path, Plan(data, batch_size=4, epochs=3), {}, checkpoint="10 steps") as run:
        for step in run:
            assert same(step.batch["x"], data["x"][run.plan.indices(step.index)])
            seen.append(step.index)
            if len(seen) == 6:
                run.replan(batch_size=5)
            elif len(seen) == 12:
                run.skip(steps=[13])
            elif len(seen) == 18:
                run.rewind(10)
            elif len(seen) == 24:
                data["x"] = rows()
                run.reload_data()
            elif len(seen) == 30:
                scores = run.evaluate(score, Plan(x := rows(), batch_size=4))
                assert scores["mean"] == pytest.approx(x.double().mean().item())
                assert scores["threads"] > 1 and until(lambda: len(helpers()) == 1)
                break
    assert seen[17:19] == [17, 10] and helpers_end()


def test_a_loop_that_keeps_a_few_batches_does_not_keep_all_the_data(monkeypatch):
    monkeypatch.setattr(gather_ahead, "_CHUNK", 2**19)
    monkeypatch.setattr(gather_ahead, "_MOST_KEPT", 2**21)
    empty, chunks = Column.empty, []

    def noted(*arguments):
        chunks.append(weakref.ref(memory := empty(*arguments)))
        return memory

    monkeypatch.setattr(Column, "empty", noted)
    plan = Plan(rows(), batch_size=1, epochs=8)
    kept = list(islice(plan.loader(), 0, None, 10))
    assert same(kept, [plan.batch(step) for step in range(0, 512, 10)])
    assert 2**21 < sum(chunk().nbytes for chunk in chunks if chunk() is not None) <= 2**21 + 2**20


@pytest.mark.parametrize("mixed", [False, True])
def test_a_tensor_that_moves_to_shared_memory_is_followed(mixed):
    x = rows(width=4)
    plan = Plan(Mix({"a": x[:32], "b": x[32:]}) if mixed else x, batch_size=4)
    for step, batch in enumerate(plan.loader()):
        assert same(batch, x[plan.indices(step)])
        if step == 8:
            x.share_memory_().add_(1)


def test_the_data_of_an_epoch_is_freed_before_that_of_the_next_is_made():
    made = []

    def data(epoch):
        assert all(earlier() is None for earlier in made)
        made.append(weakref.ref(x := rows(8, 2)))
        return {"x": x}

    assert len(list(Plan(data, batch_size=4, epochs=3).loader())) == 6


def test_a_loader_goes_on_after_a_sample_that_raises():
    plan = Plan([1, 0, 2], batch_size=1, sampler=InOrder(), transform=lambda n: 2 // n)
    batches = iter(plan.loader())
    next(batches)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert same(list(batches), [torch.tensor([1])])


def test_each_rank_gathers_its_own_slice_ahead_and_sees_edits():
    def train(rank):
        gather_ahead.perf_counter, x = steps_take(1), rows(65)
        with Run(None, Plan(x, batch_size=16, epochs=4), {}, microbatch_size=5) as run:
            for step in run:
                assert same(torch.cat([part for part, _ in step.microbatches]), x[step.indices])
                assert same(step.indices, run.plan.indices(step.index)[8 * rank :][:8]) or (
                    step.ends_epoch and step.weight == 2 * (1 - rank)
                )
                if step.index == 7:
                    had_helper = bool(helpers())
                    x.data.add_(1)
        return had_helper

    assert on_ranks(2, train) == [True, True]
