"""Tensor, pipeline, expert and sharded data parallelism, on gloo ranks that the tests share."""

import errno
import math
import shutil
import time
import tracemalloc
import warnings
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support import same
from support.parallel import (
    DATA,
    Piped,
    Whole,
    mesh_of,
    network,
    replicated,
    sharded,
    split,
    train,
    whole,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import paceline
from paceline import Plan, Run
from paceline.checkpoint import saving
from paceline.checkpoint.exporting import export_weights
from paceline.distributed.ranks import Ranks
from paceline.distributed.wrappers import share_buffers
from paceline.store import checkpoints

KINDS = {
    "tensor": (2, partial(Whole, split, 2)),
    "tensor and FSDP2": (4, partial(Whole, lambda m, mesh: sharded(split(m, mesh), mesh), 2)),
    "pipeline": (2, Piped),
    "pipeline and DDP": (4, partial(Piped, replicated)),
    "pipeline and FSDP2": (4, partial(Piped, sharded)),
}
PLAN = Plan(DATA, batch_size=8)
VIEWS = {"gradient_as_bucket_view": True}
close = partial(torch.testing.assert_close, rtol=0, atol=1e-12)


def assert_like_one_process(by_rank):
    weights, *results = train(None, Whole())
    close({name: w for theirs, *_ in by_rank for name, w in theirs.items()}, weights)
    for _, *theirs in by_rank:
        close(theirs, results)


def files_of(path):
    return sorted(each.name for each in max(path.glob("checkpoints/*")).glob("*.pt"))


@pytest.mark.parametrize("kind", KINDS)
def test_weights_logs_evaluation_and_predictions_are_those_of_one_process(on, tmp_path, kind):
    size, make = KINDS[kind]
    by_rank = on(size, lambda rank: train(tmp_path, make()))
    assert_like_one_process(by_rank)
    paceline.load(tmp_path, {"model": (model := network())})
    assert same(dict(model.state_dict()), by_rank[0][0] | by_rank[1][0])
    export_weights(tmp_path, file := tmp_path / "model.safetensors")
    torch.testing.assert_close(load_file(file), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_with_dropout_is_bit_exact(on, tmp_path, kind):
    size, make = KINDS[kind]

    def both(rank):
        train(tmp_path, make(dropout=0.3), steps=2)
        return train(tmp_path, make(dropout=0.3)), train(None, make(dropout=0.3))

    for resumed, unbroken in on(size, both):
        assert same(resumed, unbroken)


@pytest.mark.parametrize(
    "kinds",
    [
        ("pipeline", "pipeline and DDP"),
        ("pipeline and FSDP2", "pipeline"),
        ("tensor and FSDP2", "tensor"),
    ],
)
def test_a_resume_may_have_another_number_of_replicas(on, tmp_path, kinds):
    (size, make), (later_size, later) = map(KINDS.get, kinds)
    on(size, lambda rank: train(tmp_path, make(), steps=2))
    assert_like_one_process(on(later_size, lambda rank: train(tmp_path, later())))


def test_tensor_parallelism_resumes_on_another_degree(on, tmp_path):
    on(2, lambda rank: train(tmp_path, Whole(split, 2), steps=2))
    on(4, lambda rank: train(tmp_path, Whole(split, 4), steps=1))
    on(2, lambda rank: train(tmp_path, Whole(sharded), steps=1))
    assert_like_one_process([train(tmp_path, Whole())])


def test_stages_do_not_resume_in_one_process_but_each_loads_its_own(on, tmp_path):
    def load_own(rank):
        weights = train(tmp_path, Piped(), steps=2)[0]
        paceline.load(tmp_path, {"model": (model := Piped().model)})
        return same(dict(model.state_dict()), weights)

    assert on(2, load_own) == [True, True]
    with pytest.raises(ValueError, match="2 ranks that saved this checkpoint held different param"):
        train(tmp_path, Whole())


@pytest.mark.parametrize("kind", ["tensor", "tensor and FSDP2", "pipeline"])
def test_a_model_that_spans_ranks_is_refused_with_no_data_group_or_the_wrong_one(
    on, tmp_path, kind
):
    size, make = KINDS[kind]

    def refused(rank):
        parallel = make()
        for parallel.group, message in (
            (None, "same samples, but without data_group"),
            (mesh_of(2)["model"].get_group(), "same samples, but data_group gives them different"),
        ):
            with pytest.raises(ValueError, match=message):
                train(tmp_path, parallel)

    on(size, refused)
    assert not list(tmp_path.iterdir())


def test_stages_of_one_shape_are_told_apart_by_their_values(on):
    def refused(rank):
        import torch.distributed.pipelining

        torch.manual_seed(rank)
        with pytest.raises(ValueError, match="other parameters on rank 1 than on rank 0"):
            Run(None, PLAN, {"stage": nn.Linear(6, 6)}).__enter__()

    on(2, refused)


@pytest.mark.parametrize("kind", ["FSDP2", "ZeRO"])
def test_each_parameter_gets_its_moments_in_any_order_on_any_rank(on, tmp_path, kind):
    def stretch(path, steps, turn, rank):
        def optimizer(parameters, **options):
            given, by = list(parameters), turn + rank * (kind == "FSDP2")
            return (torch.optim.Adam if kind == "FSDP2" else zero)(
                given[by:] + given[:by], **options
            )

        return train(path, Whole(sharded if kind == "FSDP2" else replicated), steps, optimizer)[0]

    on(2, partial(stretch, tmp_path, 2, 1))
    assert same(on(2, partial(stretch, tmp_path, 2, 3)), on(2, partial(stretch, None, 4, 0)))


def test_each_rank_checksums_only_what_it_writes_and_one_shard_makes_a_save_not_finite(
    on, tmp_path
):
    def read(rank):
        model, names, real = sharded(network(), mesh_of(1)), [], checkpoints.file_checksum
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(checkpoints, "file_checksum", lambda p: names.append(p.name) or real(p))
            with Run(tmp_path, PLAN, {"model": model, "mine": {"rank": rank}}):
                model.up.weight.data.to_local()[0, 0] = math.nan if rank else 0
        return sorted(names)

    assert on(2, read) == [[".metadata", "__0_0.distcp", "state.pt"], ["__1_0.distcp", "rank-1.pt"]]
    assert checkpoints.verify(tmp_path / "checkpoints/step-000000")["finite"] is False


def test_an_object_that_entries_share_is_one_object_on_every_rank(on, tmp_path):
    def stretch(rank):
        current, mine = {"count": 0}, {"replay": [], "rank": rank % 2}
        with Run(tmp_path, PLAN, dict(current=current, mine=mine)) as run:
            for _ in run.take(1):
                mine["replay"].append(current)
        return [each is current for each in mine["replay"]]

    on(4, stretch)
    assert on(4, stretch) == [[True, True]] * 4


@pytest.mark.parametrize("kind", ["DDP", "FSDP2", "DDP without syncing"])
def test_gradients_that_accumulate_over_steps_resume_exactly(on, tmp_path, kind):
    def stretch(path, steps, rank):
        model = network()
        model = sharded(model, mesh_of(1)) if kind == "FSDP2" else DDP(model, **VIEWS)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with Run(path, PLAN, dict(model=model, optimizer=optimizer)) as run:
            if run.next_step:
                run.rewind(run.next_step)
            for step in run.take(steps):
                with model.no_sync() if "without" in kind and step.index < 2 else nullcontext():
                    (model(step.batch[0]).square().mean() * step.weight).backward()
            if steps > 1:
                optimizer.step()
        return [whole(p) for p in model.parameters()]

    on(4, partial(stretch, tmp_path, 1))
    assert same(on(4, partial(stretch, tmp_path, 2)), on(4, partial(stretch, None, 3)))


@pytest.mark.parametrize("size", [2, 3, 4])
def test_values_of_any_size_are_gathered(on, size):
    lengths = [1, *range(480, 500), 10**5]

    def gathered(rank):
        ranks = Ranks()
        found = [ranks.gather(b"x" * length * rank) for length in lengths]
        ranks.close()
        return found

    expected = [[b"x" * length * rank for rank in range(size)] for length in lengths]
    assert on(size, gathered) == [expected] * size


def test_a_failure_to_connect_names_gloos_interface(on):
    def refused(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("GLOO_SOCKET_IFNAME", "no-such")
            with pytest.raises(RuntimeError, match=r"no-such.*set GLOO_SOCKET_IFNAME"):
                Run(None, PLAN, {}).__enter__()

    on(2, refused)


def test_a_transposed_buffer_is_shared(on):
    def buffer(rank):
        model = DDP(nn.BatchNorm1d(1))
        model.module.register_buffer("table", (torch.arange(6.0).view(2, 3) + rank).T)
        model.modules_buffers.append(model.module.table)
        share_buffers({"model": model})
        return model.module.table.tolist()

    assert on(2, buffer) == [[[0, 3], [1, 4], [2, 5]]] * 2


def test_models_whose_ranks_do_take_their_own_samples_are_accepted(on):
    def accepted(rank):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import Shard, distribute_tensor
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        row = mesh_of(4)["model"]
        style = ColwiseParallel(input_layouts=Shard(0), output_layouts=Shard(0))
        experts = nn.ParameterList([distribute_tensor(torch.ones(4, 2), row, [Shard(0)])])
        for model, group in (
            (fully_shard(network(), mesh=mesh_of(2)), None),  # HSDP
            (fully_shard(network(), mesh=row).up, None),
            (experts, dist.group.WORLD),
            (parallelize_module(nn.Linear(6, 4), row, style), dist.group.WORLD),
        ):
            with Run(None, PLAN, {"model": model}, data_group=group) as run:
                assert [len(step.indices) for step in run] == [2, 2, 2]

    on(4, accepted)


def test_every_rank_is_told_of_a_bad_group(on):
    def refusals(rank):
        first, others = dist.new_group([0]), dist.new_group([1, 2, 3])
        pair = mesh_of(2)["dp"].get_group()
        for group, kind, message in (
            (others, ValueError, "a group that this rank is not in"),
            (others if rank else first, ValueError, r"\[0\], \[1, 2, 3\] .* of one size"),
            (pair if rank else mesh_of(2)["model"].get_group(), ValueError, "not overlap"),
            (None if rank == 2 else pair, ValueError, "None on rank 2"),
            (mesh_of(2)["dp"] if rank == 3 else pair, TypeError, r"DeviceMesh.*get_group\(\)"),
        ):
            with pytest.raises(kind, match=message), Run(None, PLAN, {}, data_group=group):
                pass

    on(4, refusals)
    with (
        pytest.raises(TypeError, match="data_group is a str"),
        Run(None, PLAN, {}, data_group="dp"),
    ):
        pass


def test_local_experts_and_their_flags_come_back_on_each_rank(on, tmp_path):
    def stretch(path, steps, rank):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 200), nn.Linear(200, 1, bias=False)).double()
        DDP._set_params_and_buffers_to_ignore_for_model(model, ["1.weight"])
        state = dict(model=DDP(model), optimizer=torch.optim.Adam(model.parameters()))
        with Run(path, PLAN, state) as run:
            for step in run.take(steps):
                state["model"](step.batch[0]).square().mean().backward()
                state["optimizer"].step()
                model.zero_grad()
                model[1].requires_grad_(rank == 0)
        return dict(model.state_dict())

    expected = on(2, partial(stretch, None, 3))
    on(2, partial(stretch, tmp_path, 1))
    assert same(on(2, partial(stretch, tmp_path, 3)), expected)
    assert not same(expected[0]["1.weight"], expected[1]["1.weight"])
    sizes = [(max(tmp_path.glob("checkpoints/*")) / n).stat().st_size for n in files_of(tmp_path)]
    assert sizes[0] < sizes[1] / 3  # rank 1 leaves out the shared layer
    model = nn.Sequential(nn.Linear(6, 200), nn.Linear(200, 1, bias=False)).double()
    with pytest.raises(ValueError, match=r"different values for '1\.weight' in 'model'"):
        paceline.load(tmp_path, {"model": model})
    with pytest.raises(ValueError, match="held different parameters"):
        Run(tmp_path, PLAN, {"model": model, "optimizer": {}}).__enter__()


def test_under_ddp_one_rank_writes_unless_buffers_are_kept_apart(on, tmp_path):
    def stretch(path, steps, broadcast, rank):
        model = DDP(nn.BatchNorm1d(6).double())
        model.broadcast_buffers = broadcast
        with Run(path, PLAN, {"model": model}) as run:
            for step in run.take(steps):
                model(step.batch[0]).sum().backward()
        return model.module.running_mean

    on(2, partial(stretch, tmp_path / "shared", 1, True))
    assert files_of(tmp_path / "shared") == ["state.pt"]
    on(2, partial(stretch, tmp_path / "own", 1, False))
    resumed = on(2, partial(stretch, tmp_path / "own", 2, False))
    assert same(resumed, on(2, partial(stretch, None, 3, False))) and not same(*resumed)


def test_plain_state_follows_its_stage_and_warns_where_some_is_lost(on, tmp_path):
    def stretch(path, ways, mine, rank):
        group, mine = mesh_of(ways)["dp"].get_group(), mine(rank)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with Run(tmp_path / path, PLAN, {"mine": mine}, data_group=group, progress=False):
                return mine["value"], sum("differed" in str(each.message) for each in caught)

    on(4, partial(stretch, "a", 2, lambda rank: {"value": rank % 2}))
    on(4, partial(stretch, "b", 2, lambda rank: {"value": rank}))
    assert on(2, partial(stretch, "a", 2, lambda _: {})) == [(0, 0), (1, 0)]
    assert on(2, partial(stretch, "b", 2, lambda _: {})) == [(0, 1), (1, 1)]
    assert on(2, partial(stretch, "a", 1, lambda _: {})) == [(0, 1), (0, 1)]


def zero(parameters, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(list(parameters), torch.optim.Adam, **options)


def test_a_zero_redundancy_optimizer_resumes_exactly_and_on_any_number_of_ranks(on, tmp_path):
    def stretch(path, steps, rank):
        return train(path, Whole(replicated), steps, zero)

    on(2, partial(stretch, tmp_path / "a", 2))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert same(on(2, partial(stretch, tmp_path / "a", 6)), on(2, partial(stretch, None, 6)))
    on(4, partial(stretch, tmp_path / "b", 2))
    assert_like_one_process([train(tmp_path / "b", Whole())])


class Average:
    """An EMA of the weights. A lazy one makes its tensors at the first update."""

    def __init__(self, model, is_lazy):
        self.model, self.shadow = model, []
        if not is_lazy:
            self.update()

    def update(self):
        now = [p.detach() for p in self.model.parameters()]
        self.shadow = [old.lerp(p, 0.1) for old, p in zip(self.shadow or now, now, strict=True)]

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, saved):
        self.shadow = saved["shadow"]


@pytest.mark.parametrize("kind", ["tensor", "tensor and FSDP2"])
def test_dtensors_in_any_object_resume_exactly_even_if_it_starts_empty(on, tmp_path, kind):
    size, make = KINDS[kind]

    def stretch(path, steps):
        parallel = make()
        model, sums = parallel.model, {}
        averages = {f"average {lazy}": Average(model, lazy) for lazy in (False, True)}
        state = dict(model=model, sums=sums, **averages)
        with Run(path, PLAN, state, data_group=parallel.group) as run:
            for _ in run.take(steps):
                with torch.no_grad():
                    model.up.weight.mul_(1.5)
                    sums["rows"] = sums.get("rows", 0) + model.up.weight.sum(1)
                for average in averages.values():
                    average.update()
        return [whole(t) for each in averages.values() for t in [*each.shadow, sums["rows"]]]

    def both(rank):
        stretch(tmp_path, 2)
        return same(stretch(tmp_path, 3), stretch(None, 3))

    assert all(on(size, both))


def test_fsdp_keeps_the_gradient_sharded_between_microbatches(on):
    def elements(rank):
        model, held = sharded(network(), mesh_of(1)), []
        with Run(None, PLAN, {"model": model}, microbatch_size=2) as run:
            for step in run.take(1):
                for (x, _), _ in step.microbatches:
                    model(x).sum().backward()
                    held.append(model.up.weight.grad.to_local().numel())
        return held

    assert on(2, elements) == [[24, 24]] * 2


def test_ddp_with_a_static_graph_accumulates_uneven_microbatches(on):
    def gradients(wrap, size, rank):
        parallel, found = Whole(wrap), []
        plan = Plan(DATA, batch_size=5, steps=3)
        with Run(None, plan, {"model": parallel.model}, microbatch_size=size) as run:
            for step in run:
                parallel.model.zero_grad()
                parallel.backward(step)
                found.append([p.grad.clone() for p in parallel.model.parameters()])
        return found

    static = partial(gradients, lambda model, _: DDP(model, static_graph=True), 2)
    close(on(2, static), [gradients(None, None, 0)] * 2)


@pytest.mark.parametrize(("norm", "passes"), [(nn.SyncBatchNorm, [2, 2]), (nn.BatchNorm1d, [2, 1])])
def test_with_sync_batch_norm_all_ranks_make_as_many_passes(on, norm, passes):
    def weights(rank):
        with Run(None, Plan(range(5), batch_size=5), {"m": norm(2)}, microbatch_size=2) as run:
            return [weight for step in run for _, weight in step.microbatches]

    found = on(2, weights)
    assert list(map(len, found)) == passes and list(map(sum, found)) == pytest.approx([1.2, 0.8])


def test_a_large_dict_is_copied_once_where_it_is_equal_and_by_its_owner_where_not(on, tmp_path):
    size = 2**24

    def growth(rank):
        mine = {"shared": np.ones(size, np.uint8), "also": torch.ones(size // 4), "rank": rank % 2}
        mine["own"] = torch.full([size // 4], float(rank % 2))
        tracemalloc.start()  # which sees the copies of arrays and of large tensors, and pickles
        with Run(tmp_path, PLAN, {"mine": mine}, progress=False):
            pass
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        with Run(tmp_path, PLAN, {"mine": (back := {})}, progress=False):
            assert same(back, mine)
        return peak / size

    assert np.floor(on(4, growth)).tolist() == [3, 1, 0, 0]


def test_a_write_that_fails_on_one_rank_publishes_nothing_and_fails_on_all(on, tmp_path):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def stretch(rank):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
            if rank:
                patch.setattr(saving, "sync", full_disk)
            with Run(tmp_path, PLAN, {"mine": {"rank": rank}}):
                pass

    on(2, stretch)
    assert not list(tmp_path.glob("checkpoints/*"))


def test_every_rank_loads_the_snapshot_that_is_still_being_written(on, tmp_path):
    def loaded(rank):
        mine, back = {}, {}
        with pytest.MonkeyPatch.context() as patch, Run(tmp_path, PLAN, {"mine": mine}) as run:
            patch.setattr(saving, "sync", lambda _: time.sleep(0.03))
            for step in run:
                mine["step"] = step.index
                if step.index < 2:
                    run.snapshot("best")
                else:
                    paceline.load(tmp_path, {"mine": back}, at="best")
        return back

    assert on(2, loaded) == [{"step": 1}] * 2


def test_the_runs_own_groups_have_the_users_timeout(on, tmp_path):
    def timeouts(rank):
        def timeout(group):
            return group._get_backend(torch.device("cpu")).options._timeout

        usual = timeout(dist.group.WORLD)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=77))
        with Run(tmp_path, PLAN, {"mine": {"rank": rank}}) as run:
            run.snapshot()
            found = [timeout(group).seconds for group in run._ranks._groups]
        dist.distributed_c10d._set_pg_timeout(usual)
        return found

    assert on(2, timeouts) == [[77, 77]] * 2
