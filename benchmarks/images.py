"""JPEG decoding and augmentation in two workers, and the wait at an epoch's start."""

import random
import tempfile
import time
from contextlib import closing
from functools import partial
from itertools import islice
from statistics import mean

import grain
import numpy as np
import torch
from absl import flags
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.timing import Table, drain, in_turns, sized
from paceline import Plan

FILES, BATCH, CROP = 256, sized(64, 8), 224
UNTIMED, TIMED = 6, 16  # batches
METHOD = (
    f"JPEGs of 256 x 256 pixels, decoded by Pillow and cropped to {CROP} x {CROP}, in batches of "
    f"{BATCH}. In each turn new workers make {UNTIMED} batches, and then {TIMED} that are timed, "
    "with no epoch's end among them. Only paceline seeds each sample. The unordered DataLoader "
    "has `in_order=False` and `prefetch_factor=4`. SPDL is left out: it is built around a decoder "
    "of its own, and here every loader runs the same `__getitem__`."
)


class Photos:
    def __init__(self, folder, kind, batches):
        self.folder, self.kind, self.batches = folder, kind, batches

    def __len__(self):
        return self.batches * BATCH

    def __getitem__(self, index):
        image = Image.open(f"{self.folder}/{index % FILES}.jpg")
        left, top = (random.randint(0, side - CROP) for side in image.size)
        pixels = torch.from_numpy(np.array(image.crop((left, top, left + CROP, top + CROP))))
        pixels = pixels.permute(2, 0, 1).contiguous()
        return pixels.float().div_(255) if self.kind == "floats" else pixels, index


def write_photos(folder):
    photo = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))
    for number in range(FILES):
        left, top = number % 64, number // 64
        view = photo.resize((256, 256), box=(left, top, left + 440, top + 440))
        view.save(f"{folder}/{number}.jpg", quality=85)


def ours(photos):
    yield from Plan(photos, batch_size=BATCH, epochs=9).loader(workers=2)


def theirs(photos, kind=DataLoader, **options):
    loader = kind(photos, BATCH, shuffle=True, num_workers=2, persistent_workers=True, **options)
    while True:
        yield from loader


def with_grain(photos, processes):
    samples = grain.MapDataset.source(photos).shuffle(seed=0)
    samples = samples.map(lambda sample: (sample[0].numpy(), sample[1]))
    if processes:
        batches = samples.to_iter_dataset(grain.ReadOptions(0, 0)).batch(BATCH)
        yield from batches.mp_prefetch(grain.MultiprocessingOptions(2, per_worker_buffer_size=2))
    else:
        yield from samples.batch(BATCH).to_iter_dataset(grain.ReadOptions(2, 4))


def throughput(make, photos):
    with closing(make(photos)) as batches:
        drain(islice(batches, UNTIMED))
        start = time.perf_counter()
        for _ in range(TIMED):
            assert next(batches)[0].shape == (BATCH, 3, CROP, CROP)
        return time.perf_counter() - start


def first_waits(make, photos):
    """The mean wait for an epoch's first batch, in a loop whose steps are slower than the data."""
    waits = []
    with closing(make(photos)) as batches:
        for _ in range(2 * photos.batches + 1):
            start = time.perf_counter()
            next(batches)
            waits.append(time.perf_counter() - start)
            time.sleep(0.15)
    return mean(waits[photos.batches :: photos.batches])


def decoding(photos, times):
    makers = {
        "paceline": ours,
        "DataLoader": theirs,
        "DataLoader, unordered": partial(theirs, in_order=False, prefetch_factor=4),
        "StatefulDataLoader": partial(theirs, kind=StatefulDataLoader),
        "Grain, processes": partial(with_grain, processes=True),
        "Grain, threads": partial(with_grain, processes=False),
    }
    contenders = {name: partial(throughput, make, photos) for name, make in makers.items()}
    scale, keep = 1e6 / (TIMED * BATCH), ["paceline", "DataLoader", "DataLoader, unordered"]
    table = Table(
        "JPEGs on 2 workers",
        METHOD,
        "µs an image",
        in_turns(contenders, 15, scale, keep=keep, seconds=90, warm_up=False),
        case=f"to {photos.kind}",
        headline=f"JPEGs decoded and cropped to {photos.kind}, 2 workers",
    )
    table.faster(times, table.best_peer("DataLoader"))
    table.faster(1, table.best_peer())
    return table


def measure(data):
    flags.FLAGS.mark_as_parsed()  # Grain's workers read absl's flags
    with tempfile.TemporaryDirectory() as folder:
        write_photos(folder)
        yield decoding(Photos(folder, "floats", 100), 1.4)
        yield decoding(Photos(folder, "bytes", 100), 1.2)

        photos = Photos(folder, "floats", 4)
        waits = {
            "paceline": partial(first_waits, ours, photos),
            "DataLoader, persistent workers": partial(first_waits, theirs, photos),
        }
        yield Table(
            "The wait at an epoch's start",
            "The same images as floats, with steps of 150 ms, so that the workers can keep ahead.",
            "ms",
            in_turns(waits, 3, 1e3, warm_up=False),
        )
