"""Real gloo processes."""

import os
import pickle
import signal
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import same, until
from support.processes import on_ranks, started_ranks
from support.training import X, Y, crash, make_plan, make_state, on_step, reseal, train
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel as DDP

import paceline
from paceline import Control, EarlyStopping, InOrder, Plan, Run, Stream, Weighted, fit
from paceline.store.metrics import spreadsheet


def shard(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


def network(wrap=lambda model: model):
    torch.manual_seed(0)
    return wrap(nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3)).double())


TOKENS = torch.tensor([0, 0, 0, 0, 3, 1, 2, 5, 0, 2, 0, 0, 0, 0, 4]).double()
COUNTED = (X[:15].double(), Y[:15], TOKENS)


def mean_loss(model, batch, weigh):
    x, y, tokens = batch
    weights = tokens if weigh else torch.ones_like(tokens)
    return (cross_entropy(model(x), y, reduction="none") * weights).sum() / weights.sum()


@pytest.mark.parametrize(("size", "wrap"), [(1, DDP), (2, DDP), (3, DDP), (2, shard), (3, shard)])
def test_the_gradient_is_that_of_the_whole_batch_even_if_it_holds_one_sample(on, size, wrap):
    cases = [(micro, weigh) for micro in (None, 2) for weigh in (None, lambda b: b[2].sum())]

    def gradients(rank):
        found, model = [], network(wrap)
        plan = Plan(COUNTED, batch_size=7, sampler=InOrder())
        for micro, weigh in cases:
            with Run(None, plan, {"model": model}, microbatch_size=micro, weigh=weigh) as run:
                for step in run:
                    model.zero_grad()
                    for batch, weight in step.microbatches:
                        (mean_loss(model, batch, weigh) * weight).backward()
                    found.append([whole(p.grad) for p in model.parameters()])
        return found

    expected, model = [], network()
    for _, weigh in cases:
        for batch in Plan(COUNTED, batch_size=7, sampler=InOrder()).loader():
            expected.append(
                list(torch.autograd.grad(mean_loss(model, batch, weigh), model.parameters()))
            )
    for found in on(size, gradients):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-14)


def test_gradients_are_synced_on_the_last_microbatch_only(on):
    def syncs(rank):
        model, calls = network(DDP), []

        def hook(_, bucket):
            calls.append(passes)
            done = torch.futures.Future()
            done.set_result(bucket.buffer())
            return done

        model.register_comm_hook(None, hook)
        passes = 0
        with Run(None, Plan(COUNTED, batch_size=15), {"m": model}, microbatch_size=2) as run:
            for step in run:
                for batch, _ in step.microbatches:
                    passes += 1
                    mean_loss(model, batch, None).backward()
        return calls

    assert on(2, syncs) == [[4], [4]]


def test_evaluation_logs_and_rules_are_exact_over_ranks(on, tmp_path):
    def measure(rank):
        model = DDP(nn.BatchNorm1d(1))
        model.module.running_mean.fill_(rank)  # as after a training step

        def score(batch):
            return {"accuracy": batch.mean(), "shift": model(0 * batch[:, None]).mean()}

        right = Plan(torch.tensor([0.0, 0, 0, 0, 1]), batch_size=4, sampler=InOrder())
        plan = Plan(
            torch.tensor([1.0, 2, 6, 9] * 9), batch_size=[3, 1], epochs=2, sampler=InOrder(range(4))
        )
        with Run(tmp_path, plan, {"model": model}) as run:
            for step in run:
                run.log(mean=step.batch.mean(), **{"only": 5} if rank and not step.index else {})
                run.check(EarlyStopping("mean", patience=3, mode="min"))
            return run.evaluate(score, right), run.next_step, run.history()[:2]

    rows = [{"step": 0, "epoch": 0, "mean": 3.0, "only": 5}, {"step": 1, "epoch": 0, "mean": 9.0}]
    assert on(2, measure) == [({"accuracy": 0.2, "shift": 0.0}, 6, rows)] * 2


