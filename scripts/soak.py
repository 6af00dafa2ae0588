"""Kill a run 200 times at random moments, and compare it with one that was never broken.

    python scripts/soak.py [--kills 200]

The model has dropout and batch norm, under AdamW and OneCycleLR, and the data is augmented by all
three global generators. Each restart has another number of workers. Linux only.
"""

import argparse
import multiprocessing
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # the first optimizer would import it, in every restart
from torch import nn

import paceline
from paceline import Plan, Run, fit


def augment(sample):
    x, y = sample
    return x * np.random.uniform(0.8, 1.2) + random.random() * torch.randn(x.shape), y


def make_model():
    torch.manual_seed(0)
    hidden = [nn.Linear(64, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*hidden, nn.Linear(512, 10))


def train(path, workers):
    torch.set_num_threads(1)
    sys.stderr = open(path.with_suffix(".log"), "a", buffering=1)  # noqa: SIM115
    model = make_model()
    x = torch.randn(2000, 64)
    data = (x, x[:, :10].argmax(1))
    plan = Plan(data, batch_size=[16, 24, 32, 48], epochs=30, transform=augment)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=plan.total_steps)
    state = dict(model=model, optimizer=optimizer, scheduler=scheduler)
    with Run(path, plan, state, checkpoint="3.5 steps", workers=workers, progress=False) as run:
        fit(
            run,
            lambda batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
            validation=Plan(data, batch_size=500),
            validate="3/epoch",
            rules=[paceline.KeepBest("val_loss")],
        )


def attempt(path, workers, seconds=None):
    """Train in a new process. Say whether it had to be killed."""
    process = multiprocessing.get_context("fork").Process(target=train, args=(path, workers))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    if process.exitcode > 0:
        sys.exit(path.with_suffix(".log").read_text())
    return process.exitcode < 0


def outcome(path):
    """The bytes of the last weights, the best weights and the metrics."""
    found = [(path / name).read_bytes() for name in ("metrics.jsonl", "metrics.csv")]
    for at in (None, "best"):
        model = make_model()
        paceline.load(path, {"model": model}, at=at)
        found += [tensor.numpy().tobytes() for tensor in model.state_dict().values()]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    kills = parser.parse_args().kills
    torch.set_num_threads(1)
    chance, seen, workers = random.Random(0), Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        attempt(Path(folder, "unbroken"), 0)
        expected = outcome(Path(folder, "unbroken"))
        while seen["kills"] < kills:
            path = Path(folder, f"broken-{seen['runs']}")
            while True:
                workers = chance.choice([n for n in range(4) if n != workers])
                if not attempt(
                    path, workers, chance.uniform(0, 0.8) if seen["kills"] < kills else None
                ):
                    break
                seen["kills"] += 1
                seen["in mid-save"] += any(path.glob("*/.partial-*"))
            seen["runs"] += 1
            seen["runs that differ"] += outcome(path) != expected
    print(", ".join(f"{name}: {count}" for name, count in seen.items()))
    sys.exit(seen["runs that differ"] > 0)


if __name__ == "__main__":
    main()
