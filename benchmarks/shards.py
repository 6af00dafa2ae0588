"""Tar and Parquet shards, beside the loaders that stream them and one with a format of its own."""

import itertools
import shutil
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import webdataset
from litdata import StreamingDataset
from litdata.streaming import Cache
from torch.utils.data import DataLoader

from benchmarks.timing import Table, drain, in_turns
from examples.readers import fashion_mnist
from paceline import Plan, Shards

SAMPLES, FILES, BATCH, BUFFER = 24_000, 12, 64, 1000


def write(folder, images, labels):
    """The same samples as tar files and as Parquet, by the writers that people use."""
    for number, part in enumerate(np.array_split(np.arange(len(labels)), FILES)):
        pixels, classes = [images[i].tobytes() for i in part], labels[part].tolist()
        with webdataset.TarWriter(str(folder / f"{number:02}.tar")) as tar:
            for index, image, label in zip(part, pixels, classes, strict=True):
                tar.write({"__key__": f"{index:05}", "bin": image, "cls": label})
        table = pa.table({"image": pixels, "label": classes})
        pq.write_table(table, folder / f"{number:02}.parquet", row_group_size=1000)


def convert(folder, out):
    """LitData's own writer, in this process, which spares it the start of `optimize`'s workers."""
    shutil.rmtree(out, ignore_errors=True)
    cache = Cache(str(out), chunk_bytes="8MB")
    tables = map(pq.read_table, sorted(folder.glob("*.parquet")))
    for index, row in enumerate(row for table in tables for row in table.to_pylist()):
        cache[index] = row
    cache.done()
    cache.merge()


def timed(loader):
    start = time.perf_counter()
    drain(loader)
    return time.perf_counter() - start


def measure(data):
    images, labels = (each[:SAMPLES].numpy() for each in fashion_mnist(data, "train"))
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name), images, labels)
        yield from tables(folder, len(labels))


def tables(folder, count):
    tars, parquets = (sorted(map(str, folder.glob(f"*.{kind}"))) for kind in ("tar", "parquet"))
    cache, converted, seeds = folder / "cache", folder / "litdata", itertools.count()

    def ours(paths, cold=True):
        if cold:
            shutil.rmtree(cache / "blocks", ignore_errors=True)
        plan = Plan(Shards(paths, cache=cache), batch_size=BATCH, seed=next(seeds))
        return timed(plan.loader())

    def index(paths):
        with tempfile.TemporaryDirectory(dir=folder) as fresh:
            Shards(paths, cache=fresh)
            shutil.copytree(fresh, cache, dirs_exist_ok=True)  # for the epochs that follow

    def with_webdataset():
        samples = webdataset.WebDataset(tars, shardshuffle=FILES).shuffle(BUFFER)
        return timed(samples.to_tuple("bin", "cls").batched(BATCH))

    def with_hugging_face(arrow):
        rows = stream.with_format("arrow") if arrow else stream
        batches = rows.shuffle(seed=next(seeds), buffer_size=BUFFER).iter(BATCH)
        return timed(batch.to_pydict() if arrow else batch for batch in batches)

    def with_litdata():
        rows = StreamingDataset(str(converted), shuffle=True, seed=next(seeds))
        return timed(DataLoader(rows, BATCH))

    preparing = {
        "paceline, index of Parquet": lambda: index(parquets),
        "paceline, index of tar": lambda: index(tars),
        "LitData, conversion": lambda: convert(folder, converted),
    }
    yield Table(
        "Shards: before the first epoch",
        f"{count:,} of Fashion-MNIST's images in {FILES} local files. It is done once. LitData "
        "writes a second copy of the data, here from the Parquet files.",
        "s",
        in_turns(preparing, 1),
    )

    method = (
        f"One shuffled epoch of those files, undecoded, at batch {BATCH} with no workers. "
        f"The streaming loaders shuffle files, and then a buffer of only {BUFFER:,} samples."
    )
    contenders = {"paceline": lambda: ours(tars), "WebDataset": with_webdataset}
    contenders["LitData, on its own format"] = with_litdata
    table = Table("Shards: tar", method, "µs a sample", in_turns(contenders, 3, 1e6 / count))
    table.faster(8, "WebDataset")
    table.faster(1, "LitData, on its own format")
    yield table

    stream = datasets.IterableDataset.from_parquet(parquets, cache_dir=str(folder / "datasets"))
    contenders = {
        "paceline": lambda: ours(parquets),
        "paceline, row groups cached": lambda: ours(parquets, cold=False),
        "Hugging Face streaming": lambda: with_hugging_face(arrow=False),
        "Hugging Face streaming, Arrow format": lambda: with_hugging_face(arrow=True),
        "LitData, on its own format": with_litdata,
    }
    method += " In its first row, paceline starts with no row group in its cache."
    table = Table("Shards: Parquet", method, "µs a sample", in_turns(contenders, 3, 1e6 / count))
    table.faster(4, table.best("Hugging Face"))
    table.faster(1, "LitData, on its own format")
    yield table

    def first_batch(share):
        shutil.rmtree(cache / "blocks", ignore_errors=True)
        plan = Plan(Shards(parquets, cache=cache, window=10), batch_size=BATCH)
        next(iter(plan.loader(start=int(share * plan.total_steps))))

    resumes = {f"at {share:.0%}": lambda s=share: first_batch(s) for share in (0.01, 0.99)}
    table = Table(
        "Shards: the first batch after a resume",
        "From opening the Parquet files to the batch at this point of an epoch, with an index and "
        "no row group in the cache. A window is 10 row groups.",
        "ms",
        in_turns(resumes, 9, 1e3),
    )
    table.at_most(1.25, "at 1%", "at 99%")
    yield table