@pytest.mark.parametrize("kind", ["shuffle", "stream"])
@pytest.mark.parametrize("resumed_on", [1, 3])
def test_saved_on_two_ranks_and_resumed_on_others_every_sample_comes_once(
    on, tmp_path, kind, resumed_on
):
    def stretch(steps, rank):
        data = torch.arange(101) if kind == "shuffle" else Stream(lambda e: range(101), shuffle=9)
        with Run(tmp_path, Plan(data, batch_size=10), {}, workers=1) as run:
            return [n for step in run.take(steps) if step.weight for n in step.batch.tolist()]

    shares = on(2, partial(stretch, 4)) + on(resumed_on, partial(stretch, 99))
    assert sorted(n for share in shares for n in share) == list(range(101))


def test_weighted_sampling_on_four_ranks_is_one_draw_split_four_ways(on):
    def make():
        return Plan(torch.arange(50), batch_size=50, sampler=Weighted(range(50)))

    def share(rank):
        with Run(None, make(), {}) as run:
            return [(step.batch, torch.rand(()).item()) for step in run][0]  # noqa: RUF015

    batches, draws = zip(*on(4, share), strict=True)
    assert same(torch.cat(batches), make().batch(0)) and len(set(draws)) == 4


def on_wrapped(path, wrap, then=lambda run, step: None, **options):
    def work(rank):
        plan = make_plan(batch_size=[12, 15], epochs=4)
        weights, rows = train(path, then, plan=plan, state=make_state(plan, wrap), **options)
        return {
            name: whole(w) for name, w in weights.items() if "running" not in name or not rank
        }, rows

    return work


@pytest.mark.parametrize("wrap", [DDP, shard])
def test_a_resume_on_three_ranks_is_bit_exact(tmp_path, wrap):
    expected = on_ranks(3, on_wrapped(tmp_path / "whole", wrap))
    on_ranks(3, on_wrapped(tmp_path / "broken", wrap, steps=4))
    assert same(on_ranks(3, on_wrapped(tmp_path / "broken", wrap)), expected)


def test_sharded_state_loads_on_any_number_of_ranks_and_runs_no_code(on, tmp_path):
    def stretch(path, steps, wrap, rank):
        model = network(wrap)
        state = dict(model=model, optimizer=torch.optim.Adam(model.parameters(), 0.01))
        with Run(path, Plan(COUNTED, batch_size=4, epochs=2), state) as run:
            for step in run.take(steps):
                (mean_loss(model, step.batch, None) * step.weight).backward()
                state["optimizer"].step()
                model.zero_grad()
                run.evaluate(
                    lambda b: {"loss": mean_loss(model, b, None)}, Plan(COUNTED, batch_size=7)
                )
        return [whole(p.detach()) for p in model.parameters()]

    path = tmp_path / "run"
    for size, wrap in ((1, DDP), (2, shard), (3, shard)):
        sharded = on(size, partial(stretch, path, 2, wrap))[0]
    model = network()
    assert paceline.load(path, {"model": model}) == 6
    assert same([p.detach() for p in model.parameters()], sharded)
    unwrapped = partial(stretch, steps=9, wrap=lambda model: model, rank=0)
    newest = path / "checkpoints/step-000006"
    torch.testing.assert_close(unwrapped(path), unwrapped(None), rtol=0, atol=1e-12)

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (newest / ".metadata").write_bytes(pickle.dumps(Trap()))
    reseal(newest)
    with pytest.raises(ValueError, match="mkdir; it is refused"):
        paceline.load(path, {"model": model}, at=6)
    assert not (tmp_path / "ran").exists()


def test_only_rank_0_writes_to_sinks_even_without_a_folder(on):
    class Listening(list):
        write = list.extend

    def heard(rank):
        rows = Listening()
        on_wrapped(None, DDP, sinks=[rows])(rank)
        return len(rows)

    assert on(2, heard) == [9, 0]


