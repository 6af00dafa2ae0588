"""Each private name of torch, against the installed torch."""

import pkgutil
import re
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.processes import on_ranks, started
from torch import nn
from torch.optim import lr_scheduler

from paceline import torch_private as private


def test_no_other_file_imports_from_a_private_module_of_torch():
    source = Path(private.__file__)
    pattern = re.compile(r"^\s*(from|import) torch[\w.]*(\._| import _)|\btorch\._[a-zA-Z]", re.M)
    found = [file for file in source.parent.rglob("*.py") if pattern.search(file.read_text())]
    assert found == [source]


def test_tensors():
    whole = torch.arange(4.0)
    assert private.base_of(whole[1:]) is whole and private.base_of(whole) is None
    assert private.typed_storage(whole).dtype is torch.float32
    assert private.tree_leaves(private.tree_map_only(int, str, {"a": [1, 2.0]})) == ["1", 2.0]
    assert Path(private.native_library()).is_file()


def test_data_loading():
    private.set_worker_info(private.WorkerInfo(id=1, num_workers=2, seed=3, dataset=None))
    info = torch.utils.data.get_worker_info()
    private.set_worker_info(None)
    assert info.id == 1 and torch.utils.data.get_worker_info() is None
    assert torch.Tensor in private.default_collate_fn_map


def test_modules():
    class Extra(nn.Linear):
        def get_extra_state(self):
            return 1

    layer = Extra(1, 1)
    assert list(layer.state_dict()) == ["weight", "bias", private.EXTRA_STATE]
    layer.register_forward_pre_hook(print)
    assert private.input_hooks(layer) == [print]
    compiled = torch.compile(layer, backend="eager")
    assert private.is_compiled(compiled) and not private.is_compiled(layer)
    assert private.child_of(compiled, private.COMPILED) is layer
    assert private.has_own_loading(nn.BatchNorm1d(1)) and not private.has_own_loading(layer)


def test_layer_versions_decide_how_a_state_dict_loads():
    saved = (norm := nn.BatchNorm1d(1)).state_dict()
    del saved["num_batches_tracked"]
    assert private.layer_versions(saved)[""]["version"] == 2
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        norm.load_state_dict(saved)
    private.set_layer_versions(saved, {"": {"version": 1}})
    norm.load_state_dict(saved)


def test_schedulers():
    optimizer = torch.optim.SGD([torch.ones(1)], 0.1)
    parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 1)]
    both = lr_scheduler.SequentialLR(optimizer, parts, [3])
    assert private.scheduler_parts(both) == parts
    assert private.scheduler_parts(both.state_dict()) == [part.state_dict() for part in parts]
    assert private.scheduler_milestones(both) == [3]
    assert private.warm_up_steps(lr_scheduler.OneCycleLR(optimizer, 1, 20, pct_start=0.25)) == 5


def test_autograd():
    number, seen = private.next_autograd_number(), []
    doubled = torch.ones(1, requires_grad=True) * 2
    doubled.grad_fn.register_hook(lambda *_: seen.append(private.current_autograd_node()))
    doubled.backward()
    assert seen == [doubled.grad_fn] and private.autograd_number(doubled.grad_fn) == number


def test_dispatch():
    class Writes(private.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            written.append([id(t) for t in private.written_arguments(op, args, kwargs or {})])
            return op(*args, **kwargs or {})

    a, b, written = torch.ones(1), torch.ones(1), []
    with Writes():
        a.add(b), a.add_(b), torch.add(a, a, out=b)
    assert written == [[], [id(a)], [id(b)]]


def test_the_names_in_a_distributed_checkpoints_metadata():
    assert all(map(callable, map(pkgutil.resolve_name, private.DCP_METADATA_NAMES)))


def test_the_timeout_of_the_default_group():
    def timeouts():
        found = []
        for timeout in (None, timedelta(seconds=7)):
            options = {"store": dist.HashStore(), "rank": 0, "world_size": 1, "timeout": timeout}
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("GLOO_SOCKET_IFNAME", "lo")
                dist.init_process_group("gloo", **options)
            found.append(private.chosen_timeout())
            dist.destroy_process_group()
        return found

    with started(timeouts) as child:
        assert child.result() == [None, timedelta(seconds=7)]


def test_parallelism():
    def check(rank):
        from torch.distributed._composable.replicate_with_fsdp import replicate
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.optim import ZeroRedundancyOptimizer
        from torch.distributed.tensor import Shard, _random
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        private.default_store().set("key", "value")
        assert private.default_store().get("key") == b"value"
        mesh = dist.init_device_mesh("cpu", (1,), mesh_dim_names=("replicate",))
        sharded = fully_shard(nn.Sequential(nn.Linear(1, 1)), mesh=mesh)
        assert private.is_fsdp_managed(sharded[0]) and not private.is_fsdp_managed(nn.Linear(1, 1))
        assert private.is_replicated(replicate(nn.Linear(1, 1), mesh=mesh))
        assert not private.is_replicated(sharded)
        styles = ColwiseParallel(), ColwiseParallel(input_layouts=Shard(0))
        layers = [parallelize_module(nn.Linear(1, 1), mesh, style) for style in styles]
        assert list(map(private.gathers_its_batch, layers)) == [False, True]
        zero = ZeroRedundancyOptimizer(nn.Linear(1, 1).parameters(), torch.optim.SGD)
        assert private.overlaps_with_ddp(zero) is False
        with pytest.raises(RuntimeError, match="presence of CUDA"):  # as far as a CPU gets
            private.forgo_generator_broadcast(mesh)
        assert _random._rng_tracker is None

    on_ranks(1, check)


def test_saved_buffers_are_those_of_the_state_dict():
    module = nn.BatchNorm1d(2, affine=False)
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert private.saved_buffers(module).keys() == module.state_dict().keys()
