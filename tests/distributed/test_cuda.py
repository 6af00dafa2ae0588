import os
from functools import partial

import pytest
import torch
from support import same
from support.datasets import Made, Pair, Record, large
from support.processes import on_ranks, started
from support.training import X, Y, make_plan, make_state, train
from torch.nn.functional import cross_entropy

from paceline import Plan, Run, fit
from paceline.checkpoint import copies
from paceline.checkpoint.checksums import Checksums

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_nested_batches_arrive_on_the_device_unchanged_while_it_is_busy():
    data = Made(64, lambda i: {"pair": Pair(large(i), i), "record": Record(large(i), "name")})
    plan, busy = Plan(data, batch_size=4, epochs=3), torch.ones(4096, 4096, device="cuda")
    with Run(None, plan, {}, device="cuda", workers=2) as run:
        sums = [(busy @ busy, step.batch["pair"].x + step.batch["record"].x)[1] for step in run]
    expected = [batch["pair"].x + batch["record"].x for batch in plan.loader()]
    assert sums[0].is_cuda and same([each.cpu() for each in sums], expected)


@pytest.mark.parametrize("options", [{}, {"microbatch_size": 3}, {"workers": 1}])
@pytest.mark.parametrize("transform", [None, dict])
def test_pinned_memory_is_not_used_again_before_its_copy_is_done(options, transform):
    data = {"x": torch.randn(64, 5000), "flag": torch.rand(64) > 0.5}
    plan, busy = Plan(data, batch_size=8, epochs=3, transform=transform), torch.ones(4096, 4096)
    with Run(None, plan, {}, device="cuda", **options) as run:
        busy = busy.cuda()
        kept = [(busy @ busy, part)[1] for step in run for part, _ in step.microbatches]
    for name in data:
        expected = torch.cat([batch[name] for batch in plan.loader()])
        assert same(torch.cat([part[name] for part in kept]).cpu(), expected)


def test_an_edit_reaches_the_device_at_the_next_step():
    x, y = torch.randn(64, 2**14), torch.zeros(64)
    with Run(None, Plan((x, y), batch_size=4, epochs=2), {}, device="cuda") as run:
        for step in run:
            assert same([part.cpu() for part in step.batch], [x[step.indices], y[step.indices]])
            if step.index in (10, 20):
                (y if step.index == 10 else x).add_(1)


def test_arrays_on_the_device_are_gathered_there():
    batches = list(Plan((X.cuda(), Y.cuda()), batch_size=7).loader(workers=2))
    assert batches[0][0].is_cuda
    assert same(
        [[part.cpu() for part in b] for b in batches], list(Plan((X, Y), batch_size=7).loader())
    )


def test_a_step_with_its_copy_and_its_log_does_not_wait_for_the_device(monkeypatch):
    monkeypatch.setattr("paceline.run.between_steps._REPORT", 1e9)
    total = torch.zeros((), device="cuda")
    with Run(None, Plan(torch.ones(20), batch_size=2), {}, device="cuda") as run:
        for step in run:
            run.log(total=total.add_(step.batch.sum()))
            torch.cuda.set_sync_debug_mode("error" if step.index < 9 else "default")
    assert [row["total"] for row in run.history()] == list(range(2, 21, 2))


@pytest.mark.parametrize(("precision", "compile"), [(None, False), ("bf16", True), ("fp16", False)])
def test_a_resume_with_dropout_and_validation_is_bit_exact(tmp_path, precision, compile):
    def stretch(path, stop_at=None):
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        state = make_state(make_plan(), lambda model: model.cuda())
        state["mine"] = {"sum": torch.zeros((), device="cuda")}
        state["scaler"] = torch.amp.GradScaler(enabled=precision == "fp16", init_scale=2.0**20)

        def callback(run, step, stats):
            state["mine"]["sum"] += stats["loss"] + torch.rand((), device="cuda")
            if step.index == stop_at:
                run.stop()

        with Run(path, make_plan(), state, device="cuda", reopen=True) as run:
            fit(
                run,
                lambda batch: cross_entropy(state["model"](batch[0]), batch[1]),
                validation=make_plan(epochs=1, batch_size=10),
                precision=precision,
                compile=compile,
                callback=callback,
            )
        return dict(state["model"].cpu().state_dict()), state["mine"]["sum"].item(), run.history()

    def alone(*arguments):
        with started(partial(stretch, *arguments)) as child:
            return child.result()

    expected = alone(None)
    alone(tmp_path, 8)
    assert same(alone(tmp_path), expected)
    assert any(row.get("skipped") for row in expected[2]) == (precision == "fp16")


@pytest.mark.parametrize(
    ("kind", "size", "backend"), [("ddp", 1, "nccl"), ("fsdp", 1, "nccl"), ("ddp", 3, "gloo")]
)
def test_wrapped_models_on_the_device_resume_bit_for_bit(tmp_path, kind, size, backend):
    def stretch(path, steps, rank):
        from torch.distributed.fsdp import fully_shard

        torch.cuda.set_device(0)
        wrap = fully_shard if kind == "fsdp" else torch.nn.parallel.DistributedDataParallel
        plan = make_plan(batch_size=15, epochs=4)
        state = make_state(plan, lambda model: wrap(model.cuda()))
        _, rows = train(path, steps=steps, plan=plan, state=state, device="cuda")
        return rows, [getattr(p, "to_local", p.detach)().cpu() for p in state["model"].parameters()]

    expected = on_ranks(size, partial(stretch, None, None), backend=backend)
    on_ranks(size, partial(stretch, tmp_path, 3), backend=backend)
    assert same(on_ranks(size, partial(stretch, tmp_path, None), backend=backend), expected)


