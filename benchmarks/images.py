"""JPEG decoding and augmentation in two workers, and the wait at an epoch's start."""

import random
import tempfile
import time
from pathlib import Path
from statistics import mean

import grain
import numpy as np
import torch
from absl import flags
from matplotlib.cbook import get_sample_data
from PIL import Image
from spdl.pipeline import PipelineBuilder
from torch.utils.data import DataLoader, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.timing import Table, in_turns
from paceline import Plan

COUNT, BATCH, CROP = 1024, 64, 224


class Photos:
    def __init__(self, folder):
        self.paths = sorted(map(str, Path(folder).iterdir()))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        left, top = (random.randint(0, side - CROP) for side in image.size)
        pixels = torch.from_numpy(np.array(image.crop((left, top, left + CROP, top + CROP))))
        return pixels.permute(2, 0, 1).contiguous().float().div_(255), index


def write_photos(folder):
    photo = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    for number in range(COUNT):
        left, top = number % 64, number // 64
        view = photo.resize((256, 256), box=(left, top, left + 440, top + 440))
        view.save(f"{folder}/{number}.jpg", quality=85)


def endless(loader):
    while True:
        yield from loader


def spdl(photos):
    def order():
        while True:
            yield from np.random.permutation(COUNT).tolist()

    builder = PipelineBuilder().add_source(order()).pipe(photos.__getitem__, concurrency=2)
    pipeline = builder.aggregate(BATCH).pipe(default_collate).add_sink(4).build(num_threads=3)
    with pipeline.auto_stop():
        yield from pipeline


def with_grain(photos, processes):
    samples = grain.MapDataset.source(photos).shuffle(seed=0).repeat()
    samples = samples.map(lambda sample: (sample[0].numpy(), sample[1]))
    reading = grain.ReadOptions(num_threads=0 if processes else 2, prefetch_buffer_size=2 * BATCH)
    batches = samples.to_iter_dataset(reading).batch(BATCH)
    if processes:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(processes, 2))
    yield from batches


def throughput(make):
    """Seconds for two epochs, from the end of a first one that starts the workers."""

    def timed():
        batches = make()
        for epochs in (1, 2):
            start = time.perf_counter()
            for _ in range(epochs * COUNT // BATCH):
                assert next(batches)[0].shape == (BATCH, 3, CROP, CROP)
        seconds = time.perf_counter() - start
        batches.close()
        return seconds

    return timed


def first_waits(make):
    """The mean wait for an epoch's first batch, in a loop whose steps are slower than the data."""

    def timed():
        batches, waits = make(), []
        for _ in range(4 * 4):
            start = time.perf_counter()
            next(batches)
            waits.append(time.perf_counter() - start)
            time.sleep(0.15)
        batches.close()
        return mean(waits[4::4])

    return timed


def measure(data):
    flags.FLAGS.mark_as_parsed()  # Grain's workers read absl's flags

    def ours(photos):
        return iter(Plan(photos, batch_size=BATCH, epochs=9).loader(workers=2))

    def theirs(photos, kind=DataLoader, prefetch=2):
        options = dict(num_workers=2, persistent_workers=True, prefetch_factor=prefetch)
        return endless(kind(photos, BATCH, shuffle=True, **options))

    with tempfile.TemporaryDirectory() as folder:
        write_photos(folder)
        photos = Photos(folder)
        makers = {
            "paceline": lambda: ours(photos),
            "DataLoader, prefetch 2": lambda: theirs(photos),
            "DataLoader, prefetch 4": lambda: theirs(photos, prefetch=4),
            "StatefulDataLoader": lambda: theirs(photos, StatefulDataLoader),
            "Grain, 2 processes": lambda: with_grain(photos, 2),
            "Grain, 2 threads": lambda: with_grain(photos, 0),
            "SPDL, 2 threads": lambda: spdl(photos),
        }
        table = Table(
            "JPEG decoding with a random crop, 2 workers",
            f"JPEGs of 256 x 256 pixels, decoded by Pillow and cropped to {CROP} x {CROP} floats, "
            f"in batches of {BATCH}. Two epochs of {COUNT:,} are timed, after one that starts the "
            "workers. DataLoader's are persistent. Only paceline seeds each sample.",
            "µs per image",
            in_turns({name: throughput(m) for name, m in makers.items()}, 3, 1e6 / (2 * COUNT)),
            charted=True,
        )
        table.faster(1.25, table.best("DataLoader"))
        table.faster(1.4, table.best("DataLoader"))
        table.faster(1, min(list(table.samples)[3:], key=table.cost))
        yield table

        del photos.paths[4 * BATCH :]
        waits = {
            "paceline": first_waits(lambda: ours(photos)),
            "DataLoader, persistent workers": first_waits(lambda: theirs(photos)),
        }
        yield Table(
            "The wait at an epoch's start",
            "The same images, with steps of 150 ms, so that the workers can keep ahead.",
            "ms",
            in_turns(waits, 2, 1e3),
        )
