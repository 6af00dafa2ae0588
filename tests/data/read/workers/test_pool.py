import gc
import multiprocessing
import os
import signal
import subprocess
import tempfile
import threading
import time
import traceback
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from support import is_gone, output_of, python, same, until, with_tmpfs
from support.datasets import Made, batches, fatal, large, noisy, stuck
from support.processes import started
from torch.utils.data import default_collate, get_worker_info

from paceline import InOrder, Plan, Run, Stream, TokenBudget, pad_collate
from paceline.data.read.workers.pool import Pool


def children():
    return {child.pid for child in multiprocessing.active_children()}


def test_a_batch_that_is_kept_is_never_overwritten():
    plan = Plan(Made(200, large), batch_size=4)
    kept = [batch[1:].numpy() for batch in plan.loader(workers=2)]
    assert same(kept, [batch[1:].numpy() for batch in plan.loader()])


@pytest.mark.parametrize(
    "collate",
    [
        list,
        pad_collate(0),
        lambda rows: [row.numpy() for row in rows],
        lambda rows: {"text": [str(len(row)) for row in rows], "none": None, "set": {1}},
        lambda rows: (rows[0].bfloat16(), rows[0] > 3, rows[0][:0], rows[0][::7], rows[0].sum()),
    ],
)
def test_ragged_and_odd_batches_arrive_unchanged(collate):
    plan = Plan(Made(12, lambda n: large(n).repeat(1 + n)), batch_size=3, collate=collate)
    assert same(list(plan.loader(workers=2)), list(plan.loader()))


def test_the_layout_of_a_batch_arrives_unchanged():
    plan = Plan(Made(4, large), batch_size=4, collate=lambda rows: torch.stack(rows).T[1:])
    (batch,) = plan.loader(workers=1)
    assert batch.stride() == plan.batch(0).stride() == (1, 3000)


def test_one_pool_of_single_threads_serves_all_epochs_and_every_validation():
    data = Made(12, lambda _: (os.getpid(), torch.get_num_threads()))
    samplers = [InOrder(), TokenBudget([1] * 12, 5), InOrder(range(4))]
    plan = Plan(data, batch_size=[2, None, 3], epochs=3, sampler=samplers)
    seen = []

    def record(batch):
        seen.append(batch)
        return {}

    with Run(None, plan, {}, workers=2) as run:
        for step in run:
            seen.append(step.batch)
            run.evaluate(record, Plan(data, batch_size=6))
        pool = children()
    pids, threads = (set(torch.cat(column).tolist()) for column in zip(*seen, strict=True))
    assert pids == pool and len(pool) == 2 and threads == {1}
    assert not children()


def test_the_next_epoch_is_read_while_this_one_ends(tmp_path):
    def data(epoch):
        def read(index):
            (tmp_path / f"{epoch}").touch()
            return index

        return Made(2, read)

    with Run(None, Plan(data, batch_size=1, epochs=2), {}, workers=1) as run:
        for step in run.take(2):
            assert not step.ends_epoch or until((tmp_path / "1").exists)


def test_validation_data_that_cannot_be_pickled_reaches_forked_workers():
    lock = threading.Lock()
    validation = Plan(Made(4, lambda index: float(index + lock.locked())), batch_size=2)
    plan = Plan(Made(20, noisy), batch_size=2)
    with Run(None, plan, {}, workers=2) as run:
        for step in run:
            assert same(step.batch, plan.batch(step.index))
            assert run.evaluate(lambda batch: {"mean": batch.mean()}, validation) == {"mean": 1.5}


class Picky(Exception):
    def __init__(self, what, why):
        super().__init__(f"{what} is {why}")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("error", [KeyError("lost"), Picky("it", "lost"), StopIteration("lost")])
def test_an_error_in_a_sample_keeps_its_traceback_and_names_its_place(workers, error):
    def own_reader(index):
        if index == 7:
            raise error
        return index

    seen = []
    with pytest.raises(Exception, match="step 2, epoch 0, index 7") as caught:
        seen.extend(
            Plan(Made(12, own_reader), batch_size=3, sampler=InOrder()).loader(workers=workers)
        )
    text = "".join(traceback.format_exception(caught.value))
    assert "in own_reader" in text and "lost" in text and len(seen) == 2
    assert isinstance(caught.value, KeyError) == isinstance(error, KeyError)


def test_a_killed_worker_is_replaced_and_its_batch_made_again(tmp_path):
    plan = Plan(Made(40, partial(fatal, tmp_path / "died", 13)), batch_size=4)
    with pytest.warns(UserWarning, match=r"a worker died \(signal SIGKILL\)"):
        made = list(plan.loader(workers=2))
    assert same(made, list(plan.loader()))