two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def test_an_expanded_batch_is_copied():
    plan = Plan(range(4), batch_size=2, collate=lambda _: torch.arange(3).expand(2, 3))
    with Run(None, plan, {}, device="cuda") as run:
        assert [step.batch.tolist() for step in run] == [[[0, 1, 2]] * 2] * 2


def test_a_tensor_rate_comes_back_on_the_device(tmp_path):
    for _ in range(2):
        rate, model = torch.tensor(0.5, device="cuda"), torch.nn.Linear(1, 1).cuda()
        optimizer = torch.optim.Adam(model.parameters(), lr=rate, capturable=True)
        with Run(tmp_path, make_plan(), dict(model=model, optimizer=optimizer)) as run:
            for _ in run.take(1):
                rate.mul_(0.5)
    assert optimizer.param_groups[0]["lr"] is rate and rate.item() == 0.125


def test_a_copy_pins_no_more_than_its_limit(monkeypatch):
    monkeypatch.setattr(copies, "_MOST_PINNED", 2**24)
    tensors = [torch.randn(2**20 + 1, device="cuda") for _ in range(3)]
    copied = copies.Copier().copy(tensors)
    assert [each.is_pinned() for each in copied] == [True, True, False]
    assert same(copied, [each.cpu() for each in tensors])


def test_a_checksum_is_the_same_on_the_device():
    tensor = torch.randn(2**19 + 3)
    assert Checksums().of(tensor.cuda()) == Checksums().of(tensor)


@two_gpus
def test_a_state_on_two_gpus_is_seeded_on_both_and_comes_back_to_each(tmp_path):
    def stretch(path, steps):
        layers = torch.nn.ModuleList(torch.nn.Linear(1, 1, device=n) for n in (0, 1))
        with Run(path, make_plan(), dict(layers=layers, mine=(mine := {"draws": []}))) as run:
            for _ in run.take(steps):
                mine["draws"] += [torch.rand((), device=n) for n in (0, 1)]
        return [(draw.device.index, draw.item()) for draw in mine["draws"]]

    stretch(tmp_path, 2)
    resumed = stretch(tmp_path, 2)
    assert resumed == stretch(None, 4) and len({value for _, value in resumed}) == 8


@two_gpus
def test_each_rank_gets_an_equal_tensor_back_on_its_own_gpu(tmp_path):
    def devices(rank):
        model = torch.nn.Linear(1, 1, device=rank)
        for mine in ({"ones": torch.ones(2, device=rank)}, {}):
            with Run(tmp_path, make_plan(), dict(model=model, mine=mine)):
                pass
        return mine["ones"].device.index

    assert on_ranks(2, devices) == [0, 1]


def test_a_captured_cuda_graph_goes_on_after_a_rewind(tmp_path):
    model, x = torch.nn.Linear(6, 1).cuda(), X[:8].cuda()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)

    def update():
        optimizer.zero_grad(set_to_none=False)
        model(x).square().mean().backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        update()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        update()
    ends = []
    with Run(tmp_path, make_plan(), dict(model=model, optimizer=optimizer)) as run:
        run.snapshot()
        for _ in range(2):
            for _ in run.take(3):
                graph.replay()
            ends.append(
                [t.cpu() for t in (model.weight.data, *optimizer.state[model.bias].values())]
            )
            run.rewind(0)
    assert same(*ends)


def test_a_transposed_buffer_and_a_plateau_work_under_nccl():
    def scores(rank):
        model = torch.nn.Linear(6, 3).cuda()
        model.register_buffer("table", torch.ones(2, 3, device="cuda").T)
        model = torch.nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        state = dict(model=model, optimizer=optimizer, scheduler=scheduler)
        with Run(None, make_plan(), state, device="cuda") as run:
            fit(
                run,
                lambda batch: {"loss": cross_entropy(model(batch[0]), batch[1]), "float": 0.5},
                validation=make_plan(epochs=1),
                monitor="float",
            )
        return scheduler.best

    assert on_ranks(1, scores, backend="nccl") == [0.5]


@two_gpus
def test_saving_dtensors_opens_no_context_on_another_gpu(tmp_path):
    def contexts(rank):
        from torch.distributed.fsdp import fully_shard

        torch.cuda.set_device(rank)
        with Run(tmp_path, make_plan(), {"model": fully_shard(torch.nn.Linear(4, 4).cuda())}):
            pass
        return [gpu for gpu in (0, 1) if torch._C._cuda_hasPrimaryContext(gpu)]

    assert on_ranks(2, contexts, backend="nccl") == [[0], [1]]


@two_gpus
def test_dropout_on_dtensors_differs_by_replica_and_resumes_exactly(tmp_path):
    def masks(path, steps, rank):
        from torch.distributed.tensor import Replicate, distribute_module, distribute_tensor

        torch.cuda.set_device(rank)
        mesh = torch.distributed.init_device_mesh("cuda", (2, 1), mesh_dim_names=("dp", "tp"))
        model = distribute_module(torch.nn.Linear(4, 4).cuda(), mesh["tp"])
        ones = distribute_tensor(torch.ones(64), mesh["tp"], [Replicate()])
        with Run(path, make_plan(), {"model": model}, data_group=mesh["dp"].get_group()) as run:
            return [torch.dropout(ones, 0.5, True).to_local().cpu() for _ in run.take(steps)][-1]

    unbroken = on_ranks(2, partial(masks, None, 2), backend="nccl")
    on_ranks(2, partial(masks, tmp_path, 1), backend="nccl")
    assert same(on_ranks(2, partial(masks, tmp_path, 1), backend="nccl"), unbroken)
    assert not same(*unbroken)
