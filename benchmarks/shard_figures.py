"""The figures of docs/large-data.md that are not timings. It needs the `test` extra."""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from examples.readers import fashion_mnist
from paceline import InOrder, Packed, Plan, Shards, Shuffle
from paceline.data.shards.shard_file import ShardFile
from paceline.timeline.blocks import BlockShuffle

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.shards import counting_s3, write

RANKS, WORKERS = 4, 2


def on_ranks(make):
    """One epoch on forked ranks, which keep in step as they do in training."""
    barrier = multiprocessing.Barrier(RANKS)

    def read(rank):
        plan = Plan(make(), batch_size=64)
        for _ in plan.loader(workers=WORKERS, rank=rank, world_size=RANKS):
            barrier.wait(300)

    ranks = [multiprocessing.Process(target=read, args=(rank,)) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert not any(rank.exitcode for rank in ranks)


def count_local_reads():
    total, opened = multiprocessing.Value("q"), ShardFile.opened

    @contextmanager
    def counted(file):
        def counting(start, stop):
            with total.get_lock():
                total.value += (stop - start) * (file.url is None)
            return read(start, stop)

        with opened(file) as read:
            yield counting

    ShardFile.opened = counted
    return total


def fetched(folder):
    import s3fs

    for kind in ("tar", "parquet", "jsonl.gz"):
        write(folder / kind, kind, files=24, each=128, size=14_000)
    (folder / "packed").mkdir()
    random = np.random.default_rng(0)
    for number in range(24):
        documents = [random.integers(50_000, size=n) for n in random.integers(50, 950, 400)]
        path = folder / f"packed/{number:02}.parquet"
        pq.write_table(pa.table({"input_ids": documents}), path, row_group_size=200)
    local, cache = count_local_reads(), folder / "cache"
    with counting_s3() as (environment, traffic):
        os.environ.update(environment)
        (system := s3fs.S3FileSystem()).mkdir("data")
        for kind in ("tar", "parquet", "jsonl.gz", "packed"):
            system.put(str(folder / kind), f"data/{kind}", recursive=True)
            size = sum(path.stat().st_size for path in (folder / kind).iterdir())
            for root in (folder, "s3://data"):

                def make(paths=f"{root}/{kind}/*", kind=kind):
                    shards = Shards(paths, cache=cache, window=2, cache_size=20 * 2**20)
                    return Packed(shards, 512) if kind == "packed" else shards

                shares = []
                for work in (make, lambda make=make: on_ranks(make)):
                    shutil.rmtree(cache / "blocks", ignore_errors=True)
                    local.value = traffic.sent = 0
                    work()
                    shares.append((local.value + traffic.sent) / size)
                print(
                    f"{root}/{kind}, {size:,} bytes: index {shares[0]:.3f}, epoch {shares[1]:.3f}"
                )


def classes_in_a_batch(labels, sampler, size, seed=0):
    plan = Plan(labels, batch_size=size, sampler=sampler, drop_last=True, seed=seed)
    return np.mean([len(batch.unique()) for batch in plan.loader()])


def accuracy(train, test, sampler, seed):
    """Of a linear model after one epoch of SGD, with a rate that falls to 0."""
    weights, plan = torch.zeros(784, 10), Plan(train, batch_size=64, sampler=sampler, seed=seed)
    for step, (x, y) in enumerate(plan.loader()):
        error = (x @ weights).softmax(1) - torch.eye(10)[y]
        weights -= 0.1 * (1 - step / plan.total_steps) * x.T @ error / len(y)
    return ((test[0] @ weights).argmax(1) == test[1]).float().mean().item()


def mixing(data):
    (x, y), (test_x, test_y) = (fashion_mnist(data, part) for part in ("train", "test"))
    order = y.argsort(stable=True)
    train, test = (x[order].flatten(1) / 255, y[order]), (test_x.flatten(1) / 255, test_y)
    many = torch.arange(1000 * 1280) // 1280
    for window in ("in order", 2, 8, 32, 128, 256, "shuffled"):
        fixed = {"in order": InOrder(), "shuffled": Shuffle()}.get(window)
        few = fixed or BlockShuffle(np.arange(0, len(y) + 1, 100), window, "")
        large = fixed or BlockShuffle(np.arange(0, len(many) + 1, 20), window, "")
        print(
            f"window {window}: {classes_in_a_batch(train[1], few, 64):.1f} of 10 classes, accuracy "
            f"{np.mean([accuracy(train, test, few, seed) for seed in range(3)]):.3f}; "
            f"{classes_in_a_batch(many, large, 256):.0f} of 1,000 classes"
        )


def packing(sst, shakespeare, folder):
    sentences = [line[2:] for line in sst.read_bytes().splitlines()]
    speeches = shakespeare.read_bytes().split(b"\n\n")
    for name, texts, unit, lengths in [
        ("SST", sentences, "words", (64, 512)),
        ("SST", sentences, "bytes", (512, 2048)),
        ("Shakespeare", speeches, "words", (1024,)),
        ("Shakespeare", speeches, "bytes", (4096,)),
    ]:
        documents = [[1] * len(text.split() if unit == "words" else text) for text in texts]
        pq.write_table(pa.table({"ids": documents}), folder / "a.parquet", row_group_size=100)
        shards = Shards(folder / "a.parquet", cache=folder)
        for length in lengths:
            print(name, unit, *(Packed(each, length, split=False) for each in (documents, shards)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fashion", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--sst", type=Path, required=True, help="stsa.fine.train")
    parser.add_argument("--shakespeare", type=Path, required=True, help="input.txt")
    options = parser.parse_args()
    multiprocessing.set_start_method("fork")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        packing(options.sst, options.shakespeare, Path(scratch))
        mixing(options.fashion)
        fetched(Path(scratch))
