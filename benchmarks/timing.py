"""Measuring in turns, so that a noisy machine slows every contender alike, and judging it."""

import gc
import os
import time
from dataclasses import dataclass, field
from math import comb, inf
from statistics import median
from typing import NamedTuple

HEATS = 3  # the rounds in which every contender takes part
FEWEST = 7  # rounds, however long they take


def sized(full, quick):
    return quick if os.environ.get("BENCH_QUICK") else full


def figure(value):
    """Three digits, and four for a ratio near 1, where the targets are a few percent."""
    if abs(value) >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.3f}" if 1 <= value < 1.1 else f"{value:#.3g}"


class Estimate(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values):
        """The sign test's 95% interval of the median, or under six values their range."""
        values = sorted(values)
        count, cut = len(values), 0
        while 2 * sum(comb(count, below) for below in range(cut + 2)) <= 0.05 * 2**count:
            cut += 1
        return cls(median(values), values[cut], values[-1 - cut])

    def __str__(self):
        spread = f" ({figure(self.low)} to {figure(self.high)})" * (self.low < self.high)
        return figure(self.median) + spread


@dataclass
class Target:
    wanted: str
    measured: str
    met: bool
    unsure: bool = False  # the interval lies on both sides of the target


@dataclass
class Table:
    """One piece of work. `samples` has, for each contender, its cost in each round.

    Tables that share a title are shown as one, with a row for each `case`. With a `headline`, the
    first target is also a row of the README. Every contender is a peer, but for paceline's own and
    the `floor`, which does less than the whole work. `facts` are further rows, each of which has
    a few words for each contender.
    """

    title: str
    method: str
    unit: str
    samples: dict[str, list[float]]
    targets: list[Target] = field(default_factory=list)
    case: str = ""
    headline: str = ""
    floor: str = ""
    facts: dict[str, dict[str, str]] = field(default_factory=dict)

    def cost(self, name):
        return median(self.samples[name])

    def ratio(self, name, other):
        """One's cost divided by the other's, within each round that both took part in."""
        return _ratio(self.samples[name], self.samples[other])

    def best_peer(self, prefix=""):
        """The fastest of the peers that had the most rounds."""
        peers = [n for n in self.samples if n != self.floor and not n.startswith("paceline")]
        rounds = {name: len(self.samples[name]) for name in peers if name.startswith(prefix)}
        return _fastest([n for n in rounds if rounds[n] == max(rounds.values())], self.samples)

    def at_most(self, times, other, name="paceline"):
        wanted = f"{_subject(name)}at most {times:g} times the time of {other}"
        self.judge(wanted, self.ratio(name, other), lambda ratio: ratio <= times)

    def faster(self, times, *others):
        for other in dict.fromkeys(others):
            wanted = f"at least {f'{times:g} times ' * (times != 1)}the speed of {other}"
            self.judge(wanted, self.ratio(other, "paceline"), lambda ratio: ratio >= times)

    def under(self, limit, name="paceline", beyond=None):
        """With `beyond`, the limit is on the cost less that contender's."""
        costs, wanted = self.samples[name], f"{_subject(name)}under {limit:,g} {self.unit}"
        if beyond:
            costs = [a - b for a, b in zip(costs, self.samples[beyond], strict=True)]
            wanted += f" more than {beyond}"
        self.judge(wanted, Estimate.of(costs), lambda cost: cost < limit)

    def judge(self, wanted, estimate, holds):
        unsure = holds(estimate.low) != holds(estimate.high)
        self.targets.append(Target(wanted, str(estimate), holds(estimate.median), unsure))


def _subject(name):
    return "" if name == "paceline" else f"{name} takes "


def _ratio(costs, others):
    return Estimate.of(a / b for a, b in zip(costs, others, strict=False))


def _fastest(names, samples):
    """By ratios within rounds, since the machine's speed drifts and some have fewer rounds."""
    first = next(iter(samples.values()))
    return min(names, key=lambda name: _ratio(samples[name], first).median)


def in_turns(contenders, rounds, scale=1.0, *, keep=None, seconds=inf, warm_up=True):
    """Seconds x `scale` for each function in each round, after one round to warm up.

    A function that returns a float has timed itself, to leave out its own set-up. With `keep`,
    only those contenders and the fastest of the others go on after the first HEATS rounds. No
    round after the FEWEST starts once `seconds` have passed.
    """
    deadline = time.perf_counter() + seconds
    samples = {name: [] for name in contenders}
    names = list(contenders)
    for name in names * warm_up:
        contenders[name]()
    gc.collect()
    gc.freeze()  # or each collection walks all that the peers import, for longer than a turn
    for number in range(sized(rounds, min(rounds, 2))):
        if number >= FEWEST and time.perf_counter() > deadline:
            break
        if keep and number == sized(HEATS, 1):
            winner = _fastest([name for name in names if name not in keep], samples)
            names = [name for name in names if name in keep or name == winner]
        for name in reversed(names) if number % 2 else names:
            gc.collect()
            start = time.perf_counter()
            own = contenders[name]()
            cost = own if isinstance(own, float) else time.perf_counter() - start
            samples[name].append(cost * scale)
    gc.unfreeze()
    return samples


def drain(batches):
    for _ in batches:
        pass
