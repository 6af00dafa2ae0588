"""What a run adds to a step on two ranks, and an estimate of what it would add on 1,024.

The steps are timed as in steps.py: short turns, one model for both, and a run that stays open.

The estimate runs rank 0's own code on the messages of 1,024 ranks, and adds a network on paper.
An all-gather has 10 rounds, each as slow as a whole exchange between two ranks here, and its bytes
go at 10 Gbit/s. A save is that of a model under DDP, of which only rank 0 writes: the all-gathers
that a real save makes on two ranks are each priced in that way, and added to its time there.
Waiting for the slowest rank is left out, since DDP's all-reduce has just done that. A sharded
save adds torch's planning on rank 0's saving thread, which grows with ranks times tensors.
"""

import os
import pickle
import tempfile
import time
from functools import partial
from itertools import chain, islice, repeat
from math import log2
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.nn.parallel import DistributedDataParallel

from benchmarks.timing import Table, in_turns, sized
from benchmarks.work import JOBS, fastest_loader
from paceline import Plan, Run
from paceline.distributed.ranks import Ranks
from paceline.run.reporting.log import combine

TURN, ROUND, ROUNDS = sized(20, 2), sized(5, 1), 4  # steps, turns, rounds
MANY, BYTES_PER_SECOND, TENSORS = 1024, 10e9 / 8, sized(30, 2)
DDP = "DDP with the fastest DataLoader"
wrap = partial(DistributedDataParallel, gradient_as_bucket_view=True)


def compare(job, folder):
    """Milliseconds for a step, in each round. Each rank gets a whole batch of the job."""
    state, size = job.state(wrap), 2 * job.batch_size
    loader = fastest_loader(*job.arrays, size, dist.get_rank(), 2)
    batches = chain.from_iterable(repeat(loader))
    plan = Plan(job.arrays, batch_size=size, steps=TURN * (ROUND * ROUNDS + 1) + 1)
    with Run(folder, plan, state, checkpoint=f"{TURN * ROUND} steps", progress=False) as run:
        steps = iter(run)

        def ours():
            for step in islice(steps, TURN):
                run.log(loss=job.update(step.batch, **state))

        def theirs():
            for batch in islice(batches, TURN):
                job.update(batch, **state)

        contenders = {"paceline": partial(together, ours), DDP: partial(together, theirs)}
        turns = in_turns(contenders, ROUND * ROUNDS, 1e3 / TURN)
        for _ in steps:
            pass
    starts = range(0, len(turns[DDP]), ROUND)
    return {name: [mean(own[at : at + ROUND]) for at in starts] for name, own in turns.items()}


def together(function):
    """Its seconds, from when both ranks are ready."""
    dist.barrier()
    return seconds(function)


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def typical(function):
    return median(seconds(function) for _ in range(sized(21, 3)))


def estimate(job, folder):
    """Milliseconds for which rank 0's loop waits, on 2 ranks and on MANY."""
    state, gathered, gather = job.state(wrap), [], Ranks.gather

    def noted(ranks, value):
        gathered.append(gather(ranks, value))
        return gathered[-1]

    plan = Plan(job.arrays, batch_size=2 * job.batch_size, steps=2 * sized(7, 1) + 1)
    with Run(folder, plan, state, progress=False) as run, patch.object(Ranks, "gather", noted):
        saves = []  # each is the time from the end of a step to the start of the next
        for step in islice(steps := iter(run), sized(7, 1)):
            run.log(loss=job.update(step.batch, **state), a=0.5, b=0.5, c=0.5)
            run.snapshot()
            gathered.clear()
            saves.append(together(partial(next, steps)))
            time.sleep(0.2)  # until it is written
        messages, *of_save = gathered
        for _ in steps:
            pass

    ranks = Ranks()
    latency = typical(lambda: ranks.gather(None))
    exchange = typical(lambda: ranks.gather(messages[ranks.rank]))
    on_many = [on_many_ranks(ranks, each, latency) for each in (messages, *of_save)]
    ranks.close()
    logs = [messages[0].logged] * MANY
    combining = typical(lambda: combine(logs, list(range(MANY))))
    save = median(saves)
    return {
        "A step's exchange": (exchange, on_many[0] + combining),
        "A save under DDP": (save, save + sum(on_many[1:])),
    }


def on_many_ranks(ranks, values, latency):
    """Seconds for a `gather` in which every rank but the first gives what the second did."""
    first, other = map(pickle.dumps, values)
    network = []

    def all_gather(own, sizes):
        network.append(log2(MANY) * latency + sum(sizes) / BYTES_PER_SECOND)
        if sizes[-1] == len(other):
            return [own] + [other] * (MANY - 1)
        return [own] + [(len(other).to_bytes(8) + other)[: len(own)]] * (MANY - 1)

    with patch.multiple(ranks, size=MANY, _all_gather=all_gather):
        value = pickle.loads(first)
        computing = typical(lambda: (network.clear(), ranks.gather(value)))
    return computing + sum(network)


def planning(tensors, ranks):
    """Seconds in which rank 0 merges the ranks' plans for a sharded save."""

    def item(name, rank):
        chunk = dcp.ChunkStorageMetadata(torch.Size([rank]), torch.Size([1]))
        data = TensorWriteData(chunk, TensorProperties(), torch.Size([ranks]))
        return WriteItem(MetadataIndex(name, [rank]), WriteItemType.SHARD, tensor_data=data)

    items = ([item(str(n), rank) for n in range(tensors)] for rank in range(ranks))
    sent = [pickle.dumps(dcp.SavePlan(own, planner_data={})) for own in items]
    merge = dcp.DefaultSavePlanner().create_global_plan
    return seconds(lambda: pickle.dumps(merge(list(map(pickle.loads, sent)))))


def one_rank(rank, folder, jobs):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    costs = {name: compare(job, f"{folder}/{name}") for name, job in jobs.items()}
    waits = estimate(jobs["transformer"], f"{folder}/estimate")
    Path(folder, f"rank-{rank}").write_bytes(pickle.dumps((costs, waits)))
    dist.destroy_process_group()


def measure(data):
    jobs = {name: make(data) for name, make in JOBS.items()}
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(one_rank, (folder, jobs), 2, start_method="fork")
        costs, waits = pickle.loads(Path(folder, "rank-0").read_bytes())
    method = (
        "The same jobs on each of two gloo ranks. paceline also logs each loss to disk, agrees on "
        f"signals and commands in every step, and saves every {TURN * ROUND} steps. DDP does not."
    )
    for name, samples in costs.items():
        headline = f"A step of a small {name} on two ranks"
        table = Table("A step on two ranks", method, "ms", samples, case=name, headline=headline)
        table.at_most(1.05, DDP)
        yield table
    method = (
        "How long the transformer's loop waits, logging four values. The estimate runs rank 0's "
        f"code on {MANY:,} ranks' messages, and adds a network on paper: 10 rounds an all-gather, "
        "each as slow as an exchange here, and 10 Gbit/s."
    )
    sharded = f"torch's plan for {TENSORS} DTensors, in the background"
    waits[sharded] = planning(TENSORS, 2), planning(TENSORS, MANY)
    for case, (two, many) in waits.items():
        samples = {"2 ranks, measured": [1e3 * two], f"{MANY:,} ranks, estimated": [1e3 * many]}
        yield Table(f"On {MANY:,} ranks", method, "ms", samples, case=case)
