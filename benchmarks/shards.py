"""Tar and Parquet shards, beside loaders that stream them and loaders that convert them first."""

import itertools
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
from litdata.streaming.item_loader import ParquetLoader
from torch.utils.data import DataLoader

from benchmarks.timing import Table, in_turns, sized
from examples.readers import fashion_mnist
from paceline import Plan, Shards

SAMPLES, FILES, BATCH, BUFFER = sized(24_000, 1536), 12, 64, 1000
STREAMING, LITDATA = "Hugging Face streaming", "LitData, converted"
METHOD = (
    f"One shuffled epoch of those files, undecoded, at batch {BATCH} with no workers. paceline, "
    "and Hugging Face once it has converted, shuffle all the samples here. The streaming loaders "
    f"shuffle files and then a buffer of {BUFFER:,}. LitData shuffles chunks, and within its own "
    "format runs of 256 samples. Hugging Face streaming has the Arrow format and "
    "`max_buffer_input_shards=1`, without which it sleeps for 5 s at the end of each epoch. In its "
    "first row, paceline starts with no Parquet row group in its cache."
)


def write(folder, images, labels):
    """The same samples as tar files and as Parquet, by the writers that people use."""
    folder.mkdir()
    for number, part in enumerate(np.array_split(np.arange(len(labels)), FILES)):
        pixels, classes = [images[i].tobytes() for i in part], labels[part].tolist()
        with webdataset.TarWriter(str(folder / f"{number:02}.tar")) as tar:
            for index, image, label in zip(part, pixels, classes, strict=True):
                tar.write({"__key__": f"{index:05}", "bin": image, "cls": label})
        table = pa.table({"image": pixels, "label": classes})
        pq.write_table(table, folder / f"{number:02}.parquet", row_group_size=1000)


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
        write(Path(name, "files"), images, labels)
        yield from tables(Path(name))


def tables(folder):
    files, cache, seeds = folder / "files", folder / "cache", itertools.count()
    tars, parquets = (sorted(map(str, files.glob(f"*.{kind}"))) for kind in ("tar", "parquet"))
    converted, arrow = str(folder / "litdata"), str(folder / "datasets")

    preparing = {
        "paceline, index of Parquet": lambda: Shards(parquets, cache=cache),
        "paceline, index of tar": lambda: Shards(tars, cache=cache),
        "LitData, index of Parquet": lambda: litdata.index_parquet_dataset(str(files), str(files)),
        "LitData, conversion": lambda: convert(parquets, converted),
        "Hugging Face, conversion": lambda: datasets.Dataset.from_parquet(
            parquets, cache_dir=arrow
        ),
    }
    yield Table(
        "Shards: before the first epoch",
        f"{SAMPLES:,} of Fashion-MNIST's images in {FILES} local files. It is done once, and timed "
        "once. A conversion writes a second copy of the data, here from the Parquet files.",
        "s",
        in_turns(preparing, 1, warm_up=False),
    )
    stream = datasets.IterableDataset.from_parquet(parquets, cache_dir=arrow).with_format("arrow")
    mapped = datasets.Dataset.from_parquet(parquets, cache_dir=arrow)

    def ours(paths, cold=True):
        if cold:
            shutil.rmtree(cache / "blocks", ignore_errors=True)
        plan = Plan(Shards(paths, cache=cache), batch_size=BATCH, seed=next(seeds))
        return timed(plan.loader())

    def with_webdataset():
        samples = webdataset.WebDataset(tars, shardshuffle=FILES).shuffle(BUFFER)
        return timed(samples.to_tuple("bin", "cls").batched(BATCH))

    def streaming():
        rows = stream.shuffle(seed=next(seeds), buffer_size=BUFFER, max_buffer_input_shards=1)
        return timed(batch.to_pydict() for batch in rows.iter(BATCH))

    def from_arrow():
        return timed(mapped[rows] for rows in np.random.permutation(SAMPLES).reshape(-1, BATCH))

    def with_litdata(path, **options):
        rows = litdata.StreamingDataset(path, shuffle=True, seed=next(seeds), **options)
        return timed(DataLoader(rows, BATCH))

    def epochs(case, paths, others, keep):
        contenders = {"paceline": partial(ours, paths), **others}
        contenders[LITDATA] = partial(with_litdata, converted)
        contenders["Hugging Face, converted"] = from_arrow
        keep = ["paceline", LITDATA, *keep]
        samples = in_turns(contenders, 15, 1e6 / SAMPLES, keep=keep, seconds=30)
        headline = f"Shuffled {case} shards, undecoded"
        return Table("Shards: an epoch", METHOD, "µs a sample", samples, [], case, headline)

    table = epochs("tar", tars, {"WebDataset": with_webdataset}, [])
    table.faster(8, "WebDataset")
    table.faster(1, LITDATA)
    yield table

    others = {
        "paceline, row groups cached": partial(ours, parquets, cold=False),
        STREAMING: streaming,
        "LitData, on the Parquet files": lambda: with_litdata(
            str(files), item_loader=ParquetLoader(low_memory=False)
        ),
    }
    table = epochs("Parquet", parquets, others, ["paceline, row groups cached", STREAMING])
    table.faster(4, STREAMING)
    table.faster(1, LITDATA)
    yield table

    def first_batch(share):
        shutil.rmtree(cache / "blocks", ignore_errors=True)
        start = time.perf_counter()
        plan = Plan(Shards(parquets, cache=cache, window=10), batch_size=BATCH)
        next(batches := iter(plan.loader(start=int(share * plan.total_steps))))
        seconds = time.perf_counter() - start
        del batches
        return seconds

    resumes = {f"a resume at {share:.0%}": partial(first_batch, share) for share in (0.01, 0.99)}
    table = Table(
        "Shards: the first batch after a resume",
        "From opening the Parquet files to the batch at this point of an epoch, with an index and "
        "no row group in the cache. A window is 10 row groups.",
        "ms",
        in_turns(resumes, 15, 1e3),
    )
    table.at_most(1.25, *resumes)
    yield table