def test_each_rank_gets_its_own_plain_state_back(on, tmp_path):
    def stretch(rank):
        mine = {"seen": []}
        with Run(
            tmp_path, Plan(torch.arange(8), batch_size=2, sampler=InOrder()), {"mine": mine}
        ) as run:
            for step in run.take(2):
                mine["seen"] += step.batch.tolist()
        return mine["seen"]

    on(2, stretch)
    assert on(2, stretch) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_a_signal_to_one_rank_stops_all_at_the_same_step_with_one_checkpoint(tmp_path):
    def terminate_rank_1(run):
        if dist.get_rank() == 1:
            signal.raise_signal(signal.SIGTERM)

    with started_ranks(2, on_wrapped(tmp_path, DDP, on_step(3, terminate_rank_1))) as ranks:
        assert [rank.exit_code() for rank in ranks] == [143, 143]
    assert [saved.step for saved in Control(tmp_path).checkpoints()] == [4]


@pytest.mark.parametrize("failing", [0, 1])
def test_when_one_rank_fails_the_others_end_and_the_checkpoint_stays_good(tmp_path, failing):
    def crash_one_rank(run):
        if dist.get_rank() == failing:
            crash(run)

    fail = on_step(5, crash_one_rank)
    with started_ranks(2, on_wrapped(tmp_path, DDP, fail, checkpoint="2 steps")) as ranks:
        assert all(rank.exit_code() for rank in ranks)
    assert paceline.load(tmp_path, {}) == 4 and Control(tmp_path).status().status == "failed"


def test_every_rank_is_told_of_a_differing_plan_or_a_refused_folder(on, tmp_path):
    (tmp_path / "thesis.tex").touch()

    def refusals(rank):
        with pytest.raises(ValueError) as differing:
            train(None, plan=make_plan(seed=rank))
        with pytest.raises(FileExistsError):
            train(tmp_path)
        return str(differing.value)

    message = "the plans of rank 0 and rank 1 differ: seed was 0 and is now 1"
    assert on(2, refusals) == [message] * 2


def test_ranks_agree_on_commands_and_time_and_outlast_the_collective_time_out(tmp_path):
    def loop(rank):
        seen = []
        with Run(tmp_path, Plan(range(10**9), batch_size=2), {}) as run:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3), run._ranks._group)
            for step in run:
                time.sleep(0.002 * rank)
                seen.append((run.knob("knob", 0), step.due("0.01 s")))
        return seen

    with started_ranks(2, loop) as ranks:
        control = Control(tmp_path)
        until(lambda: (tmp_path / "status.json").exists() and control.status().knobs)
        paused = control.pause()
        time.sleep(3.5)
        control.set(knob=1)
        control.resume()
        stopped = control.stop()
        first, second = (rank.result() for rank in ranks)
    assert first == second and any(due for _, due in first)
    assert [knob for knob, _ in first] == [0] * paused + [1] * (stopped - paused)


def test_fit_logs_the_loss_of_the_whole_batch_on_any_ranks(on):
    def losses(rank, micro=None):
        model = network(DDP if dist.is_initialized() else lambda model: model)
        state = dict(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
        with Run(None, Plan(COUNTED, batch_size=7, epochs=2), state, microbatch_size=micro) as run:
            fit(run, lambda batch: mean_loss(model, batch, None), clip_norm=1)
        return [[row["loss"], row["grad_norm"]] for row in run.history()]

    torch.testing.assert_close(on(3, partial(losses, micro=2))[2], losses(0), rtol=0, atol=1e-12)


def test_only_rank_0_writes_the_csv(tmp_path):
    def writes(rank):
        calls, refresh = [], spreadsheet.refresh
        spreadsheet.refresh = lambda *paths: calls.append(refresh(*paths))
        with Run(tmp_path, Plan(range(8), batch_size=2), {}) as run:
            for step in run:
                run.log(value=step.index)
        return len(calls)

    assert on_ranks(2, writes) == [1, 0]
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 5
