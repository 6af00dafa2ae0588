"""Tar and Parquet shards, beside loaders that stream them and loaders that convert them first.

Samples are small and undecoded, so that nothing hides what a loader itself costs. paceline, and
Hugging Face once it has converted, shuffle all of them. The streaming loaders shuffle the files and
then a buffer, and LitData shuffles chunks and runs of 256 samples. Only paceline compares what it
reads with a checksum. Hugging Face streaming has the Arrow format, and `max_buffer_input_shards=1`,
without which it sleeps for 5 s at the end of each epoch.
"""

import itertools
import multiprocessing
import os
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import datasets
import litdata
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import webdataset
from litdata.streaming import Cache
from torch.utils.data import DataLoader

from benchmarks.timing import Table, in_turns, sized
from examples.readers import fashion_mnist
from paceline import Plan, Shards

SAMPLES, FILES, BATCH, BUFFER = sized(24_000, 768), 12, 64, 1000
COPIES = sized(4, 1)  # of the tar files, to be indexed
STREAMING, CONVERTED, LITDATA = (
    "Hugging Face streaming",
    "Hugging Face, converted",
    "LitData, converted",
)
EPOCH = f"A shuffled epoch of {SAMPLES:,} undecoded Fashion-MNIST images in {FILES} local files"


def write(folder, images, labels):
    """The same samples as tar files and as Parquet, by the writers that people use."""
    for number, part in enumerate(np.array_split(np.arange(len(labels)), FILES)):
        pixels, classes = [images[i].tobytes() for i in part], labels[part].tolist()
        with webdataset.TarWriter(str(folder / f"{number:02}.tar")) as tar:
            for index, image, label in zip(part, pixels, classes, strict=True):
                tar.write({"__key__": f"{index:05}", "bin": image, "cls": label})
        table = pa.table({"image": pixels, "label": classes})
        pq.write_table(table, folder / f"{number:02}.parquet", row_group_size=1000)
    return (sorted(map(str, folder.glob(f"*.{kind}"))) for kind in ("tar", "parquet"))


def convert(parquets, out):
    """LitData's own writer, in this process, which spares it the start of `optimize`'s workers."""
    cache = Cache(out, chunk_bytes="8MB")
    rows = (row for path in parquets for row in pq.read_table(path).to_pylist())
    for index, row in enumerate(rows):
        cache[index] = row
    cache.done()
    cache.merge()


def timed(batches):
    start = time.perf_counter()
    count = sum(1 for _ in batches)
    assert count == SAMPLES // BATCH
    return time.perf_counter() - start


def measure(data):
    datasets.disable_progress_bars()
    images, labels = (each[:SAMPLES].numpy() for each in fashion_mnist(data, "train"))
    with tempfile.TemporaryDirectory() as name:
        tars, parquets = write(folder := Path(name), images, labels)
        os.sync()
        yield from epochs(folder, tars, parquets)
        yield indexing(folder, tars)


def epochs(folder, tars, parquets):
    cache, arrow, chunks, seeds = (
        folder / "cache",
        folder / "arrow",
        folder / "chunks",
        itertools.count(),
    )
    stream = datasets.IterableDataset.from_parquet(parquets, cache_dir=arrow).with_format("arrow")
    mapped = datasets.Dataset.from_parquet(parquets, cache_dir=str(arrow))
    convert(parquets, str(chunks))

    def ours(paths, cold=True):
        if cold:
            shutil.rmtree(cache / "blocks", ignore_errors=True)
        plan = Plan(Shards(paths, cache=cache), batch_size=BATCH, seed=next(seeds))
        return timed(plan.loader())

    def streaming():
        rows = stream.shuffle(seed=next(seeds), buffer_size=BUFFER, max_buffer_input_shards=1)
        return timed(batch.to_pydict() for batch in rows.iter(BATCH))

    def from_arrow():
        return timed(mapped[rows] for rows in np.random.permutation(SAMPLES).reshape(-1, BATCH))

    def with_litdata():
        rows = litdata.StreamingDataset(str(chunks), shuffle=True, seed=next(seeds))
        return timed(DataLoader(rows, BATCH))

    def with_webdataset():
        samples = webdataset.WebDataset(tars, shardshuffle=FILES).shuffle(BUFFER)
        return timed(samples.to_tuple("bin", "cls").batched(BATCH))

    later = "paceline, later epochs"
    contenders = {"paceline": partial(ours, parquets), later: partial(ours, parquets, cold=False)}
    table = Table(
        "Shuffled shards",
        method := f"{EPOCH}, at batch {BATCH} with no workers. Converted peers read a copy in "
        "their own format. In later epochs, paceline's cache holds the decoded row groups. "
        f"Streaming peers shuffle only {BUFFER:,} samples at a time.",
        "µs a sample",
        in_turns(contenders | {STREAMING: streaming}, 25, 1e6 / SAMPLES),
        case="Parquet",
        headline="Shuffled Parquet, undecoded",
    )
    table.faster(1.2, STREAMING)
    yield table

    contenders = {"paceline": partial(ours, tars), CONVERTED: from_arrow, LITDATA: with_litdata}
    samples = in_turns(contenders, 25, 1e6 / SAMPLES)
    samples |= in_turns({"WebDataset": with_webdataset}, 1, 1e6 / SAMPLES, warm_up=False)
    table = Table(
        "Shuffled shards",
        method,
        "µs a sample",
        samples,
        case="tar",
        headline="Shuffled tar, undecoded",
    )
    table.faster(1, table.best_peer())
    yield table


def indexing(folder, tars):
    for copy, path in itertools.product(range(COPIES), map(Path, tars)):
        os.link(path, folder / f"copy-{copy}-{path.name}")
    cores = sorted(os.sched_getaffinity(0))

    def rank(own, start, seconds):
        os.sched_setaffinity(0, own)
        start.wait()
        began = time.perf_counter()
        assert len(Shards(folder / "copy-*.tar", cache=folder / "index")) == COPIES * SAMPLES
        seconds.put(time.perf_counter() - began)

    def index(*cores_by_rank):
        shutil.rmtree(folder / "index", ignore_errors=True)
        shared = multiprocessing.Barrier(len(cores_by_rank)), multiprocessing.Queue()
        ranks = [multiprocessing.Process(target=rank, args=(own, *shared)) for own in cores_by_rank]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
        return max(shared[1].get(timeout=1) for _ in ranks)

    contenders = {
        "paceline": partial(index, cores[:2]),
        "paceline, two ranks": partial(index, cores[:1], cores[1:2]),
        "paceline on one core": partial(index, cores[:1]),
    }
    table = Table(
        "Indexing tar",
        f"{COPIES * SAMPLES:,} of those samples, from the page cache, on two cores: by one process "
        "and its helper, or by two ranks that have a core each.",
        "µs a sample",
        in_turns(contenders, 5, 1e6 / (COPIES * SAMPLES), warm_up=False),
        headline="Indexing tar on two cores",
    )
    table.faster(1.8, "paceline on one core")
    return table
