"""A step on two ranks, beside a bare DDP loop."""

import os
import pickle
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.timing import Table, in_turns, sized
from benchmarks.work import FASTEST, fashion, fastest_loader, learner, loss_of, update
from paceline import Plan, Run

STEPS, BATCH = sized(468, 20), 128


def one_rank(rank, folder, data):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    x, y = (column[: STEPS * BATCH] for column in fashion(data))
    wrap = partial(DistributedDataParallel, gradient_as_bucket_view=True)
    paths = (f"{folder}/{number}" for number in count())
    # A model each, so that nothing which a run sets on its model can slow the peers.
    state, theirs = learner(wrap), learner(wrap)

    def ours():
        model, optimizer = state.values()
        with Run(next(paths), Plan((x, y), batch_size=BATCH), state, progress=False) as run:
            dist.barrier()
            start = time.perf_counter()
            for step in run:
                loss = loss_of(step.batch, model)
                (loss * step.weight).backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log(loss=loss)
                seconds = time.perf_counter() - start
        return seconds

    def bare(loader):
        dist.barrier()
        start = time.perf_counter()
        losses = [update(batch, **theirs).item() for batch in loader]
        assert len(losses) == STEPS
        return time.perf_counter() - start

    contenders = {
        "paceline": ours,
        f"DDP with {FASTEST}": partial(bare, fastest_loader(x, y, BATCH, rank, 2)),
    }
    samples = in_turns(contenders, 25, 1e3 / STEPS)
    Path(folder, f"rank-{rank}").write_bytes(pickle.dumps(samples))
    dist.destroy_process_group()


def measure(data):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(one_rank, (folder, data), nprocs=2)
        samples = pickle.loads(Path(folder, "rank-0").read_bytes())
    table = Table(
        "A step on two ranks",
        f"The MLP at a global batch of {BATCH}, over gloo on loopback, from asking for the first "
        f"of {STEPS} batches to the end of the last update. paceline also seeds each step, weighs "
        "and logs the loss, and agrees on signals and commands. DDP keeps each loss in a list.",
        "ms",
        samples,
        headline="A step of a small MLP on two ranks",
    )
    table.at_most(1.03, table.best_peer())
    yield table