@pytest.mark.filterwarnings("ignore:a worker died")
def test_a_worker_that_keeps_dying_is_reported_with_step_and_indices():
    plan = Plan(Made(9, partial(fatal, None, 5)), batch_size=2, sampler=InOrder())
    with pytest.raises(RuntimeError, match=r"died 3 times.*step 2, epoch 0, indices \[4, 5\]"):
        list(plan.loader(workers=2))
    assert not children()


def test_a_stuck_worker_is_reported_with_step_and_indices():
    plan = Plan(Made(9, stuck), batch_size=2, sampler=InOrder())
    with pytest.raises(TimeoutError, match=r"step 2, epoch 0, indices \[4, 5\]"):
        list(plan.loader(start=2, workers=1, worker_timeout=0.2))
    assert not children()


def test_leaving_a_loader_early_ends_its_workers():
    for _ in Plan(Made(90, int), batch_size=2).loader(workers=2):
        assert len(children()) == 2
        break
    assert not children()


def test_dropped_iterators_leave_no_work_and_hold_no_slots():
    plan = Plan(Made(40, large), batch_size=4)
    expected = list(plan.loader())
    with Pool(2, 60) as pool:
        for _ in range(300):
            assert same(next(batches(pool, plan)), expected[0])
        assert same(list(batches(pool, plan)), expected)
        assert [(len(w.tasks), len(w.free)) for w in pool._workers] == [(0, 8)] * 2


def test_a_wait_can_be_ended_and_workers_skip_what_was_dropped(tmp_path):
    def read(index):
        (tmp_path / str(index)).touch()
        return until((tmp_path / "go").exists)

    def give_up():
        if (tmp_path / "0").exists():
            raise InterruptedError

    with Pool(1, 60) as pool:
        later = Plan(range(4), batch_size=4)
        next(batches(pool, later))
        with pytest.raises(InterruptedError):
            plan = Plan(Made(9, read), batch_size=1, sampler=InOrder())
            next(batches(pool, plan, while_waiting=give_up))
        next(batches(pool, later, while_waiting=(tmp_path / "go").touch))
    assert {path.name for path in tmp_path.iterdir()} == {"0", "go"}


def test_get_worker_info_answers_for_indexed_data_and_not_for_a_stream():
    def info(_):
        found = get_worker_info()
        return found and (found.id, found.num_workers, len(found.dataset), found.seed)

    def collate(samples):
        return samples[0], default_collate([torch.ones(1)]).is_shared()

    options = dict(batch_size=1, transform=info, collate=collate)
    seen = sorted(set(Plan(range(8), **options).loader(workers=2)))
    assert [(found[:3], shared) for found, shared in seen] == [((n, 2, 8), False) for n in (0, 1)]
    assert seen[1][0][3] == seen[0][0][3] + 1
    assert list(Plan(Stream(lambda e: [1]), **options).loader(workers=2)) == [(None, False)]


@pytest.mark.parametrize("mode", ["rb", "r+b", "temporary"])
def test_forked_workers_seek_in_a_file_without_moving_each_other(tmp_path, mode):
    records = np.arange(100).repeat(1024).tobytes()  # each as large as the file's buffer
    (tmp_path / "records").write_bytes(records)

    def read(index):
        file.seek(8192 * index)
        time.sleep(0.001)
        return np.frombuffer(file.read(8), np.int64)[0]

    with (
        tempfile.NamedTemporaryFile()
        if mode == "temporary"
        else open(tmp_path / "records", mode) as file
    ):
        if mode == "temporary":
            file.write(records)
        plan = Plan(Made(100, read), batch_size=5)
        plan.batch(0)
        for step, batch in enumerate(plan.loader(workers=2)):
            assert batch.tolist() == plan.batch(step).tolist() == plan.indices(step).tolist()


def test_workers_need_no_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    plan = Plan(Made(8, large), batch_size=4)
    assert same(list(plan.loader(workers=1)), list(plan.loader()))


def test_what_a_transform_starts_can_be_terminated():
    def terminated(_):
        with subprocess.Popen(["sleep", "10"]) as process:
            process.terminate()
        return process.returncode

    assert list(Plan([0], batch_size=1, transform=terminated).loader(workers=1)) == [
        -signal.SIGTERM
    ]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_shared_memory_stays_shared_and_held_generators_keep_their_keys(method):
    def check():
        multiprocessing.set_start_method(method, force=True)
        level, count = torch.zeros(2).share_memory_(), multiprocessing.RawValue("i")
        rng = np.random.default_rng()
        data = Made(2, lambda _, view=level[1:]: (level[0] + view[0] + count.value, rng.random()))
        first, second = Plan(range(2), batch_size=2), Plan(data, batch_size=2)
        with Pool(1, 120) as pool:
            if method == "fork":
                next(batches(pool, first))
            assert next(batches(pool, second))[0].tolist() == [0, 0]
            level += 1
            count.value = 1
            assert same(next(batches(pool, second)), second.batch(0))

    with started(check) as child:
        child.result()


