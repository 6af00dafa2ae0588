"""A user's project of two files and one installed package, which can be edited and run again."""

import runpy
import sys
from contextlib import chdir
from unittest.mock import patch

import torch

FILES = {
    "nets.py": """\
from torch import nn


def make():
    return nn.Sequential(nn.Embedding(20, 4), nn.ReLU(), nn.Dropout(0.1), nn.Linear(4, 2))
""",
    "train.py": """\
import sys

import nets
import tinytok
import torch
from paceline import Plan, Run

torch.set_num_threads(1)
draws = torch.Generator().manual_seed(5)
tokens = torch.randint(20, (32, 9), generator=draws)[:, :8]
labels = tokens[:, 0] % 2
torch.manual_seed(0)
model = nets.make()
optimizer = torch.optim.Adam(model.parameters(), lr=0.1, eps=1e-8)
plan = Plan((tokens, labels), batch_size=8, epochs=2, seed=0)
config = {"smoothing": 0.0, "out": sys.argv[1]}
state = dict(model=model, optimizer=optimizer)
with Run(sys.argv[1], plan, state, config=config, checkpoint="2 steps", keep=None) as run:
    for step in run.take(int(sys.argv[2])):
        x, y = step.batch
        logits = model(x).mean(1) * tinytok.SCALE
        loss = torch.nn.functional.cross_entropy(logits, y, label_smoothing=config["smoothing"])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.log(loss=loss)
""",
}


class Project:
    def __init__(self, path):
        self.path = path
        path.mkdir(exist_ok=True)
        for name, text in FILES.items():
            (path / name).write_text(text)
        self.install("1.0", scale=1)

    def install(self, version, scale):
        """As `pip install --target` leaves it."""
        (site := self.path / "site").mkdir(exist_ok=True)
        (site / "tinytok.py").write_text(f"SCALE = {scale}")
        info = site / f"tiny_tokenizer-{version}.dist-info"
        next(site.glob("*.dist-info")).rename(info) if any(site.glob("*-info")) else info.mkdir()
        (info / "RECORD").write_text("tinytok.py,,\n")
        return self

    def edit(self, old, new):
        (file,) = (self.path / name for name in FILES if old in (self.path / name).read_text())
        file.write_text(file.read_text().replace(old, new))
        return self

    def train(self, folder="run", steps=99, *more):
        """As `python train.py FOLDER STEPS`, but in this process."""
        argv = ["train.py", str(folder), str(steps), *more]
        path = [str(self.path), str(self.path / "site"), *sys.path]
        given = dict(argv=argv, orig_argv=["python", *argv], path=path, dont_write_bytecode=True)
        try:
            with chdir(self.path), patch.multiple(sys, **given):
                runpy.run_path("train.py", run_name="__main__")
        finally:
            torch.set_num_threads(1)
            for name in ("nets", "tinytok"):
                sys.modules.pop(name, None)
        return self.path / folder
