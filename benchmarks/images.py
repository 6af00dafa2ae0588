"""JPEG decoding and augmentation in two workers.

Every loader runs the same `__getitem__`, so SPDL, which is built around a decoder of its own, is
left out. In each turn new workers make some batches before the timed ones, and no epoch ends among
them. The unordered DataLoader has `in_order=False` and `prefetch_factor=4`. StatefulDataLoader and
Grain's processes are left out, as neither is faster than the best of these.
"""

import random
import tempfile
import time
from contextlib import closing
from functools import partial
from itertools import islice

import grain
import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from torch.utils.data import DataLoader

from benchmarks.timing import Table, drain, in_turns, sized
from paceline import Plan

FILES, BATCH, CROP = 256, sized(64, 8), 224
UNTIMED, TIMED = 6, 16  # batches
METHOD = (
    f"JPEGs of 256 x 256 pixels, decoded by Pillow and cropped to {CROP} x {CROP}, in batches of "
    f"{BATCH}. Only paceline seeds each sample."
)


class Photos:
    def __init__(self, folder, kind):
        self.folder, self.kind = folder, kind

    def __len__(self):
        return 100 * BATCH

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
    yield from Plan(photos, batch_size=BATCH).loader(workers=2)


def theirs(photos, **options):
    yield from DataLoader(photos, BATCH, shuffle=True, num_workers=2, **options)


def with_grain(photos):
    samples = grain.MapDataset.source(photos).shuffle(seed=0)
    samples = samples.map(lambda sample: (sample[0].numpy(), sample[1]))
    yield from samples.batch(BATCH).to_iter_dataset(grain.ReadOptions(2, 4))


def throughput(make, photos):
    with closing(make(photos)) as batches:
        drain(islice(batches, UNTIMED))
        start = time.perf_counter()
        for _ in range(TIMED):
            assert next(batches)[0].shape == (BATCH, 3, CROP, CROP)
        return time.perf_counter() - start


def decoding(photos, times):
    makers = {
        "paceline": ours,
        "DataLoader": theirs,
        "DataLoader, unordered": partial(theirs, in_order=False, prefetch_factor=4),
        "Grain, threads": with_grain,
    }
    contenders = {name: partial(throughput, make, photos) for name, make in makers.items()}
    table = Table(
        "JPEGs on 2 workers",
        METHOD,
        "µs an image",
        in_turns(contenders, 15, 1e6 / (TIMED * BATCH), seconds=25, warm_up=False),
        case=f"to {photos.kind}",
        headline=f"JPEGs decoded and cropped to {photos.kind}, 2 workers",
    )
    table.faster(times, table.best_peer())
    return table


def measure(data):
    with tempfile.TemporaryDirectory() as folder:
        write_photos(folder)
        yield decoding(Photos(folder, "floats"), 1.61)
        yield decoding(Photos(folder, "bytes"), 1.27)
