"""Small datasets that workers can import."""

import os
import random
import signal
import time
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from paceline.data.plan.plan import feed_of

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    name: str


class Made:
    """A dataset whose sample is `make(index)`. It notes what this process has read."""

    def __init__(self, size, make):
        self.size, self.make, self.read = size, make, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.read.append(index)
        return self.make(index)


class EpochAware:
    epoch = None

    def __len__(self):
        return 6

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


def noisy(index):
    return index, torch.rand(()).item(), np.random.normal(), random.random()


def large(index):
    return torch.full((3000,), float(index)) + torch.rand(3000)


def fatal(marker, bad, index):
    """Kill this process on one sample: once, or every time if there is no marker file."""
    if index == bad and not (marker and Path(marker).exists()):
        if marker:
            Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return large(index)


def stuck(index):
    time.sleep(60 * (index == 5))
    return index


def batches(pool, plan, **options):
    """A plan's batches through a pool of the test's own."""
    feed = feed_of(plan)
    slices = (spec.for_rank(0, 1) for spec in feed.specs())
    return (batch for _, (batch,) in pool.read(feed.reader, slices, **options))
