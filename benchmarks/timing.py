"""Measuring in turns, so that a noisy machine slows every contender alike."""

import gc
import os
import time
from dataclasses import dataclass, field
from statistics import median

import torch

from examples.readers import fashion_mnist

ROUNDS = int(os.environ.get("ROUNDS", 0))  # overrides each benchmark's own number


@dataclass
class Target:
    wanted: str
    measured: str
    met: bool


@dataclass
class Table:
    """One piece of work. `samples` has, for each contender, its cost in each round."""

    title: str
    method: str
    unit: str
    samples: dict[str, list[float]]
    targets: list[Target] = field(default_factory=list)
    charted: bool = False

    def cost(self, name):
        return median(self.samples[name])

    def ratio(self, name, other):
        """The median, over the rounds, of one's cost divided by the other's in that round."""
        return median(a / b for a, b in zip(self.samples[name], self.samples[other], strict=True))

    def best(self, prefix):
        return min((name for name in self.samples if name.startswith(prefix)), key=self.cost)

    def at_most(self, times, other, name="paceline"):
        ratio = self.ratio(name, other)
        wanted = f"at most {times:g} x the time of: {other}"
        self.targets.append(Target(wanted, f"{ratio:.2f} x", ratio <= times))

    def faster(self, times, other, name="paceline"):
        ratio = self.ratio(other, name)
        wanted = f"at least {times:g} x as fast as: {other}"
        self.targets.append(Target(wanted, f"{ratio:.2f} x", ratio >= times))

    def under(self, limit, name="paceline"):
        cost = self.cost(name)
        wanted = f"{name}: under {limit:g} {self.unit}"
        self.targets.append(Target(wanted, f"{cost:,.1f} {self.unit}", cost < limit))


def in_turns(contenders, rounds, scale=1.0):
    """Seconds x `scale` for each function in each round, after one round to warm up.

    A function that returns a float has timed itself, to leave out its own set-up.
    """
    samples = {name: [] for name in contenders}
    names = list(contenders)
    for number in range((ROUNDS or rounds) + 1):
        for name in names if number % 2 else reversed(names):
            gc.collect()
            start = time.perf_counter()
            own = contenders[name]()
            seconds = own if isinstance(own, float) else time.perf_counter() - start
            if number:
                samples[name].append(seconds * scale)
    return samples


def drain(batches):
    for _ in batches:
        pass


def fashion(folder):
    """The 60,000 training images as rows of 784 floats, and their labels."""
    images, labels = fashion_mnist(folder, "train")
    return images.flatten(1).to(torch.float32) / 255, labels
