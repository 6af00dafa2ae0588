"""One small model under each kind of parallelism, and a loop that trains them all."""

from collections import OrderedDict
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from paceline import InOrder, Plan, Run, Sum
from support.training import X, Y

DATA = X[:24].double(), Y[:24]
HELD_OUT = Plan(DATA, batch_size=8, sampler=InOrder())


def network(dropout=0.0):
    torch.manual_seed(0)
    layers = dict(
        up=nn.Linear(6, 8), act=nn.Tanh(), down=nn.Linear(8, 6), drop=nn.Dropout(dropout),
        head=nn.Linear(6, 3),
    )  # fmt: skip
    return nn.Sequential(OrderedDict(layers)).double()


@cache
def mesh_of(ways):
    """Each replica of the model has so many ranks."""
    from torch.distributed.device_mesh import init_device_mesh

    shape = dist.get_world_size() // ways, ways
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "model"))


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def sharded(model, mesh):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=mesh["dp"])


def replicated(model, mesh):
    return DistributedDataParallel(model, process_group=mesh["dp"].get_group())


def split(model, mesh):
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(model, mesh["model"], styles)


class Whole:
    """Every rank computes the loss."""

    def __init__(self, wrap=None, ways=1, dropout=0.0):
        self.model, self.group = network(dropout), None
        if wrap is not None:
            self.model, self.group = (
                wrap(self.model, mesh_of(ways)),
                mesh_of(ways)["dp"].get_group(),
            )

    def backward(self, step):
        total = 0
        for (x, y), weight in step.microbatches:
            (loss := cross_entropy(self.model(x), y) * weight).backward()
            total += loss.detach()
        return total / step.weight

    def forward(self, batch):
        return self.model(batch[0])


class Piped:
    """Two stages, of which only the last has outputs."""

    def __init__(self, wrap=lambda model, mesh: model, dropout=0.0):
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        mesh, layers = mesh_of(2), network(dropout)
        index, self.group = mesh["model"].get_local_rank(), mesh["dp"].get_group()
        self.model, self.is_last = wrap(layers[2:] if index else layers[:2], mesh), bool(index)
        rows = 4 // mesh["dp"].size()
        shapes = [torch.zeros(rows, n).double().requires_grad_(n != 6) for n in (6, 8, 3)]
        stage = PipelineStage(
            self.model, index, 2, torch.device("cpu"), *shapes[index : index + 2],
            group=mesh["model"].get_group(),
        )  # fmt: skip
        self.schedule = ScheduleGPipe(stage, 2, loss_fn=cross_entropy)

    def backward(self, step):
        (x, y), losses = step.batch, []
        if not self.is_last:
            return self.schedule.step(x)
        self.schedule.step(target=y, losses=losses)
        return torch.stack(losses).mean()

    def forward(self, batch):
        return self.schedule.eval(target=batch[1]) if self.is_last else self.schedule.eval(batch[0])


def train(path, parallel, steps=6, optimizer=torch.optim.Adam, **options):
    """This rank's weights, the log, an evaluation and the predictions."""
    model = parallel.model
    state = dict(model=model, optimizer=optimizer(model.parameters(), lr=0.02))
    plan = Plan(DATA, batch_size=8, epochs=2)

    def score(batch):
        if (logits := parallel.forward(batch)) is None:
            return None
        return {"loss": cross_entropy(logits, batch[1]), "samples": Sum(len(logits))}

    with Run(path, plan, state, data_group=parallel.group, progress=False, **options) as run:
        for step in run.take(steps):
            state["optimizer"].zero_grad(set_to_none=False)
            loss = parallel.backward(step)
            state["optimizer"].step()
            run.log(samples=Sum(len(step.indices)), **{} if loss is None else {"loss": loss})
        scores, logits = run.evaluate(score, HELD_OUT), run.predict(parallel.forward, HELD_OUT)
    weights = {name.removeprefix("module."): whole(p) for name, p in model.named_parameters()}
    return weights, run.history(), scores, logits