FORKSERVER = """
import multiprocessing, time
from paceline import Plan
multiprocessing.set_start_method("forkserver")
list(Plan(range(2), batch_size=2).loader(workers=1))
own = multiprocessing.Process(target=time.sleep, args=(20,))
own.start()
own.terminate()
own.join()
print(own.exitcode)
"""


def test_the_users_own_children_of_a_forkserver_can_be_terminated():
    assert output_of("-c", FORKSERVER) == "-15\n"


UNGUARDED = """
import multiprocessing, sys
from paceline import Plan
multiprocessing.set_start_method(sys.argv[1], force=True)
list(Plan(list(range(10**6)), batch_size=2).loader(workers=1))  # more than a pipe holds
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_script_without_a_main_guard_is_told_of_it_by_child_and_parent(tmp_path, method):
    (tmp_path / "script.py").write_text(UNGUARDED)
    with python(tmp_path / "script.py", method) as process:
        errors = [line for line in process.communicate()[1].splitlines() if "Error: " in line]
    assert "from its top" in errors[0] and "a worker" in errors[-1]
    assert all('if __name__ == "__main__":' in line for line in (errors[0], errors[-1]))


SCRIPT = """
import multiprocessing, sys, time
from dataclasses import dataclass
import torch
from support import same
from support.datasets import Made, large
from paceline import Plan, Run

@dataclass
class Own:
    x: torch.Tensor

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    plan = Plan(Made(40, large), batch_size=4, epochs=2, transform=lambda x: Own(x + torch.rand(1)))
    with Run(None, plan, {}, workers=2) as run:
        for step in run:
            assert same(step.batch, plan.batch(step.index))
        validation = Plan(Made(6, lambda i: i), batch_size=3)
        print(run.evaluate(lambda b: {"n": len(b)}, validation), flush=True)
        time.sleep(600)
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_give_the_same_batches_and_end_when_their_parent_is_killed(tmp_path, method):
    (tmp_path / "script.py").write_text(SCRIPT)
    with python(tmp_path / "script.py", method) as process:
        assert process.stdout.readline() == "{'n': 3.0}\n", process.stderr.read()
        workers = psutil.Process(process.pid).children()
        process.kill()
        assert len(workers) >= 2 and until(lambda: all(map(is_gone, workers)))


BIG_BATCHES = """
import torch
from support.datasets import Made
from paceline import Plan
plan = Plan(Made(24, lambda i: torch.full((2**20,), i)), batch_size=4)  # 32 MB each
unfinished = iter(plan.loader(workers=1))
next(unfinished)
print(sum(int(batch[:, -1].sum()) for batch in plan.loader(workers=2)))
"""


def test_a_tiny_dev_shm_is_enough_and_an_unfinished_loader_does_not_hang_the_exit():
    if (prefix := with_tmpfs("/dev/shm", "1m")) is None:
        pytest.skip("needs unshare, to mount a small /dev/shm")
    assert output_of("-c", BIG_BATCHES, before=prefix) == "276\n"


def test_memory_and_open_files_stay_flat(tmp_path):
    """benchmarks/scaling.py does the same over 100,000 steps."""
    plan = Plan(np.zeros((300, 5000), np.float32), batch_size=1, steps=3000)
    usage = []
    with Run(tmp_path, plan, {}, workers=1, checkpoint="500 steps", progress=False) as run:
        for _ in range(3):
            for _ in run.take(999):
                run.log(value=1.0)
            gc.collect()
            family = [psutil.Process(), *map(psutil.Process, children())]
            usage.append([(p.memory_info().rss, p.num_fds()) for p in family])
    growth = np.subtract(usage[2], usage[0]).max(axis=0)
    assert growth[0] < 5e6 and growth[1] <= 4  # a leak of batches would be 40 MB


def test_a_worker_never_collects_its_parents_garbage():
    freed_in = []

    class Cycle:
        def __del__(self):
            freed_in.append(os.getpid())

    def collect(_):
        gc.collect()
        return os.getpid() in freed_in, gc.isenabled()

    plan = Plan([0], batch_size=1, transform=collect)
    gc.disable()
    try:
        garbage = Cycle()
        garbage.itself = garbage
        del garbage
        ((was_freed, collects),) = plan.loader(workers=1)
    finally:
        gc.enable()
    assert collects and not was_freed
